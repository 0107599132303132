"""DeepSpeed's curriculum blocks, in the legacy and the data-efficiency form."""

from collections.abc import Iterator
from typing import Any

from ..problems import SpecError, shown
from .ledger import switch

_WRAPPERS = ("data_efficiency", "data_sampling", "curriculum_learning")
_MARKS = {*_WRAPPERS, "curriculum_metrics", "schedule_type", "schedule_config", "min_difficulty"}
_MODES = {"seqlen": "truncate", "seqlen_truncate": "truncate", "seqlen_reshape": "reshape"}
_TYPES = {"fixed_linear": "linear", "fixed_root": "root", "fixed_discrete": "discrete"}
_RAMP_KEYS = {"total_curriculum_step": "steps", "difficulty_step": "multiple"}
_SCHEDULE_KEYS = {
    "linear": _RAMP_KEYS,
    "root": _RAMP_KEYS | {"root_degree": "degree"},
    "discrete": {"difficulty": "lengths", "max_step": "until"},
}


def is_deepspeed_block(data: object) -> bool:
    return isinstance(data, dict) and not _MARKS.isdisjoint(data)


def convert_curriculum(
    block: dict[str, Any], *, enabled_by_default: bool = True
) -> dict[str, Any] | None:
    """The curriculum in a DeepSpeed config, or in any block on the way down to it.

    None when it is absent or switched off.
    """
    found = list(_curricula(block, enabled_by_default)) if _is_enabled(block, True) else []
    if len(found) > 1:
        raise SpecError(
            [("curriculum_learning", "is enabled, and so is data_efficiency; keep one")]
        )
    return found[0] if found else None


def _curricula(block: dict[str, Any], enabled_by_default: bool) -> Iterator[dict[str, Any]]:
    if "curriculum_metrics" in block:
        yield _from_metrics(_group(block, "curriculum_metrics"))
    elif inner := [_group(block, key) for key in _WRAPPERS if key in block]:
        for group in inner:
            if _is_enabled(group, enabled_by_default):
                yield from _curricula(group, enabled_by_default)
    elif is_deepspeed_block(block):
        yield _from_schedule(str(block.get("curriculum_type", "seqlen")), block)


def _is_enabled(block: dict[str, Any], default: bool) -> bool:
    try:
        return switch(block.get("enabled", default))
    except ValueError as error:
        raise SpecError([("enabled", f"is {shown(block['enabled'])}, but {error}")]) from None


def _from_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    if len(metrics) != 1:
        problem = f"has {shown(list(metrics))}; keep one, seqlen_truncate or seqlen_reshape"
        raise SpecError([("curriculum_metrics", problem)])
    (name,) = metrics
    metric = _group(metrics, name)
    for key, supported in (("difficulty_type", "value"), ("clustering_type", "single_cluster")):
        if name in _MODES and metric.get(key, supported) != supported:
            problem = f"is {shown(metric[key])}, which picks samples by difficulty; use {supported}"
            raise SpecError([(key, problem)])
    return _from_schedule(name, metric)


def _from_schedule(metric: str, block: dict[str, Any]) -> dict[str, Any]:
    if metric not in _MODES:
        problem = f"is {shown(metric)}, but only the length is supported; use {', '.join(_MODES)}"
        raise SpecError([("curriculum_type", problem)])
    kind = _TYPES.get(str(block.get("schedule_type")))
    if kind is None:
        problem = f"is {shown(block.get('schedule_type'))}; use one of {', '.join(_TYPES)}"
        raise SpecError([("schedule_type", problem)])
    curriculum = {"type": kind}
    if kind != "discrete":
        curriculum |= _renamed(block, {"min_difficulty": "start", "max_difficulty": "end"})
    curriculum |= _renamed(_group(block, "schedule_config"), _SCHEDULE_KEYS[kind])
    return curriculum | {"mode": _MODES[metric]}


def _renamed(block: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    if missing := [key for key in names if block.get(key) is None]:
        raise SpecError((key, "is missing from DeepSpeed's block; add it") for key in missing)
    return {ours: block[theirs] for theirs, ours in names.items()}


def _group(block: dict[str, Any], key: str) -> dict[str, Any]:
    value = block.get(key)
    if not isinstance(value, dict):
        raise SpecError([(key, f"is {shown(value)}, but must be a group of `key: value` pairs")])
    return value

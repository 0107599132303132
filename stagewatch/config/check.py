"""Turns plain data into a spec that is known to run, without touching files or the network."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

from .architecture import architecture
from .defaults import with_defaults
from .documents import check_size
from .importers.curriculum import convert_curriculum, is_deepspeed_block
from .load import merge
from .problems import Problem, SpecError, refuse, shown, validate
from .rules.batch import batch_problems
from .rules.lengths import curriculum_problems, length_problems
from .rules.model import dimension_problems, export_problems, missing_dimensions
from .rules.parallel import expert_problems, layout_problems, split_problems
from .rules.script import script_problems
from .rules.training import data_problems, duration_problems, setting_problems
from .spec import DEFAULT_RESTARTS, CurriculumSpec, RunSpec, TrainerSpec

Curricula = Callable[[str], dict[str, Any] | None]
"""Finds a stored curriculum by NAME or NAME@VERSION."""


def parse_spec(data: object, curricula: Curricula | None = None) -> RunSpec:
    """The checked spec, with its curriculum inlined and its derived defaults filled in."""
    check_size(data)
    spec = validate(RunSpec, _with_plain_curriculum(data, curricula))
    spec = spec.model_copy(update={"watchdog": spec.watchdog.as_given()})
    if spec.trainer and spec.script:
        raise SpecError([("script", "a run has either a trainer or a script; remove one")])
    if spec.script:
        refuse(script_problems(spec.script))
        return spec
    if not spec.trainer:
        raise SpecError([("trainer", "is missing; add a trainer, or a script of your own")])
    trainer = with_defaults(spec.trainer)
    check_trainer(trainer)
    restarts = DEFAULT_RESTARTS if spec.max_restarts is None else spec.max_restarts
    return spec.model_copy(update={"trainer": trainer, "max_restarts": restarts})


def parse_curriculum(data: object) -> CurriculumSpec:
    """A curriculum in the run spec's form or in one of DeepSpeed's."""
    check_size(data)
    if isinstance(data, dict) and is_deepspeed_block(data):
        data = convert_curriculum(data)
        if data is None:
            raise SpecError([("enabled", "no curriculum is enabled here; set it to true")])
    curriculum = validate(CurriculumSpec, data)
    refuse(curriculum_problems(curriculum))
    return curriculum


def check_trainer(trainer: TrainerSpec) -> None:
    """Raise SpecError for all that is wrong, as far as the model's dimensions are known."""
    trainer = with_defaults(trainer)
    refuse(
        chain(
            missing_dimensions(trainer.model),
            _size_problems(trainer),
            layout_problems(trainer),
            batch_problems(trainer),
            _sequence_problems(trainer),
            data_problems(trainer),
            setting_problems(trainer),
        )
    )
    if trainer.model.seq_len:
        refuse(duration_problems(trainer))


def _size_problems(trainer: TrainerSpec) -> list[Problem]:
    model = trainer.model
    known = model.layers and model.hidden and model.heads and model.seq_len
    if not known or (model.pretrained and not (model.family and model.ffn_hidden)):
        return []
    arch = architecture(model)
    return list(dimension_problems(model, arch)) or [
        *split_problems(arch, trainer.parallel),
        *expert_problems(arch, trainer.parallel),
        *export_problems(trainer),
    ]


def _sequence_problems(trainer: TrainerSpec) -> Iterator[Problem]:
    curriculum = trainer.curriculum
    assert not isinstance(curriculum, str)
    if curriculum and (problems := list(curriculum_problems(curriculum, "trainer.curriculum."))):
        yield from problems
    elif trainer.model.seq_len:
        yield from length_problems(trainer, trainer.model.seq_len)


def _with_plain_curriculum(data: object, curricula: Curricula | None) -> object:
    """Puts the schedule in place of a stored curriculum's name, or of a DeepSpeed block."""
    if not (isinstance(data, dict) and isinstance(trainer := data.get("trainer"), dict)):
        return data
    curriculum = trainer.get("curriculum")
    if (name := stored_curriculum(data)) is not None:
        if not curricula:
            raise _not_stored(name, "only a server has them; write the schedule out here")
        if not (stored := name.isprintable() and curricula(name)):
            raise _not_stored(name, "there is none; store it at /v1/curricula first")
        curriculum = _changed(stored, curriculum) if isinstance(curriculum, dict) else stored
    if isinstance(curriculum, dict) and is_deepspeed_block(curriculum):
        try:
            curriculum = convert_curriculum(curriculum)
        except SpecError as error:
            raise SpecError((f"trainer.curriculum.{k}", text) for k, text in error.errors) from None
    return {**data, "trainer": {**trainer, "curriculum": curriculum}}


def stored_curriculum(data: Mapping[str, Any]) -> str | None:
    """The NAME or NAME@VERSION of the stored curriculum that an unchecked spec uses."""
    trainer = data.get("trainer")
    curriculum = trainer.get("curriculum") if isinstance(trainer, dict) else None
    name = curriculum.get("stored") if isinstance(curriculum, dict) else curriculum
    return str(name) if isinstance(name, str | int | float) else None


def _changed(stored: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
    """A schedule of another form can take nothing from the stored one."""
    changes = {key: value for key, value in written.items() if key != "stored"}
    kinds = stored["type"], changes.get("type", stored["type"])
    if is_deepspeed_block(changes) or kinds.count("discrete") == 1:
        return changes
    changed: dict[str, Any] = merge({"curriculum": stored}, {"curriculum": changes})["curriculum"]
    return changed


def _not_stored(name: str, reason: str) -> SpecError:
    message = f"names the stored curriculum {shown(name)}, but {reason}"
    return SpecError([("trainer.curriculum", message)])

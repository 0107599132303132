"""A DeepSpeed config, read as DeepSpeed reads it and weighed against Megatron's flags."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hjson

from stagewatch.errors import StagewatchError

from ..documents import check_size, read_text, unique_keys
from ..load import leaves
from ..problems import SpecError, shown
from ..quantities import real, whole
from . import deepspeed_alone
from .curriculum import convert_curriculum
from .ledger import Ledger, Settings, matches, positive, switch
from .placeholders import is_placeholder, refuse_unfilled, variables_in

_MONITORS = ("tensorboard", "wandb", "comet", "csv_monitor", "comms_logger", "flops_profiler")
_NO_EFFECT = """
    steps_per_print wall_clock_breakdown memory_breakdown dump_state timers.* aio.* nebula.*
    checkpoint.* data_types.* communication_data_type seq_parallel_communication_data_type
    prescale_gradients gradient_predivide_factor sparse_gradients disable_allgather
    zero_allow_untested_optimizer zero_force_ds_cpu_optimizer use_node_local_storage
    zero_optimization.* activation_checkpointing.* pipeline.* compile.* graph_harvesting
    dataloader_drop_last fp16.auto_cast fp16.consecutive_hysteresis fp16.fp16_master_weights_*
    bf16.* bfloat16.* data_efficiency.seed data_efficiency.data_sampling.num_*
    data_efficiency.data_routing.enabled
"""
_CURRICULUM_BLOCKS = {
    "curriculum_learning": "curriculum_learning.*",
    "data_efficiency": "data_efficiency.enabled data_efficiency.data_sampling.enabled "
    "data_efficiency.data_sampling.curriculum_learning.*",
}


def read_config(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        config = hjson.loads(text, object_pairs_hook=unique_keys)
        check_size(config)
    except SpecError as error:
        raise StagewatchError(f"{path}: {error}") from None
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        refuse_unfilled(str(path), [*variables_in(text), *_placeholders_in(text)])
        raise StagewatchError(f"{path} is neither JSON nor Hjson: {error}") from None
    if not text.strip():
        raise StagewatchError(f"{path} is empty; was it written in full?")
    if not isinstance(config, dict):
        raise StagewatchError(f"{path} holds {shown(config)}, not a DeepSpeed config")
    refuse_unfilled(str(path), _gaps(config))
    return config


def _gaps(config: dict[str, Any]) -> Iterator[str]:
    """Hjson takes any bare word for text, so a template parses without complaint."""
    for key, value in leaves(config):
        yield from variables_in(f"{key} {value}")
        if not key.startswith(_MONITORS):
            yield from _placeholders_in(f"{key} {value}")


def _placeholders_in(text: str) -> list[str]:
    return [word for word in re.findall(r"[\w$/-]+", text) if is_placeholder(word)]


def import_config(config: dict[str, Any], ledger: Ledger, *, alone: bool = False) -> None:
    """After the flags. DeepSpeed decides on ZeRO, clipping and the loss scale; Megatron on the
    batch, the optimizer and the model's precision."""
    values = dict(leaves(config))
    keys = Settings({key: v for key, v in values.items() if v not in ("auto", None)}, ledger)
    ledger.no_effect += [key for key in values if key not in keys.left]
    keys.copy("zero_optimization.stage", whole, "parallel.zero")
    if keys.take("zero_optimization", switch, "parallel.zero"):
        ledger.put("parallel.zero", 1)
    _override(ledger, "optimizer.clip", keys.take("gradient_clipping", real, "optimizer.clip"))
    sizes = {"train_micro_batch_size_per_gpu": "batch.micro", "train_batch_size": "batch.global"}
    for name, key in sizes.items():
        _fill(ledger, name, key, keys.take(name, positive, key))
    _import_precision(keys, ledger)
    kind = keys.take("optimizer.type", str, "optimizer")
    if kind and kind.lower() not in ("adam", "adamw", "fusedadam"):
        ledger.refuse("optimizer.type", f"is {shown(kind)}, but the optimizer is always AdamW")
    if alone:
        deepspeed_alone.import_batch(keys, ledger)
        deepspeed_alone.import_optimizer(keys, ledger, values)
    else:
        _import_accumulation(keys, ledger)
        _import_optimizer(keys, ledger)
    _import_curriculum(config, keys, ledger)
    for key in keys.left:
        if _is_switched_off(key, values) or key.startswith(_MONITORS) or matches(key, _NO_EFFECT):
            ledger.no_effect.append(key)
        else:
            ledger.refuse(key, "is unsupported; remove it if training does not depend on it")


def _import_curriculum(config: dict[str, Any], keys: Settings, ledger: Ledger) -> None:
    """In a whole config, DeepSpeed takes a block without `enabled` to be off."""
    for block, patterns in _CURRICULUM_BLOCKS.items():
        if block not in config:
            continue
        if curriculum := convert_curriculum({block: config[block]}, enabled_by_default=False):
            if ledger.get("curriculum"):
                ledger.refuse(block, "is enabled, and so is curriculum_learning; keep one")
            ledger.put("curriculum", curriculum)
            ledger.mapped[block] = "curriculum"
            keys.left = {key: v for key, v in keys.left.items() if not matches(key, patterns)}
        elif keys.ignore(patterns):
            ledger.warnings.append(f"{block} enables no curriculum, so the run has none from it.")


def _is_switched_off(key: str, values: dict[str, Any]) -> bool:
    parts = key.split(".")
    switches = (".".join([*parts[:depth], "enabled"]) for depth in range(1, len(parts)))
    return any(str(values.get(name)).lower() in ("false", "0") for name in switches)


def _override(ledger: Ledger, key: str, value: object) -> None:
    """The config's value wins over the flag's."""
    if value is not None and ledger.get(key) not in (None, value):
        ledger.warnings.append(
            f"The DeepSpeed config sets {key} to {value}, which replaces Megatron's "
            f"{ledger.get(key)}, as it does in DeepSpeed."
        )
    ledger.put(key, value)


def _fill(ledger: Ledger, name: str, key: str, value: object) -> None:
    """The flag's value wins over the config's."""
    if ledger.get(key) is None:
        ledger.put(key, value)
    elif value not in (None, ledger.get(key)):
        ledger.warnings.append(
            f"The DeepSpeed config's {name} is {value}, but the command line's "
            f"{ledger.get(key)} is used for {key}."
        )


def _import_accumulation(keys: Settings, ledger: Ledger) -> None:
    if not (accumulated := keys.take("gradient_accumulation_steps", positive, "batch.global")):
        return
    micro, size, data = map(ledger.get, ("batch.micro", "batch.global", "parallel.data"))
    if micro and not size:
        ledger.put("batch.global", micro * accumulated * data)
    elif size and not micro:
        ledger.put("batch.micro", size // (accumulated * data))
    elif size and size != micro * accumulated * data:
        ledger.warnings.append(
            f"gradient_accumulation_steps is {accumulated}, but with parallel.data at {data} "
            f"the batch of {size} takes {size / (micro * data):g} microbatches. The batch is kept."
        )


def _import_precision(keys: Settings, ledger: Ledger) -> None:
    for precision, names in (("fp16", "fp16.enabled"), ("bf16", "bf16.enabled bfloat16.enabled")):
        enabled = keys.take(names, switch, "precision")
        if enabled:
            _fill(ledger, "precision", "precision", precision)
        elif enabled is False and ledger.get("precision") == precision:
            _fill(ledger, f"{precision}.enabled", "precision", "false")
    if ledger.get("precision") != "fp16":
        keys.ignore("fp16.*")
        return
    fixed = keys.take("fp16.loss_scale", real, "loss_scale")
    power = keys.take("fp16.initial_scale_power", _power_of_two, "loss_scale.initial")
    if fixed is not None or power:
        _override(ledger, "loss_scale.dynamic", not fixed)
        _override(ledger, "loss_scale.initial", fixed or power or 2**16)
    keys.copy("fp16.loss_scale_window", whole, "loss_scale.window")
    keys.copy("fp16.hysteresis", whole, "loss_scale.hysteresis")
    keys.copy("fp16.min_loss_scale", real, "loss_scale.minimum")


def _power_of_two(value: object) -> int:
    if not 0 <= (power := whole(value)) < 60:
        raise ValueError("must be between 0 and 59")
    return 1 << power


def _import_optimizer(keys: Settings, ledger: Ledger) -> None:
    """Megatron hands DeepSpeed an optimizer and a schedule of its own, which DeepSpeed prefers."""
    name = "optimizer.params.lr"
    _fill(ledger, name, "optimizer.lr", keys.take(name, real, "optimizer.lr"))
    if unused := keys.ignore("optimizer.* scheduler.*"):
        ledger.warnings.append(
            "Megatron builds the optimizer and its schedule from its flags, so the DeepSpeed "
            f"config's {', '.join(unused)} have no effect."
        )

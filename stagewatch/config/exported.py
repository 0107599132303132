"""The config.json of an export, in the family of transformers that computes the same model."""

from dataclasses import fields, replace
from typing import Any

from stagewatch.errors import StagewatchError

from .architecture import Architecture, architecture
from .families import FAMILIES
from .model_spec import FamilyName, ModelSpec
from .pretrained import ACTIVATIONS, FULL, SLIDING, read_config
from .problems import SpecError

_UNCOMPARED = ("family", "seq_len", "max_positions")


class NoSuchFamilyError(StagewatchError):
    """The model has a mix of traits that no family of transformers has."""


def exported(model: ModelSpec) -> tuple[Architecture, dict[str, Any]]:
    """The model as it is exported, and its config. Its own family is tried first."""
    arch = architecture(model)
    if arch.embedding_norm:  # It is folded into the table, which the head can then not share.
        arch = replace(arch, embedding_norm=False, tied_embeddings=False)
    faults = []
    for name in (arch.family, *(name for name in FAMILIES if name != arch.family)):
        config = _config(arch, name, model)
        faults.append(_fault(arch, config))
        if not faults[-1]:
            return replace(arch, family=name), config
    raise NoSuchFamilyError(
        f"transformers has no model with this mix of traits: its {arch.family} {faults[0]}"
    )


def _fault(arch: Architecture, config: dict[str, Any]) -> str | None:
    """Why the model does not come back when the config is read again."""
    try:
        back = architecture(read_config(config))
    except SpecError as error:
        return f"could not be loaded again ({error.errors[0].message})"
    keys = [field.name for field in fields(arch) if field.name not in _UNCOMPARED]
    scalings = FAMILIES[back.family].scalings
    unknown = arch.rope_scaling and arch.rope_scaling.type not in scalings
    lost = [
        f"model.{key}"
        for key in keys
        if getattr(arch, key) != getattr(back, key) or (key == "rope_scaling" and unknown)
    ]
    return f"lacks {', '.join(lost)}" if lost else None


def _config(arch: Architecture, name: FamilyName, model: ModelSpec) -> dict[str, Any]:
    """Uses the keys of transformers 4, which version 5 reads too."""
    family, scaling = FAMILIES[name], arch.rope_scaling
    kinds = [SLIDING if n in arch.window_layers else FULL for n in range(arch.layers)]
    values = vars(arch) | {
        "max_positions": max(arch.max_positions, arch.seq_len),
        "activation": ACTIVATIONS[arch.activation][0],
        "rope_scaling": scaling and scaling.model_dump(mode="json", exclude_none=True),
        "window_layers": kinds,
        "window_rope_theta": arch.window_rope_theta or arch.rope_theta,
    }
    config: dict[str, Any] = {"model_type": name, "architectures": [family.model_class]}
    config |= {theirs: values[ours] for ours, theirs in family.keys.items()}
    if scaling and (original := "original_max_position_embeddings") in family.assumed:
        config[original] = config["rope_scaling"].pop(original, None)
    elif scaling and family.traits.rotary:
        config["rope_scaling"]["rope_type"] = config["rope_scaling"].pop("type")
    if "use_sliding_window" in family.assumed:
        config["use_sliding_window"] = bool(arch.sliding_window)
    if "sliding_window_pattern" in family.assumed and not arch.sliding_window:
        config["sliding_window"] = values["max_positions"]  # Gemma builds that mask regardless.
    if arch.experts and model.router_loss:
        config["router_aux_loss_coef"] = model.router_loss
    on_branches, on_attention = family.dropouts
    config |= dict.fromkeys(on_branches, model.dropout) | {on_attention: model.attention_dropout}
    return config | {"initializer_range": model.init_std}

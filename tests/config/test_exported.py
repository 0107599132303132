import pytest

from stagewatch.config.exported import NoSuchFamilyError, exported
from stagewatch.config.model_spec import ModelSpec

SMALL = {"layers": 1, "hidden": 16, "heads": 2, "seq_len": 8}


def config_of(**model):
    return exported(ModelSpec(**SMALL | model))[1]


def test_a_config_that_would_not_load_again_is_refused_for_its_own_reason():
    with pytest.raises(NoSuchFamilyError, match="head_dim is 131072, but must be at most") as error:
        config_of(family="llama", hidden=2**17, heads=1)
    assert "experts" not in str(error.value)


def test_a_family_without_experts_is_said_to_lack_them():
    with pytest.raises(NoSuchFamilyError, match=r"olmo2 lacks model\.experts"):
        config_of(family="olmo2", experts=4)


def test_a_scaling_is_exported_in_a_family_that_has_it():
    longrope = {"type": "longrope", "original_max_position_embeddings": 8}
    longrope |= {"short_factor": [1] * 4, "long_factor": [2] * 4}
    assert config_of(family="llama", rope_scaling=longrope)["model_type"] == "phi3"
    linear = {"type": "linear", "factor": 2}
    assert config_of(family="phi3", rope_scaling=linear)["model_type"] == "llama"


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gpt2", {"embd_pdrop": 0.1, "resid_pdrop": 0.1, "attn_pdrop": 0.2}),
        ("llama", {"attention_dropout": 0.2}),
    ],
)
def test_dropout_has_the_names_of_the_family(family, expected):
    config = config_of(family=family, dropout=0.1, attention_dropout=0.2)
    assert {key: value for key, value in config.items() if "drop" in key} == expected

"""Tiny models made by transformers itself."""

import copy

import pytest
import torch
import transformers

from stagewatch.config import hub
from stagewatch.config.architecture import architecture
from stagewatch.config.parameters import all_parameters
from stagewatch.config.spec import TrainerSpec
from stagewatch.worker.engine.checkpoint.kept_tokenizer import settle
from stagewatch.worker.engine.checkpoint.manifest import read_manifest
from stagewatch.worker.engine.checkpoint.pieces import Piece
from stagewatch.worker.engine.checkpoint.reading import read_pieces
from stagewatch.worker.engine.commands import export
from stagewatch.worker.engine.data.corpus import open_corpus
from stagewatch.worker.engine.huggingface.export import write_model
from stagewatch.worker.engine.huggingface.weights import PretrainedWeights

SHARED = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256, "pad_token_id": None}
SIZES = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 40}
LLAMA = SIZES | {"num_key_value_heads": 2, "rms_norm_eps": 1e-3, "rope_theta": 50.0}
SETTINGS = {
    "gpt2": {"n_layer": 2, "n_embd": 16, "n_head": 4, "n_inner": 24, "n_positions": 40}
    | {"layer_norm_epsilon": 1e-3},
    "gpt_neox": SIZES | {"layer_norm_eps": 1e-3, "rotary_emb_base": 50},
}


def tiny_model(family, **changes):
    """No setting has its default value, and no two weights are alike, so that a mix-up shows."""
    torch.manual_seed(0)
    settings = SHARED | SETTINGS.get(family, LLAMA) | copy.deepcopy(changes)
    config = transformers.AutoConfig.for_model(family, **settings)
    plainest = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(config, **plainest).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model


def completed(pretrained, path="unused.txt", **sections):
    model = {"pretrained": str(pretrained), "seq_len": 32}
    trainer = {"model": model, "data": {"path": str(path)}, "stop": {"steps": 1}, **sections}
    return hub.complete(TrainerSpec.model_validate(trainer))


def read_all(trainer):
    arch = architecture(trainer.model)
    weights = PretrainedWeights(trainer.model.pretrained, arch)
    return {parameter.name: weights.read(parameter.name) for parameter in all_parameters(arch)}


def load(folder):
    """Loads with transformers, which must find a place for every weight and miss none."""
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(problems.values()), problems
    return model.eval()


def loss_of(model, rows):
    rows = torch.as_tensor(rows)
    with torch.no_grad():
        logits = model(rows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()).item()


def assert_export_has_the_validation_loss(run, folder):
    ((step, expected),) = run.series("val_loss").items()
    export(str(run.checkpoints[step]), folder / "out")
    rows = (
        open_corpus(run.spec, folder / "cache")
        .validation_rows(0, run.spec.validation.samples)
        .tokens
    )
    assert loss_of(load(folder / "out"), rows) == pytest.approx(expected, abs=1e-5)


def assert_gradients_equal(run, model, folder):
    """With a first beta of 0 and no clipping, Adam's first moment is the last step's gradient."""
    manifest = read_manifest(checkpoint := run.checkpoints[1])
    ours = {name: torch.empty(shape) for name, shape in manifest.shapes.items()}
    pieces = [Piece(name, "exp_avg", 0, 0, x.view(len(x), -1)) for name, x in ours.items()]
    read_pieces(checkpoint, manifest, pieces)
    write_model(run.spec, ours, settle(run.spec, pytest.fail).files, folder / "gradients")
    theirs = {name: parameter.grad for name, parameter in model.named_parameters()}
    found = dict(load(folder / "gradients").named_parameters())
    torch.testing.assert_close(found, theirs, atol=2e-5, rtol=0)

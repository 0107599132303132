"""Tiny models made by transformers itself."""

import torch
import transformers

from stagewatch.config import hub
from stagewatch.config.architecture import architecture
from stagewatch.config.spec import TrainerSpec
from stagewatch.worker.engine.huggingface.names import stored_tensors
from stagewatch.worker.engine.huggingface.weights import PretrainedWeights

SHARED = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256}


def tiny_model(family, **changes):
    """No setting has its default value, and no two weights are alike, so that a mix-up shows."""
    torch.manual_seed(0)
    if family == "gpt2":
        sizes = {"n_layer": 2, "n_embd": 16, "n_head": 4, "n_inner": 24, "n_positions": 40}
        config = transformers.GPT2Config(**SHARED | sizes | changes, layer_norm_epsilon=1e-3)
    else:
        sizes = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 40}
        config = transformers.LlamaConfig(
            **SHARED | sizes | heads | changes, rms_norm_eps=1e-3, rope_theta=50.0
        )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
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
    names = [name for stored in stored_tensors(arch).values() for name in stored.parts]
    return {name: weights.read(name) for name in names}


def load(folder):
    """Loads with transformers, which must find a place for every weight and miss none."""
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(problems.values()), problems
    return model.eval()


def loss_of(model, rows):
    rows = torch.as_tensor(rows)
    with torch.no_grad():
        logits = model(rows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()).item()

import json

import pytest
import torch
import transformers

from stagewatch.config.architecture import architecture
from stagewatch.worker.engine.data.tokenizer import open_tokenizer
from stagewatch.worker.engine.huggingface.export import write_model
from tests.engine.data.corpora import write_tokenizer
from tests.engine.huggingface.models import completed, load, read_all, tiny_model

TOKENS = torch.arange(64).reshape(2, 32) * 4


def changed(section, **values):
    return section.model_copy(update=values)


@pytest.fixture
def saved(tmp_path):
    def save(family, **changes):
        model = tiny_model(family, **changes)
        model.save_pretrained(tmp_path / "original")
        trainer = completed(tmp_path / "original")
        return model, trainer, read_all(trainer)

    return save


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_an_export_is_the_same_model_to_transformers_and_to_us(saved, tmp_path, family, tied):
    model, trainer, weights = saved(family, tie_word_embeddings=tied)
    write_model(trainer, weights, tmp_path / "out", shard_bytes=10**9 if tied else 6000)
    assert (tmp_path / "out" / "model.safetensors.index.json").exists() != tied
    torch.testing.assert_close(load(tmp_path / "out")(TOKENS).logits, model(TOKENS).logits)
    again = completed(tmp_path / "out")
    assert architecture(again.model) == architecture(trainer.model)
    torch.testing.assert_close(read_all(again), weights, rtol=0, atol=0)


def test_weights_can_be_written_in_bf16(saved, tmp_path):
    _, trainer, weights = saved("llama")
    write_model(trainer, weights, tmp_path / "out", torch.bfloat16)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="auto")
    assert loaded.dtype == torch.bfloat16
    assert torch.equal(loaded.lm_head.weight, weights["head.weight"].bfloat16())


def test_the_byte_tokenizer_is_exported_with_the_same_ids(saved, tmp_path):
    _, trainer, weights = saved("gpt2")
    write_model(trainer, weights, tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    text = "".join(map(chr, range(300))) + " 日本語 🙂"
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    assert tokenizer.eos_token_id == 256
    assert open_tokenizer(str(tmp_path / "out")).ending == [256]


def test_a_hugging_face_tokenizer_goes_along(saved, tmp_path):
    _, trainer, weights = saved("llama", vocab_size=300)
    original = write_tokenizer(tmp_path / "tok")
    trainer = changed(trainer, data=changed(trainer.data, tokenizer=str(tmp_path / "tok")))
    write_model(trainer, weights, tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.encode("the café sells") == original.encode("the café sells").ids
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["eos_token_id"] == original.token_to_id("<|stop|>")


def test_a_vocabulary_of_unknown_tokens_gets_no_tokenizer(saved, tmp_path):
    _, trainer, weights = saved("gpt2", vocab_size=300)
    write_model(trainer, weights, tmp_path / "out")
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == {"config.json", "model.safetensors"}
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1

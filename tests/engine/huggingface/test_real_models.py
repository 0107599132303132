"""Published models, all the way: prepare, train offline at pipeline 2, list the data, export."""

import json
import shutil
from functools import partial
from pydoc_data.topics import topics

import pytest
import torch
import transformers

from stagewatch.worker.engine.data.corpus import open_corpus
from stagewatch.worker.engine.targets import trainer_of_file
from tests.engine.data.chats import turns, write_records
from tests.engine.data.corpora import all_tokens
from tests.engine.harness import train, trainer_spec
from tests.engine.huggingface.models import load, loss_of
from tests.support.cluster import Cluster

pytestmark = pytest.mark.download
TEXT = "".join(topics.values())[:200_000]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        online = cluster.environment
        cluster.environment = online | {"HF_HUB_OFFLINE": "1"}
        cluster.start_worker(slots=2)
        cluster.environment = online
        yield cluster


def output_of(cluster, *words):
    result = cluster.cli(*words)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_loss_is_transformers_own_before_and_after_a_step(cluster, tmp_path, name):
    (tmp_path / "corpus.txt").write_text(TEXT)
    trainer = {
        "model": {"pretrained": name, "seq_len": 32},
        "data": {"path": "corpus.txt"},
        "parallel": {"pipeline": 2},
        "batch": {"micro": 1, "global": 2},
        "validation": {"samples": 2},
        "stop": {"steps": 1},
    }
    file = tmp_path / "run.json"
    file.write_text(json.dumps({"trainer": trainer}))
    output_of(cluster, "prepare", file)
    run = cluster.client.wait(cluster.client.submit(file))
    assert run.state == "succeeded", run.reason
    metrics = cluster.client.metrics(run, "loss", "val_loss")

    listing = json.loads(output_of(cluster, "samples", run.id, 1, "--json"))
    original = load(name)
    expected = loss_of(original, [sample["tokens"] for sample in listing["samples"]])
    assert metrics["loss"].values == [pytest.approx(expected, abs=1e-4)]

    output_of(cluster, "export", run.id, tmp_path / "out")
    corpus = open_corpus(trainer_of_file(file, [], need_curriculum=False), cluster.home / "cache")
    held_out = corpus.validation_rows(0, 2).tokens
    trained = loss_of(load(tmp_path / "out"), held_out)
    assert metrics["val_loss"].values == [pytest.approx(trained, abs=1e-4)]
    assert abs(trained - loss_of(original, held_out)) > 1e-2

    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (tmp_path / "out", name))
    assert all_tokens(corpus) == [*ours.encode(TEXT), ours.eos_token_id]
    assert ours.special_tokens_map == theirs.special_tokens_map
    assert ours.chat_template == theirs.chat_template
    generate = transformers.pipeline("text-generation", str(tmp_path / "out"))
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        assert getattr(generate.model.config, key) == getattr(original.config, key)
    assert len(generate("Python is", max_new_tokens=4)[0]["generated_text"]) > len("Python is")
    cluster.client.delete(run)


def test_conversations_have_the_loss_that_transformers_gives_for_the_same_masks(tmp_path):
    """One step reads all of them, so the masks are made here from the records alone."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    system = [{"role": "system", "content": "Be brief."}]
    chats = [
        turns("What is the capital of Peru?", "Lima."),
        system + turns("Name a fish.", "A herring.", "Another?", "A crêpe is none.\nCod!"),
        system + turns("Hi", "Hello there"),
        system + turns("Is snow warm?", "No, it is cold."),
    ]
    path = str(write_records(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats]))
    trainer = {
        "model": {"pretrained": name, "seq_len": 88},
        "data": {"path": path, "split": [1]},
        "batch": {"micro": 1, "global": 2},
        "optimizer": {"lr": 1e-4},
        "validation": {"path": shutil.copy(path, f"{tmp_path}/copy.jsonl")},
        "stop": {"steps": 1},
        "export": str(tmp_path / "out"),
    }
    run = train(tmp_path / "run", trainer_spec(trainer))
    assert len(open_corpus(run.spec, tmp_path / "cache").sources[0].train) == 2

    def their_loss(folder):
        model, tokenizer = load(folder), transformers.AutoTokenizer.from_pretrained(folder)
        render = partial(tokenizer.apply_chat_template, return_dict=False)
        total = count = 0
        for chat in chats:
            ids = torch.tensor([render(chat)])
            labels = torch.full_like(ids, -100)
            for turn in (n for n, message in enumerate(chat) if message["role"] == "assistant"):
                start = len(render(chat[:turn], add_generation_prompt=True))
                end = ids[0].tolist().index(tokenizer.eos_token_id, start) + 1
                labels[0, start:end] = ids[0, start:end]
            trained = int((labels != -100).sum())
            with torch.no_grad():
                total += model(ids, labels=labels).loss.item() * trained
            count += trained
        return total / count

    before, after = their_loss(name), their_loss(tmp_path / "out")
    assert run.series("loss")[1] == pytest.approx(before, abs=1e-4)
    assert run.series("val_loss")[1] == pytest.approx(after, abs=1e-4)
    assert after < before - 0.1

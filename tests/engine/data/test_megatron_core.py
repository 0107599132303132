"""Data sets written by Megatron's own library, which is installed beside the environment."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from stagewatch.worker.engine.data.corpus import open_corpus
from tests.engine.data.corpora import all_tokens, spec, write_megatron

pytestmark = pytest.mark.download

WRITE_AND_READ = """
import json, numpy, torch
from megatron.core.datasets.blended_megatron_dataset_config import (
    convert_split_vector_to_split_matrix, parse_and_normalize_split,
)
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

random = numpy.random.default_rng(0)
for name, dtype, vocabulary in [("narrow", numpy.uint16, 65_000), ("wide", numpy.int32, 200_000)]:
    builder = IndexedDatasetBuilder(f"{name}.bin", dtype=dtype)
    for _ in range(333):
        builder.add_item(torch.tensor(random.integers(0, vocabulary, random.integers(1, 90))))
        builder.end_document()
    builder.finalize(f"{name}.idx")
merged = IndexedDatasetBuilder("merged.bin", dtype=numpy.int32)
merged.add_index("wide")
merged.add_document(torch.arange(30), [10, 20])
merged.add_index("wide")
merged.finalize("merged.idx")

bookends = convert_split_vector_to_split_matrix(parse_and_normalize_split("949,50,1"))[1]
for name in ("narrow", "wide", "merged"):
    dataset = IndexedDataset(name)
    sequences = [dataset[number].tolist() for number in range(len(dataset))]
    with open(f"{name}.json", "w") as file:
        json.dump({"sequences": sequences, "validation": bookends}, file)
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    install = ["pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder / "lib"]
    subprocess.run([sys.executable, "-m", *install, "megatron-core==0.16.1"], check=True)
    environment = os.environ | {"PYTHONPATH": str(folder / "lib")}
    subprocess.run([sys.executable, "-c", WRITE_AND_READ], cwd=folder, env=environment, check=True)
    return folder


@pytest.mark.parametrize("name", ["narrow", "wide", "merged"])
def test_tokens_and_validation_documents_are_megatrons(written, name):
    theirs = json.loads((written / f"{name}.json").read_text())
    sequences = theirs["sequences"]
    corpus = open_corpus(spec(written / name, vocab_size=200_000), written / "cache")
    assert all_tokens(corpus) == np.concatenate(sequences).tolist()

    first, end = (round(share * len(sequences)) for share in theirs["validation"])
    held_out = np.concatenate(sequences[first:end]).tolist()
    expected = [held_out[start : start + 9] for start in range(0, len(held_out) - 8, 8)]
    assert sorted(corpus.validation_rows(0, corpus.validation_size).tokens.tolist()) == sorted(
        expected
    )


def test_the_other_tests_write_the_same_bytes(written, tmp_path):
    write_megatron(
        tmp_path / "ours", json.loads((written / "narrow.json").read_text())["sequences"]
    )
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"ours{suffix}").read_bytes() == (
            written / f"narrow{suffix}"
        ).read_bytes()

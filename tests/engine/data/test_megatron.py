from pathlib import Path

import numpy as np
import pytest

from stagewatch.errors import StagewatchError
from stagewatch.worker.engine.data.corpus import open_corpus
from tests.engine.data.corpora import all_tokens, spec, write_megatron

DOCUMENTS = [np.full(20 + number % 7, number) for number in range(100)]


@pytest.mark.parametrize("suffix", ["", ".bin", ".idx"])
@pytest.mark.parametrize(("dtype", "code"), [("<u2", 8), ("<i4", 4)])
def test_a_pair_is_named_by_its_prefix_or_by_either_file(tmp_path, suffix, dtype, code):
    prefix = write_megatron(tmp_path / "web.v1_text_document", DOCUMENTS, dtype, code)
    corpus = open_corpus(spec(f"{prefix}{suffix}"), tmp_path / "cache")
    assert all_tokens(corpus) == np.concatenate(DOCUMENTS).tolist()
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("documents", [DOCUMENTS, [np.arange(99)], [[], np.arange(99), []]])
@pytest.mark.parametrize(("dtype", "code"), [("<u2", 6), ("<u4", 7), ("<u8", 8)])
def test_deepspeeds_type_codes_are_told_from_megatrons(tmp_path, documents, dtype, code):
    corpus = open_corpus(spec(write_megatron(tmp_path / "d", documents, dtype, code)), tmp_path)
    assert all_tokens(corpus) == np.concatenate(documents).tolist()


@pytest.mark.parametrize("code", [6, 7])
@pytest.mark.parametrize("dtype", ["<f4", "<f8"])
def test_megatrons_floats_are_refused(tmp_path, dtype, code):
    with pytest.raises(StagewatchError, match="floating-point numbers"):
        open_corpus(spec(write_megatron(tmp_path / "d", DOCUMENTS, dtype, code)), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.uint32, np.uint64])
def test_what_deepspeed_writes_is_read(tmp_path, dtype):
    from deepspeed.runtime.data_pipeline.data_sampling import indexed_dataset

    builder = indexed_dataset.MMapIndexedDatasetBuilder(str(tmp_path / "d.bin"), dtype=dtype)
    for document in DOCUMENTS:
        builder.add_item_numpy(document)
        builder.end_document()
    builder.finalize(str(tmp_path / "d.idx"))
    tokens = all_tokens(open_corpus(spec(tmp_path / "d"), tmp_path))
    assert tokens == np.concatenate(DOCUMENTS).tolist()


def test_splits_fall_between_documents(tmp_path):
    corpus = open_corpus(spec(write_megatron(tmp_path / "d", DOCUMENTS), split=(8, 1, 1)), tmp_path)
    assert set(corpus.train_rows(0, len(corpus.sources[0].train)).tokens.flat) == set(range(80))
    assert set(corpus.validation_rows(0, corpus.validation_size).tokens.flat) == set(range(80, 90))


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".bin", lambda data: data[:-2], r"has 4,588 bytes, but d\.idx describes 4,590"),
        (".idx", lambda data: data[:500], "too short for its 100 sequences"),
        (".idx", lambda data: b"TNTIDX\0\0" + data[8:], "--dataset-impl mmap"),
        (".idx", lambda data: b"", "not a memory-mapped Megatron index"),
        (".idx", lambda data: data[:9] + b"\2" + data[10:], "format version 2"),
        (".idx", lambda data: data[:17] + b"\17" + data[18:], "not a type of token ids"),
        (".idx", lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (".bin", lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (".idx", lambda data: data[:18] + bytes(16), "is empty"),
    ],
)
def test_a_damaged_pair_is_refused(tmp_path, suffix, damage, message):
    prefix = write_megatron(tmp_path / "d", DOCUMENTS)
    path = Path(f"{prefix}{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StagewatchError, match=message):
        open_corpus(spec(prefix), tmp_path)


@pytest.mark.parametrize("name", ["d", "d.bin"])
def test_tokens_without_their_index_are_not_read_as_text(tmp_path, name):
    write_megatron(tmp_path / "d", DOCUMENTS)
    (tmp_path / "d.idx").unlink()
    with pytest.raises(StagewatchError, match=r"d\.idx does not exist"):
        open_corpus(spec(tmp_path / name), tmp_path)

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from stagewatch.config.spec import ValidationSpec
from stagewatch.errors import StagewatchError
from stagewatch.worker.engine.data.corpus import open_corpus
from tests.engine.data.corpora import spec, write_counting, write_index, write_megatron


@pytest.fixture
def counting(tmp_path):
    """Opens 1,000 tokens that count upwards: 99 training and 12 validation samples."""
    path = write_counting(tmp_path / "counting", 0, 1000)
    defaults = {"vocab_size": 1000, "split": (8, 1, 1)}
    return lambda **changes: open_corpus(spec(path, **defaults | changes), tmp_path / "cache")


def test_an_epoch_reads_every_training_sample_once_and_the_next_reshuffles(counting):
    rows = counting().train_rows(0, 2 * 99).tokens
    assert rows.dtype == np.int64
    assert (rows == rows[:, :1] + np.arange(9)).all()
    first, second = rows[:99, 0].tolist(), rows[99:, 0].tolist()
    assert sorted(first) == sorted(second) == list(range(0, 792, 8))
    assert sorted(first) != first != second


def test_the_order_depends_on_the_seed_and_not_on_how_it_is_read(counting):
    whole = counting().train_rows(0, 120).tokens
    in_parts = [counting().train_rows(first, 8).tokens for first in range(0, 120, 8)]
    assert (np.concatenate(in_parts) == whole).all()
    assert (counting(seed=2).train_rows(0, 120).tokens != whole).any()


def test_validation_shares_no_token_with_training_or_test_and_ignores_the_seed(counting):
    corpus = counting()
    rows = corpus.validation_rows(0, corpus.validation_size).tokens
    assert sorted(rows[:, 0]) == list(range(800, 892, 8))
    assert corpus.train_rows(0, 99).tokens.max() < 800 < rows.max() < 900
    assert (counting(seed=2, skip=[(0, 5)]).validation_rows(0, 12).tokens == rows).all()


def test_a_held_out_file_is_read_whole_and_alone_and_leaves_training_as_it_is(counting, tmp_path):
    def with_held_out(count):
        held_out = ValidationSpec(path=str(write_counting(tmp_path / "held", 2000, count)))
        trainer = spec(tmp_path / "counting", vocab_size=3000, split=(8, 1, 1))
        return open_corpus(trainer.model_copy(update={"validation": held_out}), tmp_path / "cache")

    corpus = with_held_out(33)
    assert sorted(corpus.validation_rows(0, corpus.validation_size).tokens[:, 0]) == [
        2000,
        2008,
        2016,
        2024,
    ]
    assert (corpus.train_rows(0, 120).tokens == counting().train_rows(0, 120).tokens).all()
    with pytest.raises(StagewatchError, match=r"validation\.path .* is too short"):
        with_held_out(8)


def test_skipped_positions_are_left_out_and_the_rest_keep_their_order(counting):
    expected = np.delete(counting().train_rows(0, 30).tokens, [*range(4, 12), 20], axis=0)
    assert (counting(skip=[(20, 21), (4, 10), (8, 12)]).train_rows(0, 21).tokens == expected).all()


def test_a_validation_share_below_one_sample_is_no_error(counting):
    corpus = counting(seq_len=64, split=(949, 50, 1))
    assert corpus.validation_size == 0
    assert corpus.train_rows(0, 40).tokens.shape == (40, 65)


def test_a_blend_follows_its_weights_and_a_small_source_repeats(tmp_path):
    blend = [
        {"path": str(write_counting(tmp_path / "large", 0, 2000)), "weight": 3},
        {"path": str(write_counting(tmp_path / "small", 5000, 43)), "weight": 1},
    ]
    corpus = open_corpus(spec(blend, vocab_size=6000, split=(95, 5, 0)), tmp_path)
    starts = corpus.train_rows(0, 40).tokens[:, 0]
    assert len(set(starts[starts < 5000])) == 30
    assert sorted(starts[starts >= 5000]) == sorted([*range(5000, 5040, 8)] * 2)
    assert corpus.validation_rows(0, corpus.validation_size).tokens.max() < 2000


def test_a_wide_blend_keeps_few_files_open(tmp_path):
    blend = [{"path": str(write_counting(tmp_path / f"part{n}", n, 20))} for n in range(400)]
    before = len(os.listdir("/proc/self/fd"))
    corpus = open_corpus(spec(blend, vocab_size=500, split=(1, 0, 0), seq_len=16), tmp_path)
    assert sorted(corpus.train_rows(0, 400).tokens[:, 0]) == list(range(400))
    assert len(os.listdir("/proc/self/fd")) - before <= 256


def test_a_trillion_tokens_need_no_index(tmp_path):
    prefix, lengths = tmp_path / "huge", np.full(1000, 10**9)
    write_index(prefix, lengths, np.arange(1000) * 2 * 10**9)
    with open(f"{prefix}.bin", "wb") as sparse:
        sparse.truncate(2 * 10**12)
    tracemalloc.start()
    try:
        corpus = open_corpus(spec(prefix, seq_len=2048), tmp_path)
        rows = corpus.train_rows(400_000_000, 4).tokens
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        os.unlink(f"{prefix}.bin")
    assert rows.shape == (4, 2049)
    assert len(corpus.sources[0].train) == (949 * 10**9 - 1) // 2048
    assert peak < 10**7


@pytest.mark.parametrize("token", [257, -1])
def test_a_token_outside_the_vocabulary_is_named(tmp_path, token):
    tokens = np.zeros(100, int)
    tokens[50] = token
    corpus = open_corpus(spec(write_megatron(tmp_path / "ids", [tokens], "<i4", 4)), tmp_path)
    with pytest.raises(StagewatchError, match=rf"token id {token} \(its token 50\).*only 257"):
        corpus.train_rows(0, 11)


def test_data_of_another_tokenizer_is_refused_on_opening(tmp_path):
    with pytest.raises(StagewatchError, match=r"set data\.tokenizer or model\.vocab_size"):
        open_corpus(spec(write_counting(tmp_path / "ids", 40_000, 100)), tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.txt", "does not exist"),
        ("folder", "holds no data file"),
        ("empty.txt", "too short: it has 0 tokens"),
        ("short.txt", "too short: it has 6 tokens, 6 of them for training, and one sample needs 9"),
    ],
)
def test_missing_or_short_data_is_a_plain_error(tmp_path, name, message):
    (tmp_path / "folder").mkdir()
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("short")
    with pytest.raises(StagewatchError, match=f"{name} .*{message}"):
        open_corpus(spec(tmp_path / name), tmp_path / "cache")


def test_a_missing_source_is_found_before_any_is_tokenized(tmp_path):
    (tmp_path / "first.txt").write_text("text " * 100)
    blend = [{"path": str(tmp_path / name)} for name in ("first.txt", "second.txt")]
    with pytest.raises(StagewatchError, match=r"second\.txt does not exist"):
        open_corpus(spec(blend), tmp_path / "cache")
    assert not (tmp_path / "cache").exists()


def test_data_needs_no_torch():
    code = (
        "import sys, stagewatch.worker.engine.data.listing, stagewatch.worker.engine.targets;"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

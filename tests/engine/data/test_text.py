import bz2
import gzip
import io
import json
import lzma
import os
import tarfile
import time
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from stagewatch.errors import StagewatchError
from stagewatch.worker.engine.data import cache, documents, encoding, sources
from stagewatch.worker.engine.data.corpus import open_corpus
from stagewatch.worker.engine.data.cursors import fingerprint
from tests.engine.data.corpora import PROSE, all_tokens, spec, write_tokenizer

TEXTS = ["First document,\nin two lines.", "Zweites Dokument: \u2028 ünïcödé.", "The third."]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
SAVED_FORMS = {
    "clean": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
}


@pytest.fixture
def tokens_of(tmp_path):
    def tokenize(name, content, **data):
        (tmp_path / name).write_bytes(content)
        return all_tokens(open_corpus(spec(tmp_path / name, **data), tmp_path / "cache"))

    return tokenize


def as_bytes(*texts):
    return [token for text in texts for token in (*text.encode(), 256)]


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_forms_give_the_same_tokens(tokens_of, form):
    content = SAVED_FORMS[form]
    assert tokens_of("a.txt", content(PROSE)) == as_bytes(PROSE)
    assert tokens_of("a.jsonl", content(LINES)) == as_bytes(*TEXTS)
    assert tokens_of("a.JSON.gz", gzip.compress(content(LINES))) == as_bytes(*TEXTS)


def test_blank_lines_and_empty_documents_are_passed_over(tokens_of):
    content = f'\n{LINES}  \n{{"text": ""}}\n{{"text": "half \\ud83d"}}'
    assert tokens_of("a.jsonl", content.encode()) == as_bytes(*TEXTS, "half \ufffd")


def test_the_text_key_is_a_setting(tokens_of):
    content = LINES.replace('"text"', '"content"').encode()
    assert tokens_of("a.jsonl", content, text_key="content") == as_bytes(*TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\n" * 20_000 + b"caf\xe9", "line 20001: byte 0xe9 is not UTF-8"),
        ("a.txt", "plain".encode("utf-16-le") * 9, "line 1: NUL bytes"),
        ("a.txt", bytes(5000), "line 1: NUL bytes"),
        ("a.txt", b"fine\n" * 20_000 + bytes(512) + b"fine", "line 20001: NUL bytes"),
        ("a.jsonl", LINES.encode() + bytes(512), "line 4: NUL bytes"),
        ("a.jsonl", LINES.encode() + b'{"text": "caf\xe9"}', "line 4: byte 0xe9"),
        ("a.jsonl", LINES.encode() + b'{"text": "cut sh', "line 4: not JSON .*column 10"),
        ("a.jsonl", b'{"body": "x"}', r"line 1: no key 'text', only \['body'\]; set data.text_key"),
        ("a.jsonl", b'{"text": null}', "line 1: 'text' is null, not a string"),
        ("a.json", b'"x"', "line 1: not a JSON object; JSON Lines has one object"),
        ("a.txt.gz", gzip.compress(PROSE.encode() * 9)[:-20], "not a whole gzip file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line_and_nothing_is_cached(
    tokens_of, tmp_path, name, content, message
):
    with pytest.raises(StagewatchError, match=message):
        tokens_of(name, content)
    assert {path.suffix for path in tmp_path.glob("cache/*")} <= {".lock"}


def archive(kind):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as file:
            file.writestr("a.txt", PROSE)
    else:
        with tarfile.open(fileobj=buffer, mode=kind) as file:
            file.addfile(tarfile.TarInfo("a.txt"))
    return buffer.getvalue()


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


@pytest.mark.parametrize(
    ("name", "content", "what"),
    [
        *((name, POINTER, "a Git LFS pointer") for name in ("a.txt", "a.jsonl", "a.jsonl.gz")),
        ("a.tar.gz", archive("w:gz"), "a tar archive"),
        ("a.tar", archive("w"), "a tar archive"),
        ("a.tgz", archive("w:gz"), "compressed with gzip"),
        ("a.zip", archive("zip"), "a zip archive"),
        ("a.jsonl.xz", lzma.compress(LINES.encode()), "compressed with xz"),
        ("a.txt.bz2", bz2.compress(PROSE.encode()), "compressed with bzip2"),
        ("a.parquet.gz", gzip.compress(b"PAR1\x15\x04\x15"), "a compressed Parquet or Arrow file"),
        ("a.parquet", PROSE.encode(), "not the table that its name says"),
        ("a.txt", PROSE.encode("utf-16"), "UTF-16"),
        ("a.txt", b"\n<!DOCTYPE html>" + PROSE.encode(), "a web page"),
        ("a.json", json.dumps([{"text": PROSE}], indent=2).encode(), "a JSON array"),
        ("train.jsonl.00", LINES.encode(), "JSON or a part of it"),
        ("train.jsonl.01", PROSE.encode().replace(b"\n", b" "), "JSON or a part of it"),
        ("train.txt", LINES.encode("utf-8-sig"), "JSON or a part of it"),
        ("xab", (LINES * 2).encode()[9:-9], "JSON or a part of it"),
        ("a.csv", b"id,text\n1,some words\n" * 9, "a table"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_only_passes_for_text_is_refused_by_name(tokens_of, tmp_path, name, content, what):
    with pytest.raises(StagewatchError, match=f"{name} is {what}"):
        tokens_of(name, content)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("start", ["PAR1 is a gene. ", "[1] A note.\n", "{ int a; }\n", "a\0b "])
def test_prose_that_resembles_another_format_is_read(tokens_of, start):
    assert tokens_of("from.jsonl.txt", (start + PROSE).encode()) == as_bytes(start + PROSE)


def test_a_line_past_the_limit_is_refused(tokens_of, monkeypatch):
    monkeypatch.setattr(documents, "LONGEST_LINE", 30)
    with pytest.raises(StagewatchError, match="line 1: longer than the limit of 30 characters"):
        tokens_of("a.jsonl", LINES.encode())


def test_text_in_pieces_gets_the_tokens_of_the_whole(tokens_of, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "PIECE", 100)
    tokenizer = write_tokenizer(tmp_path / "tok")
    expected = [*tokenizer.encode(PROSE).ids, tokenizer.token_to_id("<|stop|>")]
    tokenizer.enable_truncation(5)
    tokenizer.enable_padding(length=5)
    tokenizer.save(str(tmp_path / "tok" / "tokenizer.json"))
    settings = {"tokenizer": str(tmp_path / "tok"), "vocab_size": 300}
    assert tokens_of("a.txt", PROSE.encode(), **settings) == expected
    assert tokens_of("a.jsonl", json.dumps({"text": PROSE}).encode(), **settings) == expected


def test_without_an_end_token_a_blank_line_parts_documents(tokens_of, tmp_path):
    tokenizer = write_tokenizer(tmp_path / "tok", end=None)
    tokens = tokens_of("a.jsonl", LINES.encode(), tokenizer=str(tmp_path / "tok"), vocab_size=300)
    assert tokenizer.decode(tokens) == "".join(f"{text}\n\n" for text in TEXTS)


def test_the_cache_is_reused_until_the_file_or_the_tokenizer_changes(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text(PROSE)

    def entry(**data):
        corpus = open_corpus(spec(path, vocab_size=300, **data), tmp_path / "cache")
        return corpus.sources[0].tokens.path.stat().st_ino, all_tokens(corpus)

    original, written = entry(), path.stat().st_mtime_ns
    assert entry(seq_len=16, split=(1, 1, 0)) == original
    path.write_text(PROSE.swapcase())
    os.utime(path, ns=(written, written))
    assert entry()[1] == as_bytes(PROSE.swapcase())
    write_tokenizer(tmp_path / "tok")
    with_end = entry(tokenizer=str(tmp_path / "tok"))[1]
    write_tokenizer(tmp_path / "tok", end=None)
    assert entry(tokenizer=str(tmp_path / "tok"))[1] != with_end


@pytest.mark.parametrize("suffix", [".tokens", ".documents", ".written"])
@pytest.mark.parametrize("left", [0, 6])
def test_an_entry_that_is_cut_short_is_made_again(tmp_path, suffix, left):
    (tmp_path / "a.txt").write_text(PROSE)
    entry = open_corpus(spec(tmp_path / "a.txt"), tmp_path).sources[0].tokens.path
    os.truncate(entry.with_suffix(suffix), left)
    assert all_tokens(open_corpus(spec(tmp_path / "a.txt"), tmp_path)) == as_bytes(PROSE)


def test_one_changed_letter_is_noticed_wherever_it_is(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_HASHED_END", 10)
    monkeypatch.setattr("stagewatch.worker.engine.data.cursors._BLOCK_BYTES", 2)
    path, marks = tmp_path / "a.txt", set()
    for text in (PROSE, PROSE.replace("Line 77", "Lane 77")):
        path.write_text(text)
        os.utime(path, ns=(0, 0))
        marks.add(fingerprint(open_corpus(spec(path), tmp_path / "cache").sources[0]))
    assert len(marks) == 2


def test_entries_that_nothing_uses_are_pruned(tmp_path):
    folder, corpora = tmp_path / "cache", {}
    for name in ("opened", "running", "unused"):
        (tmp_path / name).write_text(PROSE)
        corpora[name] = open_corpus(spec(tmp_path / name), folder)
    (folder / "notes.txt").touch()
    long_ago = time.time() - (cache.UNUSED_DAYS + 1) * 86400
    for path in folder.iterdir():
        os.utime(path, (long_ago, long_ago))
    all_tokens(corpora["running"])
    open_corpus(spec(tmp_path / "opened"), folder)
    kept = {corpora[name].sources[0].tokens.path.stem for name in ("opened", "running")}
    assert {path.stem for path in folder.iterdir()} == {*kept, "notes"}


def test_of_many_ranks_one_tokenizes(tmp_path):
    (tmp_path / "a.txt").write_text(PROSE * 300)
    working = set()

    def rank(number):
        def on_progress(source, share):
            if share is not None and 0 < share < 1:
                working.add(number)

        return (
            open_corpus(spec(tmp_path / "a.txt"), tmp_path / "cache", on_progress)
            .train_rows(0, 4)
            .tokens
        )

    with ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(rank, range(4)))
    assert len(working) == 1
    assert all((batch == batches[0]).all() for batch in batches)


def test_tokenizing_streams_and_reports_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "cores", lambda: 3)
    (tmp_path / "a.txt").write_text("no-space-and-no-line-end/" * 1_000_000)
    shares = []
    tracemalloc.start()
    try:
        corpus = open_corpus(spec(tmp_path / "a.txt"), tmp_path, lambda _, s: shares.append(s))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert corpus.sources[0].tokens.count == 25_000_001
    assert peak < 10_000_000
    assert len(shares) > 20
    assert shares == sorted(shares)


def test_a_cache_that_cannot_be_written_is_a_plain_error(tmp_path):
    (tmp_path / "a.txt").write_text(PROSE)
    with pytest.raises(StagewatchError, match=r"cannot tokenize .*a\.txt into"):
        open_corpus(spec(tmp_path / "a.txt"), tmp_path / "a.txt" / "cache")


def test_nodes_that_do_not_share_locks_leave_each_others_drafts_alone(tokens_of, monkeypatch):
    def overtaken(files, *rest):
        with monkeypatch.context() as other_node:
            other_node.setattr(cache, "gethostname", lambda: "another")
            other_node.setattr(sources, "encode_texts", encoding.encode_texts)
            open_corpus(spec(files[0]), files[0].parent / "cache")
        yield from encoding.encode_texts(files, *rest)

    monkeypatch.setattr(cache, "_try_lock", lambda _: True)
    monkeypatch.setattr(sources, "encode_texts", overtaken)
    assert tokens_of("a.jsonl", LINES.encode()) == as_bytes(*TEXTS)

"""Time and memory of tokenizing, and of reading corpora up to a trillion tokens.

Each case runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from stagewatch.worker.engine.data.corpus import open_corpus
from tests.engine.data.chats import turns
from tests.engine.data.corpora import spec, write_index

CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQ_LEN = 2048
SAMPLES = 2000


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def tokenize(folder: Path, tokenizer: str, megabytes: int) -> str:
    lines = "".join(json.dumps({"text": text}) + "\n" for text in topics.values()).encode()
    path = folder / "corpus.jsonl"
    with path.open("wb") as file:
        while file.tell() < megabytes * 10**6:
            file.write(lines)
    started = cpu_seconds()
    open_corpus(spec(path, SEQ_LEN, 10**6, tokenizer=tokenizer), folder)
    rate = path.stat().st_size / 1e6 / (cpu_seconds() - started)
    return f"| {tokenizer} | {megabytes} | {rate:.1f} | {peak_megabytes():.0f} |"


def converse(folder: Path, megabytes: int) -> str:
    """The memory is the rank's own, without that of the processes that render the template."""
    paragraphs = [text for topic in topics.values() for text in topic.split("\n\n") if text]
    pick, path = random.Random(0), folder / "chats.jsonl"
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            messages = turns(*pick.choices(paragraphs, k=2 * pick.randint(1, 8)))
            print(json.dumps({"messages": messages}), file=file)
    started = cpu_seconds()
    (source,) = open_corpus(spec(path, SEQ_LEN, 10**6, tokenizer=CHAT_TOKENIZER), folder).sources
    rate = path.stat().st_size / 1e6 / (cpu_seconds() - started)
    padding = source.packed.facts["padding"] / source.packed.count
    return f"| {megabytes} | {rate:.1f} | {peak_megabytes():.0f} | {padding:.2%} |"


def read(folder: Path, tokens: int) -> str:
    """The file is sparse, so this measures the order and the mapping, and no disk."""
    documents = 10_000
    length = tokens // documents
    write_index(folder / "data", np.full(documents, length), np.arange(documents) * 2 * length)
    with (folder / "data.bin").open("wb") as file:
        file.truncate(2 * tokens)
    started = time.perf_counter()
    corpus = open_corpus(spec(folder / "data", SEQ_LEN), folder)
    corpus.train_rows(0, 1)
    first = time.perf_counter() - started
    memory = peak_megabytes()
    started = time.perf_counter()
    for consumed in range(SAMPLES):
        corpus.train_rows(consumed, 1)
    rate = SAMPLES / (time.perf_counter() - started)
    return f"| {tokens:.0e} | {first * 1000:.0f} | {memory:.0f} | {rate:,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=3, help="of the smaller text")
    parser.add_argument("--tokenizer", default="distilbert/distilgpt2")
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:

        def measure(case, *arguments):
            with tempfile.TemporaryDirectory() as folder:
                print(pool.submit(case, Path(folder), *arguments).result(), flush=True)

        print(
            "| Tokenizer | JSON Lines, MB | MB a CPU-second | Peak memory, MB |\n|---|---|---|---|"
        )
        for tokenizer in ("bytes", options.tokenizer):
            for megabytes in (options.megabytes, 10 * options.megabytes):
                measure(tokenize, tokenizer, megabytes)
        print("\n| Chats, MB | MB a CPU-second | Peak memory, MB | Padding |\n|---|---|---|---|")
        for megabytes in (options.megabytes, 10 * options.megabytes):
            measure(converse, megabytes)
        print("\n| Tokens | First sample, ms | Memory then, MB | Samples/s |\n|---|---|---|---|")
        for tokens in (10**8, 10**10, 10**12):
            measure(read, tokens)


if __name__ == "__main__":
    main()

"""What the jobs of this folder share: a loop, and the habits that HABIT may name.

A habit stops while the file `cured` is there, so one launch also shows what it cost.
"""

import gc
import itertools
import logging
import os
import random
import threading
import time

import torch

HABIT = os.environ.get("HABIT", "none")
BEGAN = time.monotonic()
index = []
lock = threading.Lock()
noise = random.Random()


def has(habit, *ranks):
    chosen = not ranks or int(os.environ["RANK"]) in ranks
    return habit == HABIT and chosen and not os.path.exists("cured")


def age():
    return time.monotonic() - BEGAN


def pause(seconds):
    """Stands for a GPU's work, which leaves the host's cores free."""
    spread = 0.3 if HABIT == "noise" else 0.05
    time.sleep(seconds * noise.uniform(1 - spread, 1 + spread))


class Block(torch.nn.Linear):
    def __init__(self, seconds):
        super().__init__(16, 16)
        self.seconds = seconds

    def forward(self, x):
        scale = 1 + age() / 15 if HABIT == "curriculum" else 1
        pause(self.seconds * scale * (2.2 if has("heavy_stage", 2) or has("long_rows", 1) else 1))
        return super().forward(x)


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10**5

    def __getitem__(self, index):
        if has("slow_worker", 1):
            decode_image()
        return torch.ones(16)


def decode_image():
    time.sleep(0.12)


def read_shard():
    time.sleep(0.15)


def load_batch(batches):
    if has("slow_loader", 2) or has("slow_first_stage", 0) or (has("late_storage") and age() > 25):
        read_shard()
    return next(batches)


def augment(seconds):
    pause(seconds)


def count_primes(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        sum(all(n % d for d in range(2, n)) for n in range(2, 60))


class RemoteFile:
    def write(self, data):
        time.sleep(self.delay)
        self.delay = 0

    def flush(self):
        pass


def save_checkpoint(seconds):
    file = RemoteFile()
    file.delay = seconds
    torch.save({"weights": torch.ones(4)}, file)


class RemoteLog(logging.Handler):
    def emit(self, record):
        time.sleep(0.1)


def log_metrics(step):
    logger = logging.Logger("metrics")
    logger.addHandler(RemoteLog())
    logger.info("step %d", step)


def refresh_cache():
    while HABIT == "lock":
        with lock:
            time.sleep(0.5 * has("lock", 3))
        time.sleep(0.01)


def update_statistics():
    with lock:
        pass


def tidy_up():
    gc.collect()


def habits(step):
    if has("extra_work", 3) or has("two_ranks", 1, 3):
        augment(0.25)
    if has("busy_python", 1):
        count_primes(0.1)
    if has("now_and_then", 2) and step % 8 == 0:
        augment(1.0)
    if has("frequent_save", 0) and step % 4 == 0:
        save_checkpoint(0.7)
    if has("occasional_save", 0) and step % 70 == 20:
        save_checkpoint(1.5)
    if has("slow_log", 0):
        log_metrics(step)
    if has("lock", 3):
        update_statistics()
    if has("collection", 1) or has("collection_in_turns", step % 4):
        tidy_up()


def loop(train):
    """`train` takes a batch."""
    global BEGAN
    workers = int(HABIT == "slow_worker")
    batches = iter(torch.utils.data.DataLoader(Samples(), batch_size=4, num_workers=workers))
    threading.Thread(target=refresh_cache, daemon=True).start()
    index.extend([n] for n in range(1_500_000 * (HABIT == "collection_in_turns")))
    BEGAN = time.monotonic()
    for step in itertools.count():
        for _ in range(1 + int(age() / 12) if HABIT == "ramp_up" else 1):
            train(load_batch(batches))
        habits(step)
        if os.environ["RANK"] == "0":
            print("step", step, time.time(), flush=True)

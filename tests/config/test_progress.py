import math
import random

import pytest

from stagewatch.config.progress import Counters, next_step, totals
from tests.config.specs import every_step, trainer_with

RAMP = {"micro": 2, "global": 16, "rampup": {"start": 4, "increment": 4, "samples": 48}}
LENGTHS = {"type": "discrete", "lengths": [8, 24, 64], "until": [2, 4]}


def test_each_size_of_a_ramp_up_lasts_an_equal_number_of_samples():
    steps = every_step(trainer_with({"batch": RAMP, "stop.steps": 9, "parallel.data": 2}))
    assert [step.batch_size for step in steps] == [4, 4, 4, 4, 8, 8, 12, 12, 16]
    assert [step.microbatches for step in steps] == [1, 1, 1, 1, 2, 2, 3, 3, 4]


def test_reshaping_keeps_the_tokens_that_fill_whole_rows():
    steps = every_step(trainer_with({"curriculum": LENGTHS | {"mode": "reshape"}, "stop.steps": 5}))
    shapes = [(step.seq_len, step.folds, step.tokens) for step in steps[::2]]
    assert shapes == [(8, 8, 512), (24, 2, 384), (64, 1, 512)]


@pytest.mark.parametrize(
    ("decay", "rates"),
    [
        ("constant", [0, 0.5, 1, 1, 1, 1, 1, 1]),
        ("linear", [0, 0.5, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        ("cosine", [0, 0.5, 1, 0.6 + 0.2 * 2**0.5, 0.6, 0.6 - 0.2 * 2**0.5, 0.2, 0.2]),
    ],
)
@pytest.mark.parametrize(("unit", "per_step"), [("steps", 1), ("samples", 8), ("tokens", 512)])
def test_a_step_has_the_rate_for_what_was_done_before_it(decay, rates, unit, per_step):
    optimizer = {"lr": 1, "min_lr": 0.2, "decay": decay, "unit": unit}
    optimizer |= {"warmup": 2 * per_step, "decay_over": 6 * per_step}
    steps = every_step(trainer_with({"optimizer": optimizer, "stop.steps": 8}))
    assert [step.lr for step in steps] == pytest.approx(rates)


def test_a_decay_by_tokens_starts_where_a_warm_up_by_samples_ends():
    optimizer = {"lr": 1, "decay": "linear", "unit": "tokens"}
    optimizer |= {"warmup": 16, "warmup_unit": "samples"}
    trainer = trainer_with({"optimizer": optimizer, "curriculum": LENGTHS, "stop.steps": 5})
    # The steps have 64, 64, 192, 192 and 512 tokens.
    expected = [0, 0.5, 1, 1 - 192 / 896, 1 - 384 / 896]
    assert [step.lr for step in every_step(trainer)] == pytest.approx(expected)


def test_totals_equal_stepping_through_generated_runs():
    chance = random.Random(0)
    for _ in range(150):
        increment = chance.randint(1, 5)
        ramp = {"start": 3, "increment": increment, "samples": chance.randint(1, 900)}
        curriculum = {"type": chance.choice(["linear", "root"]), "start": chance.randint(1, 64)}
        curriculum |= {"steps": chance.randint(1, 90), "multiple": chance.choice([1, 8])}
        curriculum |= {"mode": chance.choice(["truncate", "reshape"])}
        stop = {
            "steps": 120,
            "samples": chance.randint(30, 3000),
            "tokens": chance.randint(500, 90_000),
        }
        batch = {"global": 3 + increment * chance.randint(0, 7), "rampup": ramp}
        trainer = trainer_with({"batch": batch, "curriculum": curriculum, "stop": stop})
        start = done = chance.choice([Counters(), Counters(7, 29, 450)])
        for step in every_step(trainer, start):
            done = done.after(step)
        assert totals(trainer, start) == done, trainer


def test_totals_of_a_run_too_long_to_step_through():
    trainer = trainer_with({"curriculum": LENGTHS, "stop": {"steps": None, "tokens": "100T"}})
    steps = 4 + math.ceil((10**14 - 512) / 512)
    assert totals(trainer) == Counters(steps, 8 * steps, 10**14)
    assert next_step(trainer, Counters(steps - 1, 0, 0)).seq_len == 64


def test_a_run_that_only_time_stops_has_no_totals():
    assert totals(trainer_with({"stop": {"steps": None, "minutes": 5}})) is None

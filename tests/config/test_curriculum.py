"""Lengths against DeepSpeed's own scheduler, and its blocks as input."""

import random

import pytest

from stagewatch.config.check import parse_curriculum
from stagewatch.config.curriculum import length_at, length_changes
from stagewatch.config.problems import SpecError
from tests.config.specs import LEGACY, SCHEDULE, data_efficiency, spec_with


def generated_blocks(count):
    chance = random.Random(0)
    for _ in range(count):
        start, stages = chance.randint(1, 300), chance.randint(1, 5)
        config = {
            "total_curriculum_step": chance.randint(1, 200),
            "difficulty_step": chance.choice([1, 3, 8, 16, 64]),
            "root_degree": chance.choice([0.5, 1, 2, 2.5, 3]),
            "difficulty": [chance.randint(1, 512) for _ in range(stages + 1)],
            "max_step": sorted(chance.sample(range(1, 200), stages)),
        }
        yield {
            "min_difficulty": start,
            "max_difficulty": start + chance.choice([0, 5, chance.randint(1, 2000)]),
            "schedule_type": chance.choice(["fixed_linear", "fixed_root", "fixed_discrete"]),
            "schedule_config": config,
        }


def test_lengths_equal_deepspeeds_on_generated_schedules():
    from deepspeed.runtime.data_pipeline.curriculum_scheduler import CurriculumScheduler

    for block in generated_blocks(500):
        theirs, ours = CurriculumScheduler(block), parse_curriculum(block)
        steps = [*range(1, 260), 10**9]
        assert [length_at(ours, n) for n in steps] == list(map(theirs.get_difficulty, steps)), block


def test_the_changes_are_those_found_by_trying_every_step():
    for block in generated_blocks(200):
        curriculum = parse_curriculum(block)
        changes = dict(length_changes(curriculum))
        length = None
        for step in range(1, max(changes) + 50):
            length = changes.get(step, length)
            assert length == length_at(curriculum, step), block


@pytest.mark.parametrize(
    "block",
    [
        SCHEDULE,
        LEGACY,
        {"curriculum_learning": LEGACY, "train_batch_size": 8},
        data_efficiency("seqlen_truncate"),
        {"data_efficiency": data_efficiency("seqlen_truncate", difficulty_type="value")},
    ],
)
def test_deepspeeds_blocks_are_accepted_as_they_are(block):
    assert parse_curriculum(block) == parse_curriculum({"start": 8, "end": 64, "steps": 20})
    assert spec_with({"curriculum": block}).trainer.curriculum == parse_curriculum(block)


def test_reshaping_comes_from_the_metrics_name():
    assert parse_curriculum(data_efficiency("seqlen_reshape")).mode == "reshape"


@pytest.mark.parametrize(
    ("block", "words"),
    [
        (LEGACY | {"enabled": False}, "no curriculum is enabled"),
        (LEGACY | {"enabled": "CL_ENABLED"}, "CL_ENABLED"),
        (LEGACY | {"min_difficulty": "CL_MIN"}, "CL_MIN"),
        (LEGACY | {"schedule_type": "custom"}, "fixed_linear"),
        (LEGACY | {"schedule_type": "fixed_root"}, "root_degree: is missing"),
        (data_efficiency("vocabularyrarity"), "only the length"),
        (data_efficiency("seqlen_truncate", difficulty_type="percentile"), "use value"),
    ],
)
def test_blocks_that_mean_something_else_are_refused(block, words):
    with pytest.raises(SpecError, match=words):
        parse_curriculum(block)

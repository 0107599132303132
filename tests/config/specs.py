"""Small specs and command lines for the tests of this folder."""

import pytest

from stagewatch.config.check import parse_spec
from stagewatch.config.hub import complete
from stagewatch.config.importers.megatron import import_job
from stagewatch.config.load import merge
from stagewatch.config.problems import SpecError
from stagewatch.config.progress import Counters, finished, next_step

MINIMAL = {
    "model": {"layers": 4, "hidden": 64, "heads": 4, "seq_len": 64},
    "data": {"path": "corpus.txt"},
    "stop": {"steps": 30},
}
FLAGS = (
    "--num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 64 "
    "--micro-batch-size 2 --global-batch-size 16 --lr 1e-3 --data-path /data/web_text_document"
)
SCHEDULE = {
    "min_difficulty": 8,
    "max_difficulty": 64,
    "schedule_type": "fixed_linear",
    "schedule_config": {"total_curriculum_step": 20, "difficulty_step": 8},
}
LEGACY = {"enabled": True, "curriculum_type": "seqlen", **SCHEDULE}


def data_efficiency(name, **metric):
    learning = {"enabled": "true", "curriculum_metrics": {name: SCHEDULE | metric}}
    return {"enabled": True, "data_sampling": {"enabled": True, "curriculum_learning": learning}}


def spec_with(changes):
    return parse_spec({"trainer": merge(MINIMAL, changes)})


def trainer_with(changes):
    return complete(spec_with(changes).trainer)


def problems_with(changes):
    with pytest.raises(SpecError) as caught:
        trainer_with(changes)
    return dict(caught.value.errors)


def every_step(trainer, done=None):
    """The steps of a run, taken one at a time as the ranks take them."""
    done, steps = done or Counters(), []
    while not finished(trainer, done):
        steps.append(next_step(trainer, done))
        done = done.after(steps[-1])
    return steps


def import_text(folder, command, config=None):
    (folder / "job.sh").write_bytes(command.encode())
    if config is None:
        return import_job(folder / "job.sh")
    (folder / "ds.json").write_bytes(config.encode())
    return import_job(folder / "job.sh", folder / "ds.json")

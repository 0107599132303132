"""Runs the trainer's real entry point on real ranks, forked from a process that imported torch.

run = train(tmp_path / "a", small_spec(corpus, parallel={"pipeline": 2}))
again = train(tmp_path / "b", run.spec, resume_from=[run.checkpoints[2]])
assert again.series("loss")[3] == run.series("loss")[3]
"""

import os
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from pydoc_data.topics import topics
from subprocess import Popen

from pydantic import TypeAdapter

from stagewatch.config.check import parse_spec
from stagewatch.config.hub import complete
from stagewatch.config.load import merge
from stagewatch.config.spec import TrainerSpec
from stagewatch.protocol.job import (
    JOB_DIR_VARIABLE,
    JOB_FILE,
    RECORDS_FOLDER,
    TRAINER_MODULE,
    JobRecord,
    TrainerJob,
)
from stagewatch.worker.engine.rank import main
from tests.support.forks import FORKS, append_output_to, start_fork_server
from tests.support.waiting import free_port

RECORD = TypeAdapter(JobRecord)


def write_corpus(folder, characters=100_000):
    path = Path(folder) / "corpus.txt"
    path.write_text("".join(topics[name] for name in sorted(topics))[:characters], encoding="utf-8")
    return path


def trainer_spec(data):
    """Check and complete plain data, as submission and the trainer do."""
    return complete(parse_spec({"trainer": data}).trainer)


def small_spec(corpus, **overrides):
    """A run of a second or so. Adam's large `eps` makes updates follow the gradients' scale."""
    base = {
        "model": {"layers": 4, "hidden": 32, "heads": 4, "seq_len": 32, "init_std": 0.1},
        "data": {"path": str(corpus)},
        "batch": {"micro": 2, "global": 8},
        "optimizer": {"lr": 0.02, "eps": 0.01},
        "validation": {"samples": 5},
        "stop": {"steps": 4},
        "precision": "fp32",
    }
    return trainer_spec(merge(base, overrides))


@dataclass
class Run:
    spec: TrainerSpec
    folder: Path

    def records(self, kind):
        files = sorted(self.folder.glob(f"{RECORDS_FOLDER}/*"))
        lines = [line for file in files for line in file.read_text().split("\n")[:-1]]
        records = map(RECORD.validate_json, lines)
        return [record for record in records if record.type == kind]

    def series(self, name):
        """A metric's values by step."""
        return {m.step: m.values[name] for m in self.records("metrics") if name in m.values}

    @property
    def checkpoints(self):
        """Published folders by step."""
        return {saved.step: Path(saved.path) for saved in self.records("saved")}

    @property
    def outcome(self):
        return next(iter(self.records("outcome")), None)

    @property
    def log(self):
        return "\n".join(path.read_text() for path in sorted(self.folder.glob("rank-*.log")))


def write_job(folder, spec, resume_from=(), **more):
    folder.mkdir(parents=True, exist_ok=True)
    job = TrainerJob(
        trainer=spec,
        checkpoint_dir=str(folder / "checkpoints"),
        cache_dir=str(folder.parent / "cache"),
        resume_from=[str(path) for path in resume_from],
        **more,
    )
    (folder / JOB_FILE).write_text(job.model_dump_json())


def train(folder, spec, *, expect="completed", prepare=None, **job):
    """Run one attempt on the CPU. `prepare(rank)` runs first in each rank, and must pickle."""
    write_job(folder, spec, **job)
    start_fork_server()
    size, port = spec.parallel.ranks, free_port()
    ranks = [
        FORKS.Process(target=_rank, args=(folder, rank, size, port, prepare))
        for rank in range(size)
    ]
    try:
        for rank in ranks:
            rank.start()
        _wait_for_all_or_a_failure(ranks)
    finally:
        for rank in filter(FORKS.Process.is_alive, ranks):
            rank.kill()
            rank.join()
    run = Run(spec, folder)
    assert (run.outcome and run.outcome.result) == expect, run.log
    assert any(rank.exitcode for rank in ranks) == (expect in ("failed", None)), run.log
    return run


@contextmanager
def torchrun(folder, spec, module=TRAINER_MODULE, **job):
    """Start an attempt as the agent does, on GPUs if there are any, and end it on leaving."""
    write_job(folder, spec, **job)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    options = [f"--master-port={free_port()}", f"--nproc-per-node={spec.parallel.ranks}"]
    environment = os.environ | {JOB_DIR_VARIABLE: str(folder), "OMP_NUM_THREADS": "1"}
    with (
        (folder / "rank-all.log").open("w") as log,
        Popen(
            [*launcher, *options, "-m", module], env=environment, stdout=log, stderr=log
        ) as child,
    ):
        try:
            yield child, Run(spec, folder)
        finally:
            child.terminate()


def train_with_torchrun(folder, spec, **job):
    with torchrun(folder, spec, **job) as (launcher, run):
        assert launcher.wait() == 0, run.log
    return run


def _wait_for_all_or_a_failure(ranks):
    """As torchrun does."""
    while not any(rank.exitcode for rank in ranks):
        if not (running := [rank.sentinel for rank in ranks if rank.exitcode is None]):
            return
        wait(running)


def _rank(folder, rank, size, port, prepare):
    append_output_to(folder / f"rank-{rank}.log")
    os.environ.update(
        {JOB_DIR_VARIABLE: str(folder), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)},
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        GLOO_SOCKET_IFNAME="lo",
    )
    if prepare:
        prepare(rank)
    sys.exit(main())

"""A rank's life: read the job, find the data, train, and say why it ended."""

import logging
import os
import sys
import time
from contextlib import closing
from pathlib import Path

from stagewatch.config.continuation import continuation
from stagewatch.errors import StagewatchError
from stagewatch.imports import lasting_imports
from stagewatch.protocol.job import JOB_DIR_VARIABLE, JOB_FILE, STOP_FILE, Outcome, TrainerJob

from . import phases
from .checkpoint.kept_tokenizer import settle
from .checkpoint.manifest import first_readable
from .data.corpus import open_corpus
from .huggingface.destination import export_folder, require_free
from .records import Records
from .stopping import StopRequests


def main() -> int:
    """Returns the exit status. A crash is left to propagate, so that its traceback is seen."""
    folder = Path(os.environ[JOB_DIR_VARIABLE])
    _log_to_stdout()
    with closing(Records(folder, int(os.environ["RANK"]))) as records:
        try:
            _run(folder, records)
        except StagewatchError as error:
            records.write(Outcome(result="failed", message=str(error)))
            print(error, file=sys.stderr)
            return 1
    return 0


def _run(folder: Path, records: Records) -> None:
    started = time.monotonic()
    job = TrainerJob.model_validate_json((folder / JOB_FILE).read_bytes())
    phases.enter("data")
    if os.environ["RANK"] == "0" and (destination := export_folder(job)):
        require_free(destination)
    checkpoints = [Path(path) for path in job.resume_from]
    if saved := first_readable(checkpoints):
        job.trainer = continuation(saved.trainer, job.trainer, weights_only=job.weights_only)
    job.trainer, tokenizer, tokenizer_files = settle(
        job.trainer, records.warn, checkpoints, weights_only=job.weights_only
    )
    corpus = open_corpus(job.trainer, Path(job.cache_dir), tokenizer=tokenizer)

    # Torch comes after the data, so that a wrong path is reported in a second.
    phases.enter("startup")
    with lasting_imports():
        from .loop import run_job

    requests = StopRequests(folder / STOP_FILE, job.trainer.stop.minutes, started)
    run_job(job, corpus, tokenizer_files, records, requests)


def _log_to_stdout() -> None:
    logger = logging.getLogger(__package__)
    logger.addHandler(logging.StreamHandler(sys.stdout))
    logger.setLevel(logging.INFO)
    logger.propagate = False

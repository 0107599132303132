"""On a trainer's PYTHONPATH, it makes an endless run mostly wait, as a host does beside a GPU."""

import os
import sys
import time
from pathlib import Path

ENDLESS_STEPS = 10**6
STEP_SECONDS = 0.08

if "-m stagewatch.worker.engine" in " ".join(sys.orig_argv):
    from stagewatch.protocol.job import JOB_DIR_VARIABLE, JOB_FILE
    from stagewatch.worker.engine.records import Records

    record = Records.metrics

    def record_and_wait(*arguments):
        record(*arguments)
        if f'"steps":{ENDLESS_STEPS},' in Path(os.environ[JOB_DIR_VARIABLE], JOB_FILE).read_text():
            time.sleep(STEP_SECONDS)

    Records.metrics = record_and_wait

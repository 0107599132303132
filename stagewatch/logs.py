"""The log that a worker and a Slurm job's batch step write, often into one file."""

import logging


def log_to_stderr() -> None:
    """Other libraries stay at WARNING."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("stagewatch").setLevel(logging.INFO)

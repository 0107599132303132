"""Real processes that skip their imports: they are forked from one that has done them."""

import multiprocessing
import os
import sys
from multiprocessing import forkserver
from unittest.mock import patch

from stagewatch.cli.main import main

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.preload"])


def start_fork_server():
    """Libraries read these as they are imported."""
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"):
        forkserver.ensure_running()


class ForkedCommand(FORKS.Process):
    """A `stagewatch` command that appends its output to a file, with the methods of a Popen."""

    def __init__(self, arguments, environment, cwd, log):
        start_fork_server()
        super().__init__(target=_run, args=(arguments, environment, cwd, log), daemon=True)
        self.start()

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        assert self.exitcode is not None, f"it still runs after {timeout} s"
        return self.exitcode


def append_output_to(log):
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)


def _run(arguments, environment, cwd, log):
    append_output_to(log)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[:] = ["stagewatch", *arguments]
    main()

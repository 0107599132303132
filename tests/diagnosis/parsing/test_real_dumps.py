"""The readers against what py-spy and faulthandler really print."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from stagewatch.diagnosis.activity import activity_of
from stagewatch.diagnosis.frames import is_passive, own_line
from stagewatch.diagnosis.job import arrange, main_thread
from stagewatch.diagnosis.parsing.read import read_evidence
from stagewatch.redaction import MASK
from tests.support.waiting import wait_for

JOB = """
import ctypes, faulthandler, multiprocessing, os, queue, threading

def read_shard(index, api_token):
    threading.Event().wait()

def next_batch():
    queue.Queue().get()

PR_SET_PTRACER, ANY = 0x59616D61, ctypes.c_ulong(-1)
child = os.fork()
ctypes.CDLL(None).prctl(PR_SET_PTRACER, ANY, 0, 0, 0)
if child == 0:
    read_shard(4, "not-for-reports")
results = multiprocessing.Queue()
results.put(1)
faulthandler.dump_traceback_later(0.2, repeat=True)
next_batch()
"""


def py_spy(pid, *options):
    command = [Path(sys.executable).with_name("py-spy"), "dump", "--pid", str(pid), *options]
    return subprocess.run(command, capture_output=True, text=True).stdout


def only_rank(text):
    (rank,) = arrange(read_evidence([("dump", text)]).captures[0], None).ranks
    return rank


@pytest.fixture(scope="module")
def stuck(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stuck")
    (folder / "job.py").write_text(JOB)
    with (folder / "log").open("w") as log:
        job = subprocess.Popen([sys.executable, folder / "job.py"], stderr=log, process_group=0)
    try:
        wait_for(
            lambda: py_spy(job.pid, "--subprocesses").count("wait (threading.py") == 4,
            "the job to block",
        )
        yield job.pid, folder / "log"
    finally:
        os.killpg(job.pid, signal.SIGKILL)
        job.wait()


@pytest.mark.parametrize("form", [[], ["--json"]], ids=["text", "json"])
@pytest.mark.parametrize("option", ["--nonblocking", "--native", "--locals", "--full-filenames"])
def test_py_spy(stuck, form, option):
    rank = only_rank(py_spy(stuck[0], *form, option))

    assert rank.evidence.process.pid == stuck[0]
    assert own_line(rank.main.frames).function == "next_batch"
    assert activity_of(rank).cause == "data_stall"
    assert [is_passive(thread) for thread in rank.threads if not thread.main] == [True]
    assert rank.main.frames[0].native == (option == "--native")
    assert any(frame.locals for frame in rank.main.frames) == (option == "--locals")


def test_py_spy_with_subprocesses_and_secret_locals(stuck):
    (child,) = only_rank(py_spy(stuck[0], "--subprocesses", "--locals")).evidence.children
    line = own_line(main_thread(child.samples[0]).frames)
    assert (line.function, line.locals) == ("read_shard", {"index": "4", "api_token": MASK})


def test_repeated_faulthandler_dumps_are_one_process(stuck):
    wait_for(lambda: stuck[1].read_text().count("next_batch") > 2, "three dumps")
    rank = only_rank(stuck[1].read_text().rpartition("Timeout")[0])
    assert len(rank.evidence.process.samples) > 1
    assert own_line(rank.main.frames).function == "next_batch"

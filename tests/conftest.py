"""What keeps the whole suite quick and repeatable."""

import os
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis.internal.conjecture import providers

from stagewatch.imports import lasting_imports

# The workers take one file at a time, so a long file that began last would run alone at the end.
LONGEST_FIRST = (
    "tests/slurm/",
    "tests/install/",
    "tests/service/api/test_fuzzing.py",
    "tests/slowness/test_real_jobs.py",
    "tests/hangs/",
    "tests/e2e/",
    "tests/watch/",
    "tests/engine/",
    "tests/docs/",
    "tests/service/dashboard/",
    "tests/cli/",
)
LISTED_FROM_SECONDS = 5

# Container images often set this. Each of hundreds of processes would compile the source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Huge pages spare the processes that tests start most of their page faults.
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")

# Hypothesis also draws the constants of whatever source has been imported so far. A seeded test's
# examples would depend on the tests that ran before it, and no setting turns that off.
pytest.MonkeyPatch().setattr(providers, "_get_local_constants", providers.Constants)


@pytest.fixture
def paced(monkeypatch):
    """While a test waits for a timeout, its endless run would take both cores from the others."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "support/paced"), os.pathsep)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with lasting_imports():
        return (yield)


def pytest_collection_modifyitems(items):
    def place(item):
        return [not item.nodeid.startswith(start) for start in LONGEST_FIRST]

    items.sort(key=place)


def pytest_terminal_summary(terminalreporter, config):
    """With --durations, also list the time of each file."""
    if config.option.durations is None:
        return
    seconds = Counter()
    for reports in terminalreporter.stats.values():
        for report in reports:
            if type(report) is pytest.TestReport:  # A subtest's time is part of its test's.
                seconds[report.nodeid.partition("::")[0]] += report.duration
    terminalreporter.section("slowest files")
    for file, total in seconds.most_common():
        if total >= LISTED_FROM_SECONDS:
            terminalreporter.line(f"{total:7.1f}s {file}")

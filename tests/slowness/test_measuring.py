"""The node's side of a profile."""

import gc
import math
import os
import signal
import threading
import time
from functools import partial
from types import SimpleNamespace

import pynvml
import pytest

from stagewatch.worker.probe import layout
from stagewatch.worker.probe.ring import Ring
from stagewatch.worker.watchdog.probed import Probed
from stagewatch.worker.watchdog.profiling import profiler
from stagewatch.worker.watchdog.profiling.gpu_load import sample_gpus
from stagewatch.worker.watchdog.profiling.intervals import device_waits, with_gradient_waits
from stagewatch.worker.watchdog.profiling.pace import Pace
from stagewatch.worker.watchdog.profiling.stack_samples import read_samples


@pytest.fixture
def probed(tmp_path):
    path = tmp_path / f"{os.getpid()}.ring"
    others = gc.callbacks[:]  # Hypothesis leaves one, which would swallow a signal's exception.
    gc.callbacks.clear()
    ring = Ring(str(path), 0, 1)
    yield Probed(path)
    ring.timeline.disown()
    gc.callbacks[:] = others


def test_collections_are_timed(probed):
    before = time.monotonic()
    gc.collect()
    after = time.monotonic()
    assert [c for c in probed.collections() if before <= c[0] < c[1] <= after]


def test_a_signal_during_a_collection_still_reaches_the_job(probed):
    def interrupt(*_):
        raise KeyboardInterrupt

    class Litter:
        pass

    # A builtin sends it while the collector runs, with no Python frame to handle it in.
    Litter.__del__ = staticmethod(partial(os.system, f"kill -URG {os.getpid()}"))
    handler = signal.signal(signal.SIGURG, interrupt)
    try:
        gc.collect()
        litter = Litter()
        litter.itself = litter
        del litter
        with pytest.raises(KeyboardInterrupt):
            gc.collect(), time.sleep(5)
    finally:
        signal.signal(signal.SIGURG, handler)


def call(number, entered, left=math.nan):
    blank = layout.Record(*[0] * len(layout.Record._fields))
    times = {"entered": entered, "entered_wall_ns": int(entered * 1e9), "awaited": entered}
    return blank._replace(
        number=number, state=layout.ISSUED, flags=layout.ON_DEVICE, left=left, **times
    )


def test_a_device_waits_only_for_a_call_that_the_host_has_waited_for():
    # Two buckets of DDP, which are waited for together, and the next step's first.
    records = with_gradient_waits([call(0, 1), call(1, 2), call(2, 4)], [(3, 3.1)])
    made = [record.entered_wall_ns + 500 for record in records]
    running = {2.5: made[:1], 5: [], 6: made[1:2], 7: made[2:], 8: []}
    samples = [(time, True, created) for time, created in running.items()]
    assert [(w.start, w.end, w.call.number) for w in device_waits(records, samples)] == [(6, 7, 1)]


def test_samples_are_sorted_into_work_waits_and_helpers():
    rank, worker = 'process 7:"python a;b.py"', 'process 9:"python"'
    fork = "_bootstrap (/usr/lib/python3.12/multiprocessing/process.py:314)"
    text = f"""\
{rank};thread (7): MainThread;main (/my (old) job/t.py:4) 5
{rank};thread (0x7F00): MainThread;main (/t.py:5);during (/x/_stagewatch_probe/waits.py:9) 3
{rank};thread (8): a;b;run (/usr/lib/python3.12/threading.py:9) 8
{rank};{worker};thread (9): MainThread;main (/t.py:2);{fork};decode (/t.py:30) 6
{rank};process 11:"python";thread (11): MainThread;main (/t.py:4) 8
"""
    samples = read_samples(text, 7, other_ranks={11})
    assert (samples.count, samples.main) == (8, {(("main", "/my (old) job/t.py", 4),): 5})
    assert samples.helpers == {(("decode", "/t.py", 30),): 6}


def test_source_that_is_read_too_late_to_be_masked_stays_out(tmp_path, monkeypatch):
    script = tmp_path / "train.py"
    script.write_text("login(password='hunter2hunter2')\n")
    outlines = [(("main", str(script), 1),)]
    assert profiler.with_sources(outlines)[0][0].source.startswith("login")

    unstuck, done, add_sources = threading.Event(), threading.Event(), profiler.add_sources
    monkeypatch.setattr(profiler, "BRIEF_SECONDS", 0)
    monkeypatch.setattr(
        profiler, "add_sources", lambda ranks: (unstuck.wait(), add_sources(ranks), done.set())
    )
    [[frame]] = profiler.with_sources(outlines)
    unstuck.set()
    assert done.wait(30)
    assert frame.source is None


@pytest.mark.parametrize("step", [0.2, 30])
def test_the_pace_drops_when_steps_get_longer(step):
    pace, ratios, calls = Pace(), [], 0.0
    for tick in range(2400):
        calls += 0.5 / step / (1 if tick < 2000 else 1.5)
        pace.observe(tick / 2, int(calls))
        ratios.append(pace.ratio)
    assert ratios[0] is None
    assert min(ratios[1000:2000]) > 0.9
    assert min(ratios[2000:]) < 0.8


def test_a_gpu_is_read_with_its_throttling_and_its_strangers(monkeypatch):
    users = [SimpleNamespace(pid=p, usedGpuMemory=m) for p, m in ((10, 900), (11, 5), (99, 50))]
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 1,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetComputeRunningProcesses": lambda handle: users,
        "nvmlDeviceGetClockInfo": lambda handle, clock: 1200,
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda handle: (
            pynvml.nvmlClocksThrottleReasonHwThermalSlowdown
            | pynvml.nvmlClocksThrottleReasonGpuIdle
        ),
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    [gpu] = sample_gpus({10: 0, 11: 1}, 0)
    assert (gpu.ranks, gpu.other_pids, gpu.clock_mhz) == ([0], [99], 1200)
    assert gpu.throttled == ["overheating"]

"""The GPUs' state, from a made-up NVML and kernel log."""

from types import SimpleNamespace

import pynvml
import pytest

from stagewatch.worker.watchdog import gpus
from tests.support.waiting import wait_for


@pytest.fixture
def ecc(monkeypatch):
    """Four GPUs that differ only in their PCI domain. One is another job's, and one is lost."""
    counts, closed = {0: 5, 1: 0}, []

    def handle(index):
        if index > 1:
            raise {2: pynvml.NVMLError_NoPermission, 3: pynvml.NVMLError_GpuIsLost}[index]
        return index

    def unsupported(_):
        raise pynvml.NVMLError_FunctionNotFound

    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: closed.append(True),
        "nvmlDeviceGetCount": lambda: 4,
        "nvmlDeviceGetHandleByIndex": handle,
        "nvmlDeviceGetName": lambda _: "H100",
        "nvmlDeviceGetPciInfo": lambda gpu: SimpleNamespace(domain=10 + gpu, bus=0, device=0),
        "nvmlDeviceGetComputeRunningProcesses": lambda gpu: [SimpleNamespace(pid=100 + gpu)],
        "nvmlDeviceGetMemoryInfo": lambda _: SimpleNamespace(used=7),
        "nvmlDeviceGetUtilizationRates": unsupported,
        "nvmlDeviceGetTotalEccErrors": lambda gpu, *_: counts[gpu],
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    return SimpleNamespace(counts=counts, closed=closed)


def test_a_gpu_has_only_its_own_errors_since_the_launch(ecc, tmp_path, monkeypatch):
    log = tmp_path / "kmsg"
    log.write_text("4,811,5000000,-;NVRM: Xid (PCI:000a:00:00): 13, pid=1, Graphics Exception\n")
    monkeypatch.setattr(gpus, "KERNEL_LOG", log)
    reader = gpus.GpuReader()
    wait_for(lambda: ecc.closed, "the reading at the launch")
    ecc.counts[1] = 2
    with log.open("a") as file:
        file.write("6,812,90000000,-;eth0: link up\n")
        file.write("4,813,91000000,-;NVRM: Xid (PCI:000B:00:00): 48, pid=2, DBE\n")
        file.write("4,814,92000000,-,caller=T1;NVRM: Xid (PCI:000b:00:00 GPU-I:01): 95, pid=3\n")

    for _ in range(2):
        (sound, faulty, lost), notes = reader.read({100: 4, 101: 5})
        assert (sound.ranks, sound.xid_errors, sound.uncorrected_ecc_errors) == ([4], [], 0)
        assert (faulty.ranks, faulty.xid_errors, faulty.uncorrected_ecc_errors) == (
            [5],
            [48, 95],
            2,
        )
        assert (sound.error, lost.index, lost.error, notes) == (None, 3, "GPU is lost", [])


def test_a_kernel_log_that_cannot_be_read_is_noted(ecc, tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "KERNEL_LOG", tmp_path / "missing")
    assert "Xid errors are unknown" in gpus.GpuReader().read({})[1][0]

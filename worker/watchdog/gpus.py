"""The state of this node's GPUs, from NVML and the kernel's log."""

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import pynvml

from stagewatch.diagnosis.evidence import Gpu

# A record of /dev/kmsg: `4,812,MICROSECONDS,-;NVRM: Xid (PCI:0000:3b:00): 79, pid=...`
_XID = re.compile(r"\d+,\d+,(\d+),[^;]*;NVRM: Xid \(PCI:\w{4}:(\w\w:\w\w)[^)]*\): (\d+)")


def read_gpus(ranks: Mapping[int, int], since: float) -> tuple[list[Gpu], list[str]]:
    """The GPUs, and notes on what could not be read. `ranks` is by pid; `since` is monotonic."""
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return [], []
    except pynvml.NVMLError as error:
        return [], [f"The GPU driver does not answer: {error}."]
    notes = []
    try:
        xids = find_xids(_kernel_log(), since)
    except OSError:
        xids = {}
        notes.append("Xid errors are unknown: this user may not read the kernel's log.")
    try:
        return [_read_gpu(i, ranks, xids) for i in range(pynvml.nvmlDeviceGetCount())], notes
    finally:
        pynvml.nvmlShutdown()


def _read_gpu(index: int, ranks: Mapping[int, int], xids: Mapping[str, list[int]]) -> Gpu:
    gpu = Gpu(index=index)
    lacking = (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission)
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        gpu.name = pynvml.nvmlDeviceGetName(handle)
        address = pynvml.nvmlDeviceGetPciInfo(handle)
        gpu.xid_errors = xids.get(f"{address.bus:02x}:{address.device:02x}", [])
        with contextlib.suppress(*lacking):
            users = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            gpu.ranks = sorted(ranks[user.pid] for user in users if user.pid in ranks)
        with contextlib.suppress(*lacking):
            gpu.memory_used = pynvml.nvmlDeviceGetMemoryInfo(handle).used
        with contextlib.suppress(*lacking):
            gpu.utilization = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
        with contextlib.suppress(*lacking):
            gpu.uncorrected_ecc_errors = pynvml.nvmlDeviceGetTotalEccErrors(
                handle, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
            )
    except pynvml.NVMLError as error:
        gpu.error = str(error)
    return gpu


def find_xids(kernel_log: Iterable[str], since: float) -> dict[str, list[int]]:
    """The Xid errors since a monotonic time, by PCI bus and device."""
    found: dict[str, list[int]] = defaultdict(list)
    for record in kernel_log:
        match = _XID.match(record)
        if match and int(match[1]) / 1e6 >= since and int(match[3]) not in found[match[2].lower()]:
            found[match[2].lower()].append(int(match[3]))
    return found


def _kernel_log() -> Iterator[str]:
    log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    deadline = time.monotonic() + 2
    try:
        while time.monotonic() < deadline:
            try:
                yield os.read(log, 8192).decode(errors="replace")
            except BrokenPipeError:  # The record was overwritten before it was read.
                continue
            except BlockingIOError:
                return
    finally:
        os.close(log)

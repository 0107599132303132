"""A worker's slots: one for each GPU, or CPU slots where there is none."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pynvml

from stagewatch.errors import StagewatchError

FEWEST_CPU_SLOTS = 8
"""CPU slots are for trying layouts out, so pipeline 2 x sequence 2 x tensor 2 should fit."""
MOST_THREADS = 8
"""For a rank's CPU kernels. More only compete with data loaders."""
PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA, DISPLAY_CLASS = "0x10de", "0x03"


@dataclass(frozen=True)
class Device:
    selector: str
    """Its entry in CUDA_VISIBLE_DEVICES."""
    uuid: str
    model: str


@dataclass(frozen=True)
class Slots:
    count: int
    devices: tuple[Device, ...] = ()

    @property
    def threads(self) -> int:
        return max(1, min(MOST_THREADS, _cores() // self.count))

    def environment(self, slots: list[int]) -> dict[str, str]:
        """Shows an attempt the GPUs of its own slots and no others."""
        selectors = [self.devices[slot].selector for slot in slots] if self.devices else []
        # NVML numbers GPUs by bus, and CUDA by speed unless it is told otherwise.
        return {"CUDA_VISIBLE_DEVICES": ",".join(selectors), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def take_slots(wanted: int | None, gpus: list[Device], claim: Callable[[str], bool]) -> Slots:
    """Take GPUs that no other worker of this host has claimed."""
    if not gpus:
        return Slots(wanted or max(FEWEST_CPU_SLOTS, _cores()))
    taken = tuple(islice((gpu for gpu in gpus if claim(gpu.uuid)), wanted))
    if len(taken) < (wanted or 1):
        raise StagewatchError(
            f"a slot is a GPU, and {wanted or 1} are wanted, but this host shows {len(gpus)}, of "
            f"which other workers have {len(gpus) - len(taken)}; lower --slots, or set "
            'CUDA_VISIBLE_DEVICES="" for CPU slots'
        )
    return Slots(len(taken), taken)


def visible_gpus(installed: list[Device], selection: str | None) -> list[Device]:
    """The GPUs that a CUDA_VISIBLE_DEVICES leaves. As in CUDA, an unknown entry ends the list."""
    if selection is None or not installed:
        return installed
    visible = []
    for entry in map(str.strip, selection.split(",")):
        matches = [
            gpu
            for gpu in installed
            if entry == gpu.selector or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))
        ]
        if entry.startswith("MIG-"):
            matches = [Device(entry, entry, "MIG instance")]
        if len(matches) != 1:
            break
        visible += matches
    return visible


def installed_gpus() -> list[Device]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError_LibraryNotFound:
        return []
    except pynvml.NVMLError_DriverNotLoaded as error:
        # CPU nodes often share the GPU nodes' system image, and so have the library.
        if _has_nvidia_card():
            raise _broken_driver(error) from error
        return []
    except pynvml.NVMLError as error:
        raise _broken_driver(error) from error
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [
            Device(str(index), pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle))
            for index, handle in enumerate(handles)
        ]
    except pynvml.NVMLError as error:
        raise _broken_driver(error) from error
    finally:
        pynvml.nvmlShutdown()


def _has_nvidia_card() -> bool:
    return any(
        (device / "vendor").read_text().strip() == NVIDIA
        and (device / "class").read_text().startswith(DISPLAY_CLASS)
        for device in PCI_DEVICES.glob("*")
    )


def _broken_driver(error: Exception) -> StagewatchError:
    """Falling back to CPU slots would let a GPU node take runs and train them at a crawl."""
    return StagewatchError(
        f"the NVIDIA driver cannot list this host's GPUs ({error}); see what nvidia-smi says, "
        'or set CUDA_VISIBLE_DEVICES="" for CPU slots'
    )


def _cores() -> int:
    return len(os.sched_getaffinity(0))

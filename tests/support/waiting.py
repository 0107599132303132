"""Waiting for conditions and for processes to be gone, and ports to start servers on."""

import os
import random
import socket
import time
from contextlib import suppress
from itertools import cycle, islice

import psutil

from stagewatch.worker.agent.network import RENDEZVOUS_PORTS

# Seconds pass between choosing a port and using it. So each process of a test run has its own
# ports, apart from those that workers choose and those that Linux hands out.
_PROCESS = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PROCESSES = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
_OWN_PORTS = range(11_000 + _PROCESS, RENDEZVOUS_PORTS.start, _PROCESSES)
_ports = cycle(random.SystemRandom().sample(_OWN_PORTS, len(_OWN_PORTS)))


def free_port():
    for port in islice(_ports, len(_OWN_PORTS)):
        with socket.socket() as unused, suppress(OSError):
            unused.bind(("127.0.0.1", port))
            return port
    raise AssertionError(f"no port in {_OWN_PORTS} is free")


def wait_for(condition, what, timeout=180, interval=0.1):
    """Return the condition's first true value. The deadline only keeps a broken test finite."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"gave up waiting for {what}"
        time.sleep(interval * min(1 + waited / 2, 3))  # Asking costs both sides CPU.
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

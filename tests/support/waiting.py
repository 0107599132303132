"""Waiting for conditions, and for processes to be gone."""

import time

import psutil

from stagewatch.worker.agent.network import free_port as free_port


def wait_for(condition, what, timeout=180, interval=0.1):
    """Return the condition's first true value. The deadline only keeps a broken test finite."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(interval)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

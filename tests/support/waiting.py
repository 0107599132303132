"""Waiting for conditions, and for processes to be gone."""

import socket
import time

import psutil


def wait_for(condition, what, timeout=180, interval=0.1):
    """Return the condition's first true value. The deadline only keeps a broken test finite."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(interval)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

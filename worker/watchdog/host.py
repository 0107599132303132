"""The name of this machine in reports."""

import os
import socket


def host_name() -> str:
    """Blamed hosts are passed to Slurm's `--exclude`, which knows them by its own names."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()

"""Asks the RAS service, which NCCL 2.24 and later runs inside each rank, how the job looks to it.

Its port is shared by all of a user's NCCL processes on a host, and any of them may get a
connection. So it is asked only where every socket on that port is one of this job's ranks'.
"""

import ipaddress
import socket
import struct
import time
from collections.abc import Collection, Iterator
from pathlib import Path

import psutil

from stagewatch.diagnosis.evidence import RasReport
from stagewatch.diagnosis.parsing.ras import read_ras

from .processes import environment_of, open_files

DEFAULT_PORT = 28028
QUESTION = b"timeout 2\nverbose status\n"
"""The service waits that many seconds for other ranks."""
ANSWER_SECONDS = 2.8
MOST_BYTES = 8 << 20
LISTENING = "0A"


def ask_ras(ranks: Collection[psutil.Process]) -> RasReport | None:
    """The faults that it reports. None where the ranks have no such service of their own."""
    address = _own_address(ranks)
    report = address and read_ras(_ask(address))
    if not report:
        return None
    for communicator in report.communicators:  # The probe's counts of calls are better.
        communicator.groups = [g for g in communicator.groups if g.status != "RUNNING"]
    report.communicators = [each for each in report.communicators if each.groups]
    return report


def _own_address(ranks: Collection[psutil.Process]) -> tuple[str, int] | None:
    chosen = environment_of(next(iter(ranks), None)).get("NCCL_RAS_ADDR", "").rpartition(":")[2]
    port = int(chosen) if chosen.isdecimal() else DEFAULT_PORT
    listeners = dict(_listeners(port))
    if not listeners or not listeners.keys() <= {link for r in ranks for link in open_files(r.pid)}:
        return None
    return next(iter(listeners.values())), port


def _listeners(port: int) -> Iterator[tuple[str, str]]:
    """Each socket's name among a process's open files, and its address."""
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            host, _, its_port = fields[1].partition(":")
            if fields[3] == LISTENING and int(its_port, 16) == port:
                words = [int(host[at : at + 8], 16) for at in range(0, len(host), 8)]
                address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
                loopback = "127.0.0.1" if address.version == 4 else "::1"
                yield f"socket:[{fields[9]}]", loopback if address.is_unspecified else str(address)


def _ask(address: tuple[str, int]) -> str:
    """The service closes the connection after its report. Part of one could mislead."""
    deadline, answer = time.monotonic() + ANSWER_SECONDS, bytearray()
    with socket.create_connection(address, ANSWER_SECONDS) as connection:
        connection.sendall(QUESTION)
        while (left := deadline - time.monotonic()) > 0 and len(answer) <= MOST_BYTES:
            connection.settimeout(left)
            if not (part := connection.recv(1 << 16)):
                return answer.decode(errors="replace")
            answer += part
    raise TimeoutError

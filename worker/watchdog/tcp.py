"""The bytes on a process's TCP connections. /proc counts those of `write`, but not of `send`."""

import contextlib
import socket
import struct
from collections.abc import Iterable, Iterator

from .processes import open_files

# From linux/netlink.h, sock_diag.h, inet_diag.h and tcp.h. `ss -i` asks the same.
NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, DUMP_REQUEST, INET_DIAG_INFO = 4, 20, 0x301, 2
ALL_STATES = 0xFFFFFFFF
_REQUEST = struct.Struct("=IHH8xBBBxI48x")
_ANSWER = struct.Struct("=IH10x68xI")
_ATTRIBUTE = struct.Struct("=HH")
_ACKED_AND_RECEIVED = struct.Struct("=120xQQ")


def tcp_bytes(pids: Iterable[int]) -> dict[int, int]:
    """Sent and received on each connection, by its inode. Empty where the kernel does not tell."""
    links = {link for pid in pids for link in open_files(pid)}
    moved = {}
    for family in (socket.AF_INET, socket.AF_INET6) if links else ():
        with contextlib.suppress(OSError, struct.error):
            for inode, attributes in _connections(family):
                if f"socket:[{inode}]" in links:
                    moved[inode] = _moved(attributes)
    return moved


def _connections(family: int) -> Iterator[tuple[int, bytes]]:
    header = (_REQUEST.size, SOCK_DIAG_BY_FAMILY, DUMP_REQUEST)
    wanted = (family, socket.IPPROTO_TCP, 1 << (INET_DIAG_INFO - 1), ALL_STATES)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(_REQUEST.pack(*header, *wanted))
        while data := kernel.recv(1 << 16):
            while data:
                size, kind, inode = _ANSWER.unpack_from(data.ljust(_ANSWER.size))
                if kind != SOCK_DIAG_BY_FAMILY:  # The end, or an error.
                    return
                yield inode, data[_ANSWER.size : size]
                data = data[_aligned(size) :]


def _moved(attributes: bytes) -> int:
    while attributes:
        size, kind = _ATTRIBUTE.unpack_from(attributes)
        if kind == INET_DIAG_INFO:
            return sum(_ACKED_AND_RECEIVED.unpack_from(attributes, _ATTRIBUTE.size))
        attributes = attributes[_aligned(size) :]
    return 0


def _aligned(size: int) -> int:
    return max(4, (size + 3) & ~3)

"""System V shared memory."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ckpt.linux import abi, libc, procfs

IPC_RMID, IPC_CREAT, IPC_EXCL = 0, 0o1000, 0o2000
SHM_DEST, SHM_RDONLY = 0o1000, 0o10000
MADV_REMOVE = 9
_SLOTS = 1 << 15  # an id is a slot and, above it, the number of rounds made through the slots
_ROUND = 64  # slots in a round, while few are in use
_MOST_ATTEMPTS = 200_000


class Segment(NamedTuple):
    key: int
    id: int
    mode: int
    size: int
    creator: int  # a pid
    attachments: int
    owner: int


def segments() -> dict[int, Segment]:
    """By id."""
    rows = (line.split() for line in procfs.read("/proc/sysvipc/shm").splitlines()[1:])
    return {
        int(id): Segment(int(key), int(id), int(mode, 8), int(size), int(creator), int(attachments), int(owner))
        for key, id, mode, size, creator, _, attachments, owner, *_ in rows
    }


def remove(id: int) -> None:
    """The segment goes with its last attachment."""
    with suppress(OSError):
        libc.syscall("shmctl", id, IPC_RMID, 0)


def create(key: int, size: int, mode: int, wanted: int) -> int:
    """A new segment, with the id `wanted` if that can be had.

    Only root can choose an id. But ids are given out in order, so anyone can reach one that lies a little ahead.
    """
    with suppress(OSError):
        procfs.write("/proc/sys/kernel/shm_next_id", str(wanted))
    attempts = 0
    while True:
        id = libc.syscall("shmget", key, size, IPC_CREAT | IPC_EXCL | mode)
        attempts += 1
        if id >= wanted or attempts + (wanted - id) // _SLOTS * _ROUND > _MOST_ATTEMPTS:
            return id
        remove(id)


@contextmanager
def attached(id: int, size: int) -> Iterator[memoryview]:
    address = libc.syscall("shmat", id, 0, 0)
    try:
        yield memoryview((ctypes.c_char * abi.page_up(size)).from_address(address)).cast("B")
    finally:
        libc.syscall("shmdt", address)

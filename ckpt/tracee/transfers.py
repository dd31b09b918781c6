"""Blocking transfers that a stop has cut short, and how to ask for the rest of them."""

import os
import stat
from collections.abc import Sequence

from ckpt.arch.base import signed
from ckpt.linux import abi, memory, procfs

_FLAGS = {"write": None, "writev": None, "sendto": 3, "sendmsg": 2, "recvfrom": 3}  # which argument holds them
NAMES = _FLAGS.keys()
_STREAM_PROTOCOLS = (b"TCP", b"UNIX-STREAM")
_IOV_MAX = 1024

Patch = tuple[int, bytes]
"""Bytes that are to stand at an address for the length of a call."""


def _vector(tid: int, name: str, arguments: Sequence[int]) -> tuple[int, list[tuple[int, ...]]]:
    """The address of a call's iovec array, and its entries."""
    address, count = arguments[1:3]
    if name == "sendmsg":
        address, count = (memory.peek_struct(tid, arguments[1], abi.MSGHDR) or (0,) * 4)[2:4]
    return address, list(abi.IOVEC.iter_unpack(memory.peek(tid, address, min(count, _IOV_MAX) * abi.IOVEC.size)))


def was_cut_short(tid: int, name: str, arguments: Sequence[int], done: int) -> bool:
    """Whether a call that returned `done` would, undisturbed, have waited to move more."""
    size = (
        sum(entry[1] for entry in _vector(tid, name, arguments)[1]) if name in ("writev", "sendmsg") else arguments[2]
    )
    position = _FLAGS[name]
    descriptor, flags = signed(arguments[0], 32), 0 if position is None else arguments[position]
    if done >= size or flags & (abi.MSG_DONTWAIT | abi.MSG_PEEK):
        return False
    handle = f"/proc/{tid}/fd/{descriptor}"
    try:
        if procfs.Fields(procfs.read(f"/proc/{tid}/fdinfo/{descriptor}")).number("flags", 8) & os.O_NONBLOCK:
            return False
        if name == "recvfrom":
            waits = bool(flags & abi.MSG_WAITALL)
            return waits and os.getxattr(handle, "system.sockprotoname").startswith(_STREAM_PROTOCOLS)
        return stat.S_IFMT(os.stat(handle).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFCHR)
    except OSError:
        return False


def remainder(tid: int, name: str, arguments: Sequence[int], done: int) -> tuple[list[int], list[Patch]]:
    """The arguments, and the changes to what they point to, that move all but the first `done` bytes."""
    descriptor, buffer, size, *others = arguments
    if name not in ("writev", "sendmsg"):
        return [descriptor, buffer + done, size - done, *others], []
    address, entries = _vector(tid, name, arguments)
    while done >= entries[0][1]:
        done -= entries.pop(0)[1]
        address += abi.IOVEC.size
    patches = [(address, abi.IOVEC.pack(entries[0][0] + done, entries[0][1] - done))]
    if name == "writev":
        return [descriptor, address, len(entries), *others], patches
    # Control messages went with the first byte.
    return list(arguments), [*patches, (buffer, abi.MSGHDR.pack(0, 0, address, len(entries), 0, 0, 0))]

"""The message that carries descriptors between ckpt and a traced process."""

import struct
from collections.abc import Sequence

from ckpt.linux import abi
from ckpt.tracee.remote import Placed

_SOL_SOCKET = _SCM_RIGHTS = _AF_UNIX = 1


def message(numbers: Sequence[int], address: bytes = b"") -> Placed:
    """A msghdr of one byte and these descriptors, for sendmsg; for recvmsg, one with room for as many."""
    name = struct.pack("H", _AF_UNIX) + address if address else b""
    control = abi.CMSGHDR.pack(abi.CMSGHDR.size + 4 * len(numbers), _SOL_SOCKET, _SCM_RIGHTS)
    control += struct.pack(f"{len(numbers)}i", *numbers) + bytes(4 * (len(numbers) % 2))

    def build(place: int) -> bytes:
        vector = place + abi.MSGHDR.size
        control_at = vector + abi.IOVEC.size
        name_at = control_at + len(control)
        header = abi.MSGHDR.pack(name_at if name else 0, len(name), vector, 1, control_at, len(control), 0)
        return header + abi.IOVEC.pack(name_at + len(name), 1) + control + name + b"\0"

    return Placed(len(build(0)), build)

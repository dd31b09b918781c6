"""Passing descriptors between ckpt and a traced process."""

import errno
import itertools
import os
import socket
import struct
from collections.abc import Sequence

from ckpt.linux import abi, libc, procfs, userfaults
from ckpt.tracee.remote import Placed, Remote, Syscall


def message(numbers: Sequence[int], address: bytes = b"") -> Placed:
    """A msghdr of one byte and these descriptors, for sendmsg; for recvmsg, one with room for as many."""
    name = struct.pack("H", socket.AF_UNIX) + address if address else b""
    control = abi.CMSGHDR.pack(abi.CMSGHDR.size + 4 * len(numbers), socket.SOL_SOCKET, socket.SCM_RIGHTS)
    control += struct.pack(f"{len(numbers)}i", *numbers) + bytes(4 * (len(numbers) % 2))

    def build(place: int) -> bytes:
        vector = place + abi.MSGHDR.size
        control_at = vector + abi.IOVEC.size
        name_at = control_at + len(control)
        header = abi.MSGHDR.pack(name_at if name else 0, len(name), vector, 1, control_at, len(control), 0)
        return header + abi.IOVEC.pack(name_at + len(name), 1) + control + name + b"\0"

    return Placed(len(build(0)), build)


def fetch(remote: Remote, number: int) -> int:
    """Our own descriptor for one of the process's. Where pidfd_getfd is withheld, the process is made to send it."""
    pid = remote.process.first.tid
    try:
        with libc.closing(libc.pidfd_open(pid)) as process:
            return libc.syscall("pidfd_getfd", process, number, 0)
    except OSError as error:
        if error.errno not in (*abi.DENIED, errno.EINVAL, errno.ENOENT):  # the last two: its main thread has exited
            raise
    address = b"\0ckpt-" + os.urandom(16).hex().encode()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as inbox:
        inbox.bind(address)
        calls = [Syscall("socket", socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_CLOEXEC, 0)]
        if remote.tracer.attached:  # one batch, so that the process closes the socket even if we die
            used = set(procfs.descriptors(pid))
            outbox = next(free for free in itertools.count() if free not in used)
        else:
            [outbox], calls = remote.run(calls), []
        sending = Syscall("sendmsg", outbox, message([number], address), socket.MSG_DONTWAIT)
        remote.run([*calls, sending, Syscall("close", outbox)])
        if not (received := socket.recv_fds(inbox, 1, 1)[1]):  # the kernel drops one for which we have no number
            raise abi.os_error(errno.EMFILE)
    os.set_inheritable(received[0], False)
    return received[0]


def open_userfaultfd(remote: Remote, features: int) -> int | None:
    """A userfaultfd for the process's memory, which only we hold; None where the host offers none."""
    [number] = remote.run([Syscall("userfaultfd", userfaults.OPEN_FLAGS, check=False)])
    if number < 0:
        return None
    descriptor = None
    try:
        descriptor = fetch(remote, number)
        userfaults.enable(descriptor, features)
        return descriptor
    except OSError:
        if descriptor is not None:
            os.close(descriptor)
        return None
    finally:
        remote.call("close", number)

"""Getting at the job's open file descriptions, and telling which descriptors share one."""

import errno
import fcntl
import functools
import itertools
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack

from ckpt.descriptors.base import OpenFile
from ckpt.linux import abi, libc, procfs
from ckpt.tracee import passing
from ckpt.tracee.remote import Remote, Syscall

_DENIED = (errno.EPERM, errno.ENOSYS, errno.EACCES)
_DIGITS = 64  # F_SETSIG holds any signal number


def duplicate(file: OpenFile, remote: Remote | None) -> int:
    """Our own descriptor for the description. Where pidfd_getfd is withheld, the process is made to send it."""
    if remote is None:
        return os.dup(file.number)
    try:
        with libc.closing(os.pidfd_open(file.pid)) as process:
            return libc.syscall("pidfd_getfd", process, file.number, 0)
    except OSError as error:
        if error.errno not in (*_DENIED, errno.EINVAL, errno.ENOENT):
            raise
    return receive_from(remote, file.number)


def lowest_free(pid: int, count: int = 1) -> list[int]:
    """The numbers that a frozen process's next descriptors will get."""
    used = set(procfs.descriptors(pid))
    return list(itertools.islice((number for number in itertools.count() if number not in used), count))


def receive_from(remote: Remote, number: int) -> int:
    address = b"\0ckpt-" + os.urandom(16).hex().encode()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as inbox:
        inbox.bind(address)
        [outbox] = lowest_free(remote.process.first.tid)
        # One batch, so that the process closes the socket even if we die.
        remote.run(
            [
                Syscall("socket", socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_CLOEXEC, 0),
                Syscall("sendmsg", outbox, passing.message([number], address), socket.MSG_DONTWAIT),
                Syscall("close", outbox),
            ]
        )
        return socket.recv_fds(inbox, 1, 1, socket.MSG_CMSG_CLOEXEC | socket.MSG_DONTWAIT)[1][0]


def partition(
    files: Sequence[OpenFile], borrow: Callable[[OpenFile], AbstractContextManager[int]]
) -> list[list[OpenFile]]:
    """Groups descriptors by description."""
    alike: dict[object, list[OpenFile]] = {}
    for file in files:
        key = (file.identity, file.flags, file.link if file.link.startswith(b"anon_inode:") else b"")
        alike.setdefault(key, []).append(file)
    groups = []
    for candidates in alike.values():
        if len(candidates) == 1:
            groups.append(candidates)
            continue
        try:
            groups += _by_kcmp(candidates)
        except OSError as error:
            if error.errno not in _DENIED:
                raise
            groups += _by_marking(candidates, borrow)
    order = {id(file): index for index, file in enumerate(files)}
    return sorted(groups, key=lambda group: order[id(group[0])])


def _by_kcmp(files: Sequence[OpenFile]) -> list[list[OpenFile]]:
    def compare(one: OpenFile, other: OpenFile) -> int:
        return libc.kcmp(abi.KCMP_FILE, one.pid, other.pid, one.number, other.number)

    groups: list[list[OpenFile]] = []
    for file in sorted(files, key=functools.cmp_to_key(compare)):
        if groups and not compare(groups[-1][0], file):
            groups[-1].append(file)
        else:
            groups.append([file])
    return groups


def _by_marking(
    files: Sequence[OpenFile], borrow: Callable[[OpenFile], AbstractContextManager[int]]
) -> list[list[OpenFile]]:
    """Without kcmp: writes each descriptor's index, a digit at a time, into a field of its description.

    Descriptors that share a description all read back the last index written. The field is the signal for O_ASYNC,
    which means nothing while the job is frozen.
    """
    if files[0].flags & os.O_PATH:
        return [[file] for file in files]
    with ExitStack() as stack:
        descriptors = [stack.enter_context(borrow(file)) for file in files]
        for descriptor in descriptors:
            stack.callback(fcntl.fcntl, descriptor, fcntl.F_SETSIG, fcntl.fcntl(descriptor, fcntl.F_GETSIG))
        labels, place = [0] * len(files), 1
        while place < len(files):
            for index, descriptor in enumerate(descriptors):
                fcntl.fcntl(descriptor, fcntl.F_SETSIG, index // place % _DIGITS)
            labels = [label + place * fcntl.fcntl(each, fcntl.F_GETSIG) for label, each in zip(labels, descriptors, strict=True)]
            place *= _DIGITS
    groups: dict[int, list[OpenFile]] = {}
    for label, file in zip(labels, files, strict=True):
        groups.setdefault(label, []).append(file)
    return list(groups.values())

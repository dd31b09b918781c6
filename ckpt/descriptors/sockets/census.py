"""The job's sockets. They are saved all together, since what one holds depends on its peer."""

import socket
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ckpt.descriptors.base import Kind, OpenFile, Saving
from ckpt.descriptors.sockets import options
from ckpt.errors import Disturbed, Unsupported, reason
from ckpt.linux import sockets

K = TypeVar("K", bound=Kind)

_INTERNET = (socket.AF_INET, socket.AF_INET6)


class Live:
    """One of the job's sockets, through a descriptor of ours. Its O_NONBLOCK is the job's, so use MSG_DONTWAIT."""

    def __init__(self, file: OpenFile, saving: Saving) -> None:
        self.file, self.index, self._saving = file, file.description, saving
        self.sock = socket.socket(fileno=saving.cleanup.enter_context(saving.borrow(file)))
        saving.cleanup.callback(self.sock.detach)
        self.shape = family, kind, protocol = int(self.sock.family), int(self.sock.type), self.sock.proto
        self.obstacle: Unsupported | None = None
        self.protocol = ""
        if family == socket.AF_UNIX:
            self.protocol = "unix"
        elif family == socket.AF_NETLINK:
            self.protocol = "netlink"
        elif family in _INTERNET and kind == socket.SOCK_STREAM:
            self.protocol = "tcp" if protocol in (socket.IPPROTO_TCP, sockets.IPPROTO_MPTCP) else ""
        elif family in _INTERNET and (kind, protocol) == (socket.SOCK_DGRAM, socket.IPPROTO_UDP):
            self.protocol = "udp"

    def options(self) -> options.Options:
        if sockets.has_filter(self.sock):
            raise self.file.refusal("a socket with a packet filter", "close it before checkpointing")
        return options.save(self.sock, self._saving.once(self.shape, lambda: options.defaults(*self.shape)))

    def not_now(self, what: str) -> Disturbed:
        """For a state that is usually over in a moment."""
        return Disturbed(str(self.file.refusal(what)), "try again once the job has moved on")

    @contextmanager
    def examined(self) -> Iterator[None]:
        """Keeps a refusal for when this socket's turn comes, so that all obstacles are listed."""
        try:
            yield
        except Unsupported as obstacle:
            self.obstacle = obstacle
        except ProcessLookupError:
            raise
        except OSError as error:
            self.obstacle = self.file.refusal(f"a socket that cannot be examined: {reason(error)}")


def is_socket(file: OpenFile) -> bool:
    return stat.S_ISSOCK(file.status.st_mode) and file.link.startswith(b"socket:") and not file.streams


def live(file: OpenFile, saving: Saving) -> Live:
    return saving.once(("socket", file.description), lambda: Live(file, saving))


def speaks(protocol: str, file: OpenFile, saving: Saving) -> bool:
    return is_socket(file) and live(file, saving).protocol == protocol


def each(protocol: str, saving: Saving) -> Iterator[Live]:
    """Includes those that come to light on the way."""
    return (live(file, saving) for file in saving.descriptions if speaks(protocol, file, saving))


def saved(file: OpenFile, saving: Saving, save_all: Callable[[Iterable[Live], Saving], dict[int, K]]) -> K:
    """One socket's record, out of those that `save_all` makes for its whole protocol."""
    this = live(file, saving)
    records = saving.once(("sockets", this.protocol), lambda: save_all(each(this.protocol, saving), saving))
    if this.obstacle:
        raise this.obstacle
    return records[this.index]

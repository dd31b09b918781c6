"""Finding a path to an inode. Opening it by handle would need privilege, so this is a search."""

import os
import re
import stat
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from ckpt.linux import events, libc, procfs

Identity = tuple[int, int]
"""The device of the file system, as fdinfo and mountinfo show it, and the inode."""

SEARCH_LIMIT = 1_000_000  # directory entries

_known: dict[Identity, bytes] = {}  # from earlier searches


def find_paths(wanted: Collection[Identity], hints: Iterable[bytes]) -> dict[Identity, bytes]:
    """Looks at the hints, then breadth first below them and their parents, then through the whole file systems."""
    with libc.closing(events.new_inotify()) as probe:
        search = _Search(wanted, probe)
        search.look([_known[each] for each in wanted if each in _known])
        for roots in _widening(hints, {device for device, _ in wanted}):
            if not search.missing:
                break
            search.look(roots)
            search.descend(roots)
    _known.update(search.found)
    return search.found


def _widening(hints: Iterable[bytes], devices: Collection[int]) -> Iterator[list[bytes]]:
    level = list(dict.fromkeys(os.path.realpath(hint) for hint in hints if os.path.lexists(hint)))
    while level := [path for path in level if path != b"/"]:
        yield level
        level = list(dict.fromkeys(map(os.path.dirname, level)))
    mounts = (line.split() for line in procfs.read("/proc/self/mountinfo").splitlines())
    yield [
        re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), mount[4])
        for mount in mounts
        if os.makedev(*map(int, mount[2].split(b":"))) in devices
    ]


class _Search:
    def __init__(self, wanted: Collection[Identity], probe: int) -> None:
        self.missing = set(wanted)
        self.found: dict[Identity, bytes] = {}
        self._inodes = {inode for _, inode in wanted}
        self._probe, self._budget = probe, SEARCH_LIMIT
        self._devices: dict[int, int] = {}
        self._listed: set[Identity] = set()

    def _identify(self, path: bytes, status: os.stat_result) -> Identity:
        """On btrfs and overlayfs stat shows a device of its own. A watch shows the one that we compare with."""
        if status.st_dev not in self._devices:
            number = events.add_watch(self._probe, 1, path, events.IN_DELETE_SELF | events.IN_DONT_FOLLOW)
            self._devices[status.st_dev] = events.inotify_watches(events.own_info(self._probe))[0].identity[0]
            libc.call("inotify_rm_watch", self._probe, number)
        return self._devices[status.st_dev], status.st_ino

    def look(self, paths: Iterable[bytes]) -> None:
        for path in paths:
            with suppress(OSError):
                status = os.lstat(path)
                if status.st_ino in self._inodes and (identity := self._identify(path, status)) in self.missing:
                    self.missing.remove(identity)
                    self.found[identity] = path

    def descend(self, roots: Iterable[bytes]) -> None:
        pending = deque(roots)
        while pending and self.missing and self._budget > 0:
            with suppress(OSError):
                pending += self._list(pending.popleft())

    def _list(self, path: bytes) -> list[bytes]:
        """Looks at what a directory holds, and returns the directories among that."""
        status = os.lstat(path)
        if not stat.S_ISDIR(status.st_mode) or (status.st_dev, status.st_ino) in self._listed:
            return []
        self._listed.add((status.st_dev, status.st_ino))
        device = self._identify(path, status)[0]
        if all(device != each for each, _ in self.missing):
            return []
        with os.scandir(path) as listing:
            entries = list(listing)
        self._budget -= len(entries)
        directories = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
        self.look([*directories, *(entry.path for entry in entries if entry.inode() in self._inodes)])
        return directories

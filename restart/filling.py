"""Filling the job's memory from the image, as fast as the disk delivers it."""

import queue
import threading
import time
from collections.abc import Iterable, Sequence

from ckpt import ranges
from ckpt.image.reader import Image, Sink
from ckpt.image.records import NONE, Chunk, Process
from ckpt.linux import abi, procfs
from ckpt.ranges import Range
from ckpt.tracee.remote import Remote, Syscall

_SETTINGS = "/sys/kernel/mm/transparent_hugepage"
_WORTHWHILE = 8 << 20
_STRIDE = 8  # chunks between calls for huge pages
_SLOWEST = 200e6  # bytes a second; below this the kernel is compacting memory to find them


class _HugePages:
    """Faulting memory in takes several times as long as copying it. Huge pages cut that to a fraction.

    MADV_COLLAPSE (Linux 6.1) provides them without MADV_HUGEPAGE, which would stay among the mapping's flags. It
    wants one page in place already. Only ranges that the image fills completely are used, so the job is no larger.
    """

    def __init__(self) -> None:
        self.size = procfs.setting(f"{_SETTINGS}/hpage_pmd_size", 0)
        self._usable = bool(self.size) and b"[never]" not in procfs.read(f"{_SETTINGS}/enabled")

    def candidates(self, process: Process) -> list[Range]:
        if not self._usable or process.huge_pages_disabled:
            return []
        filled = ranges.merge((start, start + size) for chunk in process.pages for start, size, _ in chunk.pieces)
        plain = [
            (each.start, each.end)
            for each in process.mappings
            if each.file == NONE and not each.shared and not {"nh", "hg", "gd"}.intersection(each.flags)
        ]
        aligned = [
            (start + -start % self.size, end - end % self.size) for start, end in ranges.intersect(filled, plain)
        ]
        found = [(start, end) for start, end in aligned if start < end]
        return found if ranges.total(found) >= _WORTHWHILE else []

    def provide(self, remote: Remote, wanted: Sequence[Range]) -> None:
        if not self._usable or not wanted:
            return
        calls: list[Syscall] = []
        for start, end in wanted:
            calls += (
                Syscall("madvise", at, abi.PAGE, abi.MADV_POPULATE_WRITE, check=False)
                for at in range(start, end, self.size)
            )
            calls.append(Syscall("madvise", start, end - start, abi.MADV_COLLAPSE, check=False))
        began = time.monotonic()
        failed = all(
            result
            for call, result in zip(calls, remote.run(calls), strict=True)
            if call.arguments[2] == abi.MADV_COLLAPSE
        )
        self._usable = not failed and time.monotonic() - began < 0.05 + ranges.total(wanted) / _SLOWEST


def fill(image: Image, processes: Iterable[tuple[Process, Remote]], unused: Iterable[Chunk]) -> None:
    """This thread, which alone can make calls in the job, prepares memory just ahead of those that fill it.

    The `unused` chunks are only checked, so that a damaged image is refused wherever the damage lies.
    """
    ready: queue.SimpleQueue[tuple[Chunk, Sink] | None] = queue.SimpleQueue()
    failures: list[BaseException] = []

    def read() -> None:
        try:
            image.read(iter(ready.get, None))
        except BaseException as failure:
            failures.append(failure)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        for chunk in unused:
            ready.put((chunk, lambda pieces, data: None))
        huge = _HugePages()
        for process, remote in processes:
            chunks, candidates, done = (
                sorted(process.pages, key=lambda chunk: chunk.pieces[:1]),
                huge.candidates(process),
                0,
            )
            for first in range(0, len(chunks), _STRIDE):
                batch = chunks[first : first + _STRIDE]
                if candidates and not failures:
                    reach = max((start + size for chunk in batch for start, size, _ in chunk.pieces[-1:]), default=0)
                    reach = max(reach + -reach % huge.size, done)
                    huge.provide(remote, ranges.intersect(candidates, [(done, reach)]))
                    done = reach
                for chunk in batch:
                    ready.put((chunk, remote.memory.scatter))
    finally:
        ready.put(None)
        reader.join()
    if failures:
        raise failures[0]

"""Threads that move chunks, each through one buffer of its own, so that memory stays bounded."""

import contextlib
import mmap
import os
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from ckpt.linux import libc

_HUGE_PAGE = 2 << 20
CHUNK = 2 << 20
CORES = len(os.sched_getaffinity(0))
WORKERS = min(CORES + 3, 10)  # more than cores, so that some always wait on the disk

Progress = Callable[[int, int], None]
"""Told the bytes done and the bytes expected, from any thread."""

Task = TypeVar("Task")


def aligned_buffer(size: int) -> memoryview:
    """Memory for direct I/O. A large buffer lies in huge pages, so that a transfer is one request to the disk."""
    if size < _HUGE_PAGE:
        return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    memory = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_DONTFORK)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    start = -libc.address_of(memory) % _HUGE_PAGE
    return memoryview(memory)[start : start + size]


class Pool:
    def __init__(self, buffer_size: int = CHUNK) -> None:
        libc.keep_freed_memory(4 * buffer_size)  # lz4 allocates for every chunk
        self._buffer_size = buffer_size
        self._spare: list[memoryview] = []

    def run(self, tasks: Iterable[Task], work: Callable[[Task, memoryview], None]) -> None:
        """Does every task and returns, or raises the first failure. The calling thread works too."""
        pending = iter(tasks)
        lock = threading.Lock()
        helpers: list[threading.Thread] = []
        failures: list[BaseException] = []

        def worker(started: int) -> None:
            with lock:
                buffer = self._spare.pop() if self._spare else aligned_buffer(self._buffer_size)
            try:
                while not failures:
                    with lock:
                        task = next(pending, None)
                        if task is None:
                            return
                        if not started:
                            started = 1
                            recruit()
                    work(task, buffer)
            except BaseException as failure:
                failures.append(failure)
            finally:
                self._spare.append(buffer)

        def recruit() -> None:
            """Each worker that finds work brings in the next, so a short list starts few threads."""
            if len(helpers) + 1 < WORKERS:
                helper = threading.Thread(target=worker, args=(0,), daemon=True)
                with contextlib.suppress(RuntimeError):  # at the limit on threads, those we have do the work
                    helper.start()
                    helpers.append(helper)

        worker(0)
        for helper in helpers:
            helper.join()
        if failures:
            raise failures[0]


class Meter:
    """Adds up the work of several threads for a progress display."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress
        self._lock = threading.Lock()
        self.done = self.expected = 0

    def advance(self, size: int) -> None:
        with self._lock:
            self.done += size
            if self._progress:
                self._progress(self.done, max(self.done, self.expected))

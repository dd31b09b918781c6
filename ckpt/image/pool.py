"""Threads that move chunks, each through one buffer of its own, so that memory stays bounded."""

import contextlib
import itertools
import mmap
import os
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from ckpt.linux import libc

_HUGE_PAGE = 2 << 20
_STACK = 1 << 20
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
        """Does every task and returns, or raises the first failure."""
        pending = iter(tasks)
        if (first := next(pending, None)) is None:
            return
        pending = itertools.chain([first], pending)
        lock = threading.Lock()
        workers: list[threading.Thread] = []
        failures: list[BaseException] = []

        def take(recruiting: bool) -> Task | None:
            """Each worker that finds work brings in the next, so a short list starts few threads."""
            with lock:
                task = None if failures else next(pending, None)
                if task is not None and recruiting and len(workers) < WORKERS:
                    workers.extend(_start(worker))
                return task

        def worker() -> None:
            buffer = None
            try:
                while (task := take(recruiting=buffer is None)) is not None:
                    buffer = buffer or self._buffer()
                    work(task, buffer)
            except BaseException as failure:
                failures.append(failure)
            finally:
                self._spare.extend(filter(None, [buffer]))

        with lock:
            workers.extend(_start(worker))
        try:
            if not workers:
                worker()
            for each in workers:
                each.join()
        except BaseException as interruption:
            failures.append(interruption)
            raise
        if failures:
            raise failures[0]

    def _buffer(self) -> memoryview:
        try:
            return self._spare.pop()
        except IndexError:
            return aligned_buffer(self._buffer_size)


def _start(work: Callable[[], None]) -> list[threading.Thread]:
    """A new thread, or none at the limit on threads. Its stack does not follow `ulimit -s`, which lz4 could overrun."""
    thread, usual = threading.Thread(target=work, daemon=True), threading.stack_size(_STACK)
    try:
        thread.start()
    except RuntimeError:
        return []
    finally:
        threading.stack_size(usual)
    return [thread]


class Meter:
    """Adds up the work of several threads for a progress display."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress
        self._lock = threading.Lock()
        self.done = self.expected = 0

    def silence(self) -> None:
        self._progress = None

    def advance(self, size: int) -> None:
        with self._lock:
            self.done += size
            if self._progress:
                self._progress(self.done, max(self.done, self.expected))

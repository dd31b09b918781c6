"""The measurements. Each section yields (case, variant, figures) for one round; figures are in seconds and bytes."""

import io
import mmap
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

import psutil

from tests.harness import Job

from .checkpointers import PATIENCE, TOOLS

HERE = Path(__file__).resolve().parent
# Name: (title, source and arguments)
WORKLOADS = {
    "small": ("16 MiB", ["load.c", "random", 16]),
    "random": ("1 GiB, random", ["load.c", "random", 1024]),
    "records": ("1.76 GB of records", ["load.c", "records", 1679]),
    "numpy": ("Python with NumPy", ["load_numpy.py"]),
    "pool": ("32 processes of 32 MiB", ["load.c", "processes", 32]),
    "threads": ("1,000 threads", ["load.c", "threads", 1000]),
}
BUSY = {"cpu": "CPU-bound", "syscalls": "system-call-bound", "forks": "fork-heavy", "signals": "signal-heavy"}
# Name: (title, kind of load, full size). Each is also run at a tenth of that size.
SCALES = {
    "memory": ("12 GiB", "random", 12288),
    "mappings": ("50,000 mappings", "mappings", 50_000),
    "descriptors": ("10,000 descriptors", "descriptors", 10_000),
}


class Bench:
    def __init__(self, tools, options):
        self.tools, self.options = tools, options

    def chosen(self, cases):
        return [case for case in cases if not self.options.workloads or case in self.options.workloads]

    @contextmanager
    def job(self):
        job = Job(self.tools).__enter__()
        try:
            yield job
        finally:
            with redirect_stdout(None if "-v" in self.options.options else io.StringIO()):  # its commands' messages
                job.__exit__()

    @contextmanager
    def started(self, tool, source, *arguments, options=()):
        with tempfile.TemporaryDirectory(prefix="ckpt-bench-", dir=self.options.dir) as store, self.job() as job:
            load = TOOLS[tool](job, Path(store), [*self.options.options, *options])
            load.start([*job.program(HERE / source), *arguments])
            yield load

    def compare(self):
        yield "disk", "raw", disk_speed(self.options.dir)
        for case in self.chosen(WORKLOADS):
            for tool in self.options.tools:
                with self.started(tool, *WORKLOADS[case][1]) as load:
                    yield case, tool, load.checkpoint() | load.restart()

    def overhead(self):
        for case in self.chosen(BUSY):
            with self.job() as job:
                command = [*job.program(HERE / "busy.c"), case]
                yield case, "plain", {"time": float(job.call(*command).out)}
                supervised = job.run(*command, options=self.options.options).finish(patience=PATIENCE)
                yield case, "ckpt", {"time": float(supervised.out)}

    def incremental(self):
        with self.started("ckpt", *WORKLOADS["random"][1], options=["--incremental"]) as load:
            yield "random", "full", load.checkpoint()
            supervisor = psutil.Process(load.process.pid)
            load.process.until(lambda: len(supervisor.children()) == 1, "the snapshot to be freed")
            load.ask("dirty")
            yield "random", "changed", load.checkpoint() | load.restart()

    def scale(self):
        for case in self.chosen(SCALES):
            _, kind, size = SCALES[case]
            for variant, count in ("tenth", size // 10), ("full", size):
                with self.started("ckpt", "load.c", kind, count) as load:
                    with sampled(own_memory, load) as samples:
                        figures = load.checkpoint() | load.restart()
                    yield case, variant, figures | {"own": max(samples)}

    def snapshot(self):
        with self.started("ckpt", *WORKLOADS["random"][1]) as load:
            before = job_memory(load)
            with sampled(job_memory, load) as samples:
                load.checkpoint()
            yield "random", "ckpt", {"before": before, "peak": max(samples)}


def disk_speed(directory, size=2**30, block=2**22, threads=4):
    """Bytes a second of direct I/O: writing a preallocated file and syncing it, then reading it."""
    buffers = [mmap.mmap(-1, block, mmap.MAP_PRIVATE) for _ in range(threads)]
    for buffer in buffers:
        with suppress(OSError):  # a device takes only so many pieces of memory in one request
            buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(os.urandom(block))
    speeds = {}
    with tempfile.NamedTemporaryFile(dir=directory) as file, ThreadPoolExecutor(threads) as pool:
        descriptor = os.open(file.name, os.O_RDWR | os.O_DIRECT)
        os.posix_fallocate(descriptor, 0, size)

        def lane(transfer, index):
            for offset in range(index * block, size, threads * block):
                transfer(descriptor, [buffers[index]], offset)

        for name, transfer in ("write", os.pwritev), ("read", os.preadv):
            start = time.perf_counter()
            list(pool.map(lane, [transfer] * threads, range(threads)))
            os.fsync(descriptor)
            speeds[name] = size / (time.perf_counter() - start)
        os.close(descriptor)
    return speeds


@contextmanager
def sampled(measure, load):
    """Gives a list that fills with measure(load) while the block runs, and once at its end."""
    samples, stop = [], threading.Event()

    def watch():
        last = False
        while not last:
            last = stop.wait(0.02)
            with suppress(psutil.Error, OSError):  # a process has just ended
                samples.append(measure(load))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        stop.set()
        watcher.join()


def memory(load, own, file, field):
    """Adds up a field of a /proc file over ckpt's own processes, or over the job's, which include its snapshots."""
    top = psutil.Process(load.process.pid)
    processes = [each for each in (top, *top.children(recursive=True)) if (each.name() != "load") == own]
    lines = [line for each in processes for line in Path(f"/proc/{each.pid}/{file}").read_text().splitlines()]
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def own_memory(load):
    return memory(load, True, "status", "VmHWM")


def job_memory(load):
    return memory(load, False, "smaps_rollup", "Pss")

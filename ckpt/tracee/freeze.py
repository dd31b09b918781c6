"""Stopping every thread of a job at one instant, and letting them go again."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ckpt.arch import NATIVE
from ckpt.errors import CkptError, Disturbed
from ckpt.linux import procfs, ptrace
from ckpt.ranges import Range
from ckpt.tracee import interrupted, sleep, turnstile
from ckpt.tracee.tasks import Process, Thread
from ckpt.tracee.tracer import GONE, Tracer

PATIENCE = 60.0  # for a thread in an uninterruptible wait, such as on a slow file server
VFORK_PATIENCE = 2.0
_VDSO_ATTEMPTS, _LUCKY_ATTEMPTS = 200, 3


class Freeze:
    """The job's threads are held, each with its context, for as long as `frozen` is being run."""

    def __init__(self, tracer: Tracer, attach_to: int | None = None) -> None:
        self.tracer = tracer
        self.began = 0.0
        self.children: dict[int, list[int]] = {}  # by process, zombies included
        self._attach_to = attach_to
        self._sleeps: dict[int, sleep.Sleep] = {}
        self._vdsos: dict[tuple[int, int], Range] = {}

    @contextmanager
    def frozen(self) -> Iterator[None]:
        try:
            self.stop()
            yield
        finally:
            self.thaw()

    def stop(self) -> None:
        tracer = self.tracer
        if self._attach_to is None:
            self._sleeps = sleep.sample([each.tid for each in self._threads()], interrupted.has_timeout)
            for process in tracer.members():
                with suppress(*GONE):
                    self._vdso(process)
        self.began = time.monotonic()
        tracer.freezing = True
        if self._attach_to is not None:
            self._seize(self._attach_to)
        self._settle()
        self._leave_vdso()

    def _settle(self) -> None:
        while not (self._hold_all() and self._examine_all() and self._find_family()):
            pass

    def thaw(self) -> None:
        """Lets the job go on, except for threads that wait for an answer from ckpt."""
        self.tracer.freezing = False
        for thread in self._threads():
            if thread.held and not thread.kept:
                (self.tracer.detach if self.tracer.attached else self.tracer.release)(thread)

    def _threads(self) -> list[Thread]:
        return [thread for process in self.tracer.members() for thread in process.threads.values()]

    def _hold_all(self) -> bool:
        tracer = self.tracer
        asked: set[Thread] = set()
        while True:
            for thread in self._threads():
                if not thread.held and thread not in asked and not thread.process.in_vfork:
                    asked.add(thread)
                    try:
                        ptrace.interrupt(thread.tid)
                    except ProcessLookupError:
                        tracer.forget(thread.tid)
            while tracer.drain():
                pass
            running = [thread for thread in self._threads() if not thread.held]
            # A main thread that has exited reports nothing until the others have, too.
            for thread in running:
                if thread.tid == thread.process.pid and len(thread.process.threads) > 1 and procfs.is_dead(thread.tid):
                    tracer.forget(thread.tid)
            if not (running := [thread for thread in running if thread.tid in tracer.threads]):
                return True
            if all(thread in asked or thread.process.in_vfork for thread in running):
                self._check_patience(running)
                signal.sigtimedwait([signal.SIGCHLD], 0.02)

    def _check_patience(self, running: list[Thread]) -> None:
        waited = time.monotonic() - self.began
        for thread in running:
            if thread.process.in_vfork and waited > VFORK_PATIENCE:
                raise Disturbed(f"{procfs.name(thread.tid)} is between vfork and exec, and its parent waits for it")
        if waited > PATIENCE:
            raise CkptError(
                f"{procfs.name(running[0].tid)} did not stop within {PATIENCE:.0f} s: it is in an uninterruptible wait",
                "check for a hung file system or device, and try again",
            )

    def _examine_all(self) -> bool:
        """False if a thread was killed while it was held, as by another's exit_group; its end is then awaited."""
        intact = True
        for thread in self._threads():
            try:
                if thread.context:
                    ptrace.get_mask(thread.tid)
                    continue
                context = interrupted.examine(thread, self._sleeps.pop(thread.tid, None))
                if not context.call and NATIVE.is_native(context.registers):
                    interrupted.leave_critical_section(thread.tid, context, ptrace.rseq_registration(thread.tid)[0])
                thread.context = context
                if self.tracer.attached:
                    self.tracer.hand_back(thread, context)
            except GONE:
                thread.held = intact = False
        self.tracer.drain()  # a killed thread answers us again from the stop on its way out
        return intact and all(thread.held and thread.context for thread in self._threads())

    def _find_family(self) -> bool:
        """Lists everyone's children. When attaching, seizes those who are new, and then returns False."""
        known = len(self.tracer.threads)
        for process in self.tracer.members():
            try:
                if self.tracer.attached:
                    self._seize(process.pid)
                self.children[process.pid] = [pid for tid in process.threads for pid in procfs.children(tid)]
            except GONE:
                return False
            if self.tracer.attached:
                for pid in self.children[process.pid]:
                    if pid != os.getpid():
                        self._seize(pid)
        return len(self.tracer.threads) == known

    def _seize(self, pid: int) -> None:
        tracer = self.tracer
        with suppress(*GONE):
            new = [tid for tid in procfs.threads(pid) if tid not in tracer.threads and not procfs.is_dead(tid)]
            self._sleeps.update(sleep.sample(new, interrupted.has_timeout))
            for tid in new:
                try:
                    ptrace.seize(tid, ptrace.O_FOLLOW)
                except ProcessLookupError:
                    continue
                except PermissionError:
                    if procfs.is_dead(tid):
                        continue
                    if procfs.status(tid).number("TracerPid") != os.getpid():  # or it was born under our trace
                        raise _attach_refusal(tid) from None
                tracer.add(tid, tracer.processes.setdefault(pid, Process(pid)))

    def _vdso(self, process: Process) -> Range:
        key = (process.pid, process.execs)
        if key not in self._vdsos:
            self._vdsos[key] = procfs.vdso(process.first.tid)
        return self._vdsos[key]

    def _in_vdso(self) -> list[Thread]:
        inside = []
        for thread in self._threads():
            if thread.context and not thread.context.call and not thread.stopped_by and not thread.kept:
                with suppress(*GONE, PermissionError):
                    vdso, counter = self._vdso(thread.process), thread.context.registers[NATIVE.pc]
                    if vdso[0] <= counter < vdso[1] and counter not in turnstile.entries(thread.process, vdso):
                        inside.append(thread)
        return inside

    def _leave_vdso(self) -> None:
        """Lets threads run on for an instant if they are reading the clock, which they could not finish elsewhere."""
        tracer = self.tracer
        for attempt in range(_VDSO_ATTEMPTS):
            if not (inside := self._in_vdso()):
                return
            with ExitStack() as turnstiles:
                if attempt >= _LUCKY_ATTEMPTS and not tracer.attached:
                    for process in {thread.process for thread in inside}:
                        entries = sorted(turnstile.entries(process, self._vdso(process)))
                        turnstiles.enter_context(turnstile.closed(tracer, process, entries))
                tracer.freezing = False
                for thread in inside:
                    tracer.release(thread)
                tracer.freezing = True
                time.sleep(0.00005)
                self._settle()
        if inside := self._in_vdso():
            raise Disturbed(f"{procfs.name(inside[0].tid)} was in the middle of reading the clock at every attempt")


def _attach_refusal(tid: int) -> CkptError:
    status = procfs.status(tid)
    what = f"cannot attach to {procfs.name(tid)}"
    if tracer := status.number("TracerPid"):
        return CkptError(f"{what}: it is already traced by {procfs.name(tracer)}", "detach that tracer first")
    if os.geteuid() and {int(uid) for uid in status.get("Uid").split()} != {os.geteuid()}:
        return CkptError(f"{what}: it belongs to another user", "run ckpt as the user who owns the process")
    if scope := procfs.setting("/proc/sys/kernel/yama/ptrace_scope", 0):
        return CkptError(
            f"{what}: Yama's kernel.yama.ptrace_scope is {scope}, so ckpt may trace only what it started",
            "start the program with `ckpt run`, or have an administrator run `sysctl kernel.yama.ptrace_scope=0`",
        )
    return CkptError(f"{what}: it has made itself undumpable, or a security policy forbids ptrace")

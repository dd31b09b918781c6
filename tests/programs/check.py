"""The handshake of a self-checking Python program; check.h describes it."""

import os
import sys
import time
import traceback

NONCE = os.urandom(8).hex()


def publish(name):
    with open("publishing", "w") as file:
        file.write(NONCE)
    os.rename("publishing", name)


def await_file(name):
    while not os.access(name, os.F_OK):
        if os.access("ping", os.F_OK):
            os.unlink("ping")
        time.sleep(0.003)


def hold():
    publish("ready")
    await_file("go")


def passed():
    publish("verdict")
    await_file("end")


def fork(body):
    """Runs `body` in a child, whose exit status is what it returns, or 1 if it raises."""
    if pid := os.fork():
        return pid
    try:
        os._exit(body() or 0)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)


def run_cases(cases):
    """Each case is a generator that sets up, yields while the job holds, and then checks."""
    for case in cases:
        next(case)
    hold()
    for case in cases:
        next(case, None)
    passed()


def reap(pid):
    """Waits for a child and returns its exit status, or minus the signal that killed it."""
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def raises(error, function, *arguments):
    try:
        function(*arguments)
    except error:
        return True
    return False


def steps(work):
    """Prints a chain of results, each made from the last, for comparison with an uninterrupted run.

    The program is busy at the checkpoint: after making "ready" it repeats one step until "go". Later it makes
    "overran" and waits for "end", and is killed there.
    """
    state = 1
    for step in range(12):
        result = work(state)
        if step == 3:
            open("ready", "w").close()
            while not os.path.exists("go"):
                assert work(state) == result
        if step == 8:
            open("overran", "w").close()
            await_file("end")
        print(step, state := result, flush=True)

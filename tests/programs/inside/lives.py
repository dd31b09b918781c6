"""lives.c, through the Python API."""

import os
import signal
import sys
import threading
import time
from contextlib import ExitStack

import ckpt


def say(result):
    os.write(1, f"{result.name}\n".encode())


handled, sections, blocked = [], [], False
thread = threading.Thread(target=lambda: say(ckpt.checkpoint_now()))
for step in sys.argv[1:]:
    match step:
        case "now":
            say(ckpt.checkpoint_now())
        case "elsewhere":
            say(ckpt.checkpoint_now("other.ckpt"))
        case "exit":
            say(ckpt.checkpoint_and_exit())
        case "hold":
            sections.append(ExitStack())
            sections[-1].enter_context(ckpt.critical_section())
        case "release":
            sections.pop().close()
        case "thread":
            thread.start()
        case "join":
            thread.join()
        case "handler":
            signal.signal(signal.SIGURG, lambda *_: handled.append(True))
        case "blocked":
            blocked = True
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
            signal.raise_signal(signal.SIGURG)
            os.kill(os.getpid(), signal.SIGURG)
        case "wait":
            os.write(1, b"waiting\n")
            while not os.path.exists("go"):
                time.sleep(0.003)

assert not handled
assert (signal.SIGURG in signal.pthread_sigmask(signal.SIG_BLOCK, [])) == blocked
assert len(list(iter(lambda: signal.sigtimedwait([signal.SIGURG], 0), None))) == 2 * blocked

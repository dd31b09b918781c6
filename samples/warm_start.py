"""Skips a slow start-up: import once, then begin every later run from that point.

    ckpt run --image warm.ckpt python3 warm_start.py    # imports, checkpoints and exits 85
    echo 1 2 3 4 | ckpt restart warm.ckpt               # as often as you like
    echo 1 2 3 4 | python3 warm_start.py                # works without ckpt, too

A restart keeps the first run's arguments and environment, so each request comes on standard input.
"""

import importlib
import random
import statistics
import sys

import ckpt

for name in ("asyncio", "decimal", "email.mime.multipart", "http.server", "unittest"):  # stand-ins for torch or pandas
    importlib.import_module(name)

result = ckpt.checkpoint_and_exit()
if result is ckpt.Result.RESUMED:
    random.seed()  # or every restart would draw the same numbers

numbers = [float(word) for word in sys.stdin.read().split()]
print("warm" if result is ckpt.Result.RESUMED else "cold", "start: the mean is", statistics.fmean(numbers or [0]))

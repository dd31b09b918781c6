"""Like load.c, with 512 MiB of NumPy arrays and half a million Python objects."""

import os
import signal
import time
from pathlib import Path

import numpy as np


def asked(name):
    return os.path.exists(name) and not os.unlink(name)


def reply(name, value):
    Path("publishing").write_text(str(value))
    os.rename("publishing", f"{name}.reply")


def touch():
    return sum(array[::512].sum() for array in arrays), sum(map(len, table.values()))


generator = np.random.default_rng(1)
arrays = [generator.random(2**23) for _ in range(8)]
table = {number: f"sample {number}" for number in range(500_000)}
expected = touch()
last, gap = time.monotonic(), 0
while not asked("touch"):
    time.sleep(0.0005)
    reading = time.monotonic()
    last, gap = reading, max(gap, reading - last)
    if asked("gap"):
        reply("gap", gap)
        last, gap = time.monotonic(), 0
assert touch() == expected
reply("touch", time.time())
signal.pause()

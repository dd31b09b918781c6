"""Counters keep their counts, their blocking mode and their semaphore mode."""

import os

from check import hold, passed, raises

cases = [(count, mode) for count in (0, 1, 2, 5, 1 << 40) for mode in (0, os.EFD_SEMAPHORE)]
counters = [os.eventfd(0, mode | os.EFD_NONBLOCK) for _, mode in cases]
for counter, (count, _) in zip(counters, cases, strict=True):
    os.eventfd_write(counter, count)
blocking = os.eventfd(0)
twin = os.dup(blocking)
hold()
for counter, (count, semaphore) in zip(counters, cases, strict=True):
    os.eventfd_write(counter, 2)
    assert os.eventfd_read(counter) == (1 if semaphore else count + 2)
    if semaphore and count < 9:
        assert [os.eventfd_read(counter) for _ in range(count + 1)] == [1] * (count + 1)
    assert (semaphore and count > 9) or raises(BlockingIOError, os.eventfd_read, counter)
os.eventfd_write(twin, 3)
assert os.get_blocking(blocking) and os.eventfd_read(blocking) == 3
passed()

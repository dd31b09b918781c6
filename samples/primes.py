#!/usr/bin/env python3
"""Counts primes the slow way, for a few seconds. It knows nothing of checkpoints."""

from math import isqrt

STEP = 100_000

count = 1  # the only even prime
for limit in range(STEP, 11 * STEP, STEP):
    for number in range(max(3, limit - STEP + 1), limit, 2):
        count += all(number % divisor for divisor in range(3, isqrt(number) + 1, 2))
    print(f"{count:6} primes below {limit}", flush=True)

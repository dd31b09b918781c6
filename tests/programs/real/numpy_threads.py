"""NumPy in a pool of threads."""

import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy
from check import steps


def part(seed):
    matrix = numpy.random.default_rng(seed).integers(0, 100, (200, 200)).astype(float)
    return zlib.crc32(numpy.sort(matrix @ matrix).tobytes() + numpy.fft.fft(matrix).tobytes())


with ThreadPoolExecutor(4) as pool:
    steps(lambda state: sum(pool.map(part, range(state, state + 8))))

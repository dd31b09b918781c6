"""worker_pool fork|spawn: a multiprocessing pool."""

import multiprocessing
import random
import sys

from check import steps


def part(seed):
    return random.Random(seed).randbytes(20000)


if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(3) as pool:
        steps(lambda state: sum(map(sum, pool.map(part, range(state, state + 30)))))

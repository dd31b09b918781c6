"""Range arithmetic, against sets."""

import random

from ckpt import ranges


def points(spans):
    return [point for start, end in spans for point in range(start, end)]


def test_ranges_behave_as_sets():
    generator = random.Random(0)
    for _ in range(500):
        raw = [[(at := generator.randrange(60), at + generator.randrange(9)) for _ in range(5)] for _ in "ab"]
        left, right = map(ranges.merge, raw)
        a, b = (set(points(each)) for each in raw)
        assert points(left) == sorted(a) and ranges.total(left) == len(a)
        assert points(ranges.intersect(left, right)) == sorted(a & b)
        assert points(ranges.subtract(left, right)) == sorted(a - b)
        assert points(ranges.gaps(left, 10, 50)) == sorted(set(range(10, 50)) - a)
        batches = list(ranges.batches(left, 7))
        assert [point for batch in batches for point in points(batch)] == sorted(a)
        assert all(ranges.total(batch) == 7 for batch in batches[:-1])

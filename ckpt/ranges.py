"""Sets of addresses or offsets, as sorted lists of disjoint half-open ranges."""

from collections.abc import Iterable, Iterator, Sequence

Range = tuple[int, int]
_EVERYTHING = 1 << 64


def merge(ranges: Iterable[Range]) -> list[Range]:
    """The union of ranges given in any order."""
    merged: list[Range] = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        elif start < end:
            merged.append((start, end))
    return merged


def intersect(left: Sequence[Range], right: Sequence[Range]) -> list[Range]:
    common: list[Range] = []
    i = j = 0
    while i < len(left) and j < len(right):
        (left_start, left_end), (right_start, right_end) = left[i], right[j]
        start, end = max(left_start, right_start), min(left_end, right_end)
        if start < end:
            common.append((start, end))
        if left_end < right_end:
            i += 1
        else:
            j += 1
    return common


def gaps(ranges: Sequence[Range], start: int = 0, end: int = _EVERYTHING) -> list[Range]:
    """What lies between `start` and `end` and in none of the ranges."""
    edges = [0, *(edge for each in ranges for edge in each), _EVERYTHING]
    return intersect(list(zip(edges[::2], edges[1::2], strict=True)), [(start, end)])


def subtract(left: Sequence[Range], right: Sequence[Range]) -> list[Range]:
    return intersect(left, gaps(right))


def total(ranges: Iterable[Range]) -> int:
    return sum(end - start for start, end in ranges)


def batches(ranges: Iterable[Range], size: int) -> Iterator[list[Range]]:
    """Cuts and gathers the ranges into groups of `size` bytes; the last may be smaller."""
    batch: list[Range] = []
    room = size
    for start, end in ranges:
        while start < end:
            step = min(room, end - start)
            batch.append((start, start + step))
            start += step
            room -= step
            if not room:
                yield batch
                batch, room = [], size
    if batch:
        yield batch

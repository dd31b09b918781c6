"""Durations, sizes and signals as people type them. The random cases are seeded."""

import random
import signal
from contextlib import suppress

import pytest

from ckpt.units import format_duration, format_size, parse_duration, parse_signal, parse_size


@pytest.fixture
def chance():
    return random.Random(8)


def test_every_spelling_of_a_duration_agrees(chance):
    for _ in range(2000):
        d, h, m, s = chance.randrange(99), chance.randrange(24), chance.randrange(60), chance.randrange(1, 60)
        total = ((d * 24 + h) * 60 + m) * 60 + s
        for text in (
            *(f"{total}", f" {total}S ", f"{total * 1000}ms", f"{d}d{h}h{m}m{s}s", f"{d} days {h} hr {m} min {s} sec"),
            *(f"{total // 60}:{s:02}", f"{d * 24 + h}:{m:02}:{s:02}", f"{d}-{h}:{m:02}:{s:02}"),
        ):
            assert parse_duration(text) == pytest.approx(total), text


def test_every_spelling_of_a_size_agrees(chance):
    for _ in range(2000):
        count, power = chance.randrange(4000), chance.randrange(1, 6)
        letter = chance.choice((str.upper, str.lower))(" kmgtp"[power])
        text = f"{count}{chance.choice(('', ' '))}{letter}{chance.choice(('', 'B', 'b', 'iB'))}"
        assert parse_size(text) == parse_size(str(count * 1024**power)) == count * 1024**power, text


def test_what_is_printed_reads_back(chance):
    for _ in range(2000):
        size, seconds = int(2 ** chance.uniform(0, 60)), 10 ** chance.uniform(-2, 8)
        assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)
        assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.25)


def test_every_spelling_of_a_signal_agrees():
    for each in set(signal.Signals) - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGCONT}:
        assert {parse_signal(text) for text in (each.name, each.name[3:].lower(), str(each.value))} == {each}
    assert (parse_signal("rtmin+2"), parse_signal("SIGRTMAX-1")) == (signal.SIGRTMIN + 2, signal.SIGRTMAX - 1)


@pytest.mark.parametrize(
    ("parse", "texts"),
    [
        (parse_duration, ["", "0", "0s", "-5", "1:60", "10x", "m", "nan", "inf", "1e3", "1.2.3s", "1 2", "9" * 400]),
        (parse_duration, ["9" * 400 + ":00", "9" * 5000 + "-1", "1" * 60 + "h" + "1" * 60 + "!", "1h" * 99 + "!"]),
        (parse_size, ["", "-1", "1X", "G", "1.2.3M", "1iB", "8192P", "9" * 400]),
        (
            parse_signal,
            ["", "0", "65", "-9", "KILL", "stop", "CHLD", "CONT", "USR3", "RTMIN-20", "RTMAX+1", "9" * 5000],
        ),
    ],
)
def test_nonsense_is_refused_in_our_words(parse, texts):
    for text in texts:
        with pytest.raises(ValueError, match=r"is not a|choose another"):
            parse(text)


@pytest.mark.parametrize(
    ("parse", "low", "high"), [(parse_duration, 1e-99, 1e9), (parse_size, 0, 2**63), (parse_signal, 1, 65)]
)
def test_any_text_gives_a_value_in_range_or_a_value_error(chance, parse, low, high):
    parts = [*"0123456789.:-+ smhdkGiB\n\0²٣", "SIG", "RTMIN", "usr", "9" * 200]
    for _ in range(10000):
        with suppress(ValueError):
            assert low <= parse("".join(chance.choices(parts, k=chance.randrange(7)))) < high

"""Reading the job's files into the image, or only into a digest."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial

from msgspec import structs

from ckpt import ranges
from ckpt.dump.baseline import Baseline
from ckpt.dump.files import Entry
from ckpt.dump.subject import Subject
from ckpt.errors import CkptError, Disturbed, show
from ckpt.image import content
from ckpt.image.pool import CHUNK
from ckpt.image.records import Piece, Settings, Stamp
from ckpt.image.writer import Source, Writer
from ckpt.linux import abi, libc, pagemap, procfs
from ckpt.ranges import Range
from ckpt.tracee.remote import Out
from ckpt.units import format_size

_ATTEMPTS = 3
_SMALL_OBJECT = 4 << 20
_MINCORE_PAGES = 16 << 10


class Contents:
    """What the job can change is read while it is frozen. The rest waits until it runs again."""

    def __init__(
        self,
        writer: Writer,
        settings: Settings,
        digests: dict[Stamp, bytes],
        baseline: Baseline | None,
        warn: Callable[[str], None],
    ) -> None:
        self._writer, self._settings, self._digests, self._baseline, self._warn = (
            writer,
            settings,
            digests,
            baseline,
            warn,
        )
        self._later: list[Entry] = []
        self._torn: set[Entry] = set()

    def take_while_frozen(self, entries: Sequence[Entry], everything: bool) -> None:
        now = []
        for entry in entries:
            record, stored = entry.record, entry.is_stored(self._settings)
            if entry.views:
                self._take_through_mappings(entry)
            elif not stored and record.role == "output":
                self._warn(
                    f"{show(record.path)} is above --file-limit ({format_size(self._settings.file_limit)}): "
                    "a restart can cut it back, but cannot undo other changes"
                )
            if entry.views or self._is_known(entry, stored):
                continue
            only_grows = record.role == "output" and not stored and not entry.written_in_place
            if not everything and (record.role in ("input", "code") or only_grows) and os.access(record.path, os.R_OK):
                entry.source = record.path
                self._later.append(entry)
            elif os.access(entry.source, os.R_OK):
                now.append(entry)
            elif entry.is_stream:
                self._warn(f"cannot read {show(record.path)}, so a restart will not check what it holds")
            else:
                raise CkptError(f"cannot read {show(record.path)}, which the job uses", "make it readable")
        self._read(now)
        for entry in now:
            self._read_until_steady(entry)

    def take_the_rest(self) -> None:
        self._read(self._later)
        for entry in self._later:
            if entry in self._torn or (entry.has_changed() and not _has_only_grown(entry)):
                raise Disturbed(f"{show(entry.record.path)} changed while it was being read")
            self._remember(entry)

    def _is_known(self, entry: Entry, stored: bool) -> bool:
        """Takes over what an earlier checkpoint found out about a file that has not changed since."""
        if not entry.is_settled or entry.status is None:
            return False
        record, stamp = entry.record, content.stamp_of(entry.status)
        if stored and self._baseline and stamp in self._baseline.files:
            record.content = [structs.replace(chunk, layer=chunk.layer + 1) for chunk in self._baseline.files[stamp]]
        elif stored or stamp not in self._digests:
            return False
        record.stamp, record.digest = stamp, self._digests[stamp]
        return True

    def _remember(self, entry: Entry) -> None:
        if entry.is_settled and entry.status and entry.record.digest and not entry.has_changed():
            entry.record.stamp = content.stamp_of(entry.status)
            self._digests[entry.record.stamp] = entry.record.digest

    def _read_until_steady(self, entry: Entry) -> None:
        """Someone outside the job is writing. That is no harm if the part that we took reads the same twice."""
        for _ in range(_ATTEMPTS):
            if entry not in self._torn and (not entry.has_changed() or self._reads_the_same(entry)):
                self._remember(entry)
                return
            self._torn.discard(entry)
            entry.update(os.stat(entry.source))
            self._read([entry])
        raise CkptError(
            f"{show(entry.record.path)} keeps changing while it is read", "stop whatever else is writing to it"
        )

    def _reads_the_same(self, entry: Entry) -> bool:
        try:
            with _opened(entry) as descriptor:
                return content.digest_file(descriptor, entry.record.size, self._writer.pool) == entry.record.digest
        except EOFError:
            return False

    def _read(self, entries: Sequence[Entry]) -> None:
        digests = [content.Digest() for _ in entries]
        self._writer.meter.expected += sum(entry.record.size for entry in entries)
        self._writer.store(source for pair in zip(entries, digests, strict=True) for source in self._blocks(*pair))
        for entry, digest in zip(entries, digests, strict=True):
            entry.record.digest = digest.result()

    def _blocks(self, entry: Entry, digest: content.Digest) -> Iterator[Source]:
        record = entry.record
        record.content = [] if entry.is_stored(self._settings) else None

        def fill(offset: int, buffer: memoryview) -> list[Piece]:
            try:
                with _opened(entry) as descriptor:
                    block = content.read_block(descriptor, offset, record.size, buffer)
            except (EOFError, FileNotFoundError):
                self._torn.add(entry)
                return []
            except OSError as error:
                raise CkptError(f"cannot read {show(record.path)}: {error.strerror}") from None
            digest.add(offset, block)
            return [] if record.content is None else content.without_zero_pages([(offset, len(block), 0)], buffer)

        try:
            with _opened(entry) as descriptor:
                offsets = list(content.data_blocks(descriptor, record.size))
        except FileNotFoundError:
            self._torn.add(entry)
            return
        chunks = [] if record.content is None else record.content
        for offset in offsets:
            yield Source(min(content.DIGEST_BLOCK, record.size - offset), partial(fill, offset), chunks)

    def _take_through_mappings(self, entry: Entry) -> None:
        """For an object that cannot be opened. Each part is read once, through the first mapping that shows it."""
        record = entry.record
        record.size = max(area.offset + area.end - area.start for _, area in entry.views)
        record.content = []
        ends = [record.size]

        def fill(subject: Subject, shift: int, batch: list[Range], buffer: memoryview) -> list[Piece]:
            unreadable = subject.remote.memory.gather([(start + shift, end + shift) for start, end in batch], buffer)
            ends.extend(start - shift for start, _ in unreadable[:1])  # past the end of the object
            return content.without_zero_pages(content.pieces_of(batch), buffer)

        sources: list[Source] = []
        covered: list[Range] = []
        for subject, area in entry.views:
            shift = area.start - area.offset
            shown = ranges.subtract([(start - shift, end - shift) for start, end in _pristine(subject, area)], covered)
            covered = ranges.merge(covered + shown)
            if shown and area.shared:
                shown = ranges.intersect(
                    shown, [(start - shift, end - shift) for start, end in _resident(subject, area)]
                )
            for batch in ranges.batches(shown, CHUNK):
                sources.append(Source(ranges.total(batch), partial(fill, subject, shift, batch), record.content))
        self._writer.meter.expected += sum(source.size for source in sources)
        self._writer.store(sources)
        record.size = min(ends)


def _opened(entry: Entry) -> AbstractContextManager[int]:
    return libc.closing(os.open(entry.source, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC))


def _has_only_grown(entry: Entry) -> bool:
    try:
        now = os.stat(entry.source)
    except FileNotFoundError:
        return False
    return entry.record.role == "output" and now.st_ino == entry.record.inode and now.st_size >= entry.record.size


def _pristine(subject: Subject, area: procfs.Area) -> list[Range]:
    """The part of a mapping that shows the object, and not a private copy."""
    span = [(area.start, area.end)]
    return span if area.shared else ranges.subtract(span, pagemap.scan(subject.pid, span).own)


def _resident(subject: Subject, area: procfs.Area) -> list[Range]:
    """The pages that shared memory has. Reading a hole would fill it."""
    in_memory = not area.name.startswith(b"/") or area.name.startswith(
        (b"/dev/zero", b"/dev/shm/", b"/memfd:", b"/SYSV")
    )
    if not in_memory or area.swapped or area.end - area.start <= _SMALL_OBJECT:
        return [(area.start, area.end)]
    found: list[Range] = []
    for base in range(area.start, area.end, _MINCORE_PAGES * abi.PAGE):
        pages = Out(min(_MINCORE_PAGES, (area.end - base) // abi.PAGE))
        subject.remote.call("mincore", base, len(pages.data) * abi.PAGE, pages)
        found += (
            (base + run.start() * abi.PAGE, base + run.end() * abi.PAGE) for run in re.finditer(b"[^\0]+", pages.data)
        )
    return ranges.merge(found)

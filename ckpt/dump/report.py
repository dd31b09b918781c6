"""What -v says about a checkpoint."""

from bisect import bisect_right

from ckpt import descriptors, log
from ckpt.errors import show
from ckpt.image.records import NONE, Manifest, Mapping, Process
from ckpt.linux import abi


def log_details(manifest: Manifest) -> None:
    for process in manifest.processes if log.verbose() else ():
        log.detail(f"process {process.pid} ({show(process.name)}), {len(process.threads)} threads")
        for descriptor in process.descriptors:
            what = descriptors.decode(manifest.descriptions[descriptor.description]).describe(manifest)
            log.detail(f"  descriptor {descriptor.number}: {what}")
        for mapping, saved in zip(process.mappings, saved_bytes(process), strict=True):
            span, size = f"{mapping.start:#x}-{mapping.end:#x}", mapping.end - mapping.start
            log.detail(
                f"  segment {span} {access(mapping)} {size} bytes, {saved} saved {label(mapping, manifest)}".rstrip()
            )


def saved_bytes(process: Process) -> list[int]:
    """For each mapping, the bytes of private memory that the image holds, before compression."""
    starts, saved = [mapping.start for mapping in process.mappings], [0] * len(process.mappings)
    for start, size, _ in (piece for chunk in process.pages for piece in chunk.pieces):
        index = bisect_right(starts, start) - 1
        while index < len(starts) and starts[index] < start + size:
            saved[index] += min(process.mappings[index].end, start + size) - max(starts[index], start)
            index += 1
    return saved


def access(mapping: Mapping) -> str:
    bits = zip("rwx", (abi.PROT_READ, abi.PROT_WRITE, abi.PROT_EXEC), strict=True)
    return "".join(letter if mapping.protection & bit else "-" for letter, bit in bits) + "ps"[mapping.shared]


def label(mapping: Mapping, manifest: Manifest) -> str:
    if mapping.description != NONE:
        return descriptors.decode(manifest.descriptions[mapping.description]).describe(manifest)
    return show(mapping.name if mapping.file == NONE else manifest.files[mapping.file].path)

"""ckpt ps"""

import argparse
import time

from ckpt.cli.output import command_line, emit, emit_json, table
from ckpt.errors import show
from ckpt.units import format_duration

EXAMPLES = """\
PID is the supervisor's, which `ckpt checkpoint` and `kill` take. Root sees everyone's jobs.

examples:
  ckpt ps
  ckpt ps --json"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the list as JSON")


def execute(arguments: argparse.Namespace) -> int:
    from ckpt.diagnostics.listing import list_jobs

    jobs = list_jobs()
    if arguments.json:
        emit_json([job._asdict() for job in jobs])
        return 0
    rows: list[tuple[object, ...]] = [("PID", "STATE", "STARTED", "CHECKPOINT", "IMAGE", "COMMAND")]
    for job in jobs:
        last = _ago(job.last_checkpoint) if job.last_checkpoint else "none" if job.image else "?"
        rows.append(
            (job.pid, job.state, _ago(job.started), last, show(job.image or "?"), command_line(job.command, 80))
        )
    emit(table("><>><<", rows))
    return 0


def _ago(moment: float) -> str:
    return f"{format_duration(max(time.time() - moment, 0))} ago"

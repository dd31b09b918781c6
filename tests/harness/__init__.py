"""Runs real programs under the installed `ckpt` command, as an ordinary user."""

from .host import CHECKOUT, PROGRAMS, SAMPLES, USER, Tools, need, unavailable
from .job import Job
from .processes import PATIENCE, Process, children, descendants, status_field, wait_until

__all__ = [
    "CHECKOUT",
    "PATIENCE",
    "PROGRAMS",
    "SAMPLES",
    "USER",
    "Job",
    "Process",
    "Tools",
    "children",
    "descendants",
    "need",
    "status_field",
    "unavailable",
    "wait_until",
]

"""Runs real programs under the installed `ckpt` command, as an ordinary user."""

from .faults import Pause
from .host import CHECKOUT, PROGRAMS, SAMPLES, USER, Tools, need, need_attach, need_namespaces, need_root, unavailable
from .job import COMPLETE, Job
from .processes import PATIENCE, Process, children, descendants, status_field, wait_until

__all__ = [
    "CHECKOUT",
    "COMPLETE",
    "PATIENCE",
    "PROGRAMS",
    "SAMPLES",
    "USER",
    "Job",
    "Pause",
    "Process",
    "Tools",
    "children",
    "descendants",
    "need",
    "need_attach",
    "need_namespaces",
    "need_root",
    "status_field",
    "unavailable",
    "wait_until",
]

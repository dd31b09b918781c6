"""proc_paths.py [MODULE]: the ids that the job knows lead to its own entries in /proc."""

import importlib
import os
import sys
import threading
from pathlib import Path

from check import hold, passed

psutil = importlib.import_module(sys.argv[1]) if sys.argv[1:] else None
worker = threading.Thread(target=threading.Event().wait, daemon=True)
worker.start()
Path(f"/proc/self/task/{worker.native_id}/comm").write_text("worker")
hold()
for process in (os.getpid(), "self"):
    assert Path(f"/proc/{process}/task/{worker.native_id}/comm").read_text() == "worker\n"
assert os.readlink(f"/proc/{os.getpid()}/cwd") == os.getcwd()
assert os.path.samefile(f"/proc/{os.getpid()}", "/proc/self")
assert os.access(f"/proc/{os.getpid()}/status", os.R_OK) and not os.path.exists(f"/proc/{os.getpid()}x")
assert not psutil or psutil.Process().num_threads() == 2
passed()

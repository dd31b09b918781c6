"""outside_pipes READER WRITER: after a restart, the pipes that led out of the job are closed at their other end."""

import os
import sys

from check import hold, passed, raises

reader, writer = map(int, sys.argv[1:])
hold()
assert os.read(reader, 9) == b"x" and os.read(reader, 1) == b""
assert raises(BrokenPipeError, os.write, writer, b".")
passed()

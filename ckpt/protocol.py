"""How a program speaks to the ckpt that traces it. ckpt.h follows the same rules.

The thread queues itself SIGNAL, whose value points to a REQUEST. ckpt sees the signal first, writes the reply and
discards the signal. Outside ckpt the signal is ignored, and the reply stays ABSENT.
"""

import signal
import struct

SIGNAL = signal.SIGURG
MAGIC = 0x3130_5450_4B43_8901
REQUEST = struct.Struct("Qii")  # magic, operation, reply
REPLY_OFFSET = 12
ARGUMENT = struct.Struct("4096s")  # a C string that follows the request, if the operation has the bit HAS_ARGUMENT
HAS_ARGUMENT = 0x100

CHECKPOINT, CHECKPOINT_AND_EXIT, HOLD, RELEASE = 1, 2, 3, 4  # the first two may have an image's absolute path
IDENTIFY = 5  # has a pid; the reply is CONTINUED if that is of this job, else ABSENT
FAILED, ABSENT, CONTINUED, RESUMED = -1, 0, 1, 2

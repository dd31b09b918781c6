"""The manifest. docs/image-format.md specifies it.

Images outlive releases: a field may be added, with a default, but never removed, renamed or given a new meaning.
Process and thread ids are those that the job sees.
"""

from typing import Any, Literal

from msgspec import Struct

Piece = tuple[int, int, int]
"""Where some bytes belong (an address or a file offset), their length, and their position in the decoded chunk."""

RAW, LZ4 = 0, 1
NONE = -1  # in place of an index

Role = Literal["code", "input", "output", "deleted", "memory"]
LockKind = Literal["flock", "posix", "ofd"]
Compression = Literal["auto", "lz4", "none"]
Stamp = tuple[int, int, int, int, int]
"""Device, inode, size, mtime and ctime: while they stand, so does a file's content."""


class Chunk(Struct, array_like=True, gc=False):
    offset: int
    stored: int
    size: int
    codec: int
    checksum: int
    pieces: list[Piece]
    layer: int = 0  # 0 for this file, else one more than an index into Manifest.layers


class Layer(Struct):
    """An earlier image, in the same directory, that holds some of this one's chunks."""

    name: bytes
    id: str


class File(Struct, omit_defaults=True):
    """A regular file, or a memory object, that the job has open, mapped or tracked."""

    path: bytes
    role: Role
    size: int
    mode: int = 0o600
    modified: int = 0
    inode: int = 0
    stamp: Stamp | None = None
    digest: bytes | None = None
    content: list[Chunk] | None = None
    seals: int | None = None


class Tree(Struct):
    """What lay under a tracked path. Its files are in Manifest.files."""

    path: bytes
    directories: list[tuple[bytes, int]]
    links: list[tuple[bytes, bytes]]
    others: list[bytes]
    hard_links: list[tuple[bytes, bytes]] = []  # those of the others that are further names of a file, with its path
    fifos: list[tuple[bytes, int]] = []  # and those that are FIFOs, with their mode


class Lock(Struct, array_like=True):
    kind: LockKind
    exclusive: bool
    start: int
    length: int  # 0: to the end of the file


class Description(Struct, omit_defaults=True):
    """An open file description. `state` belongs to the module ckpt.descriptors.kinds.<kind>."""

    kind: str
    flags: int
    state: dict[str, Any]
    locks: list[Lock] = []
    owner: tuple[int, int, int] | None = None  # for SIGIO: the type and id of F_GETOWN_EX, and the signal


class Descriptor(Struct, array_like=True, gc=False):
    number: int
    description: int
    close_on_exec: bool


class Mapping(Struct, array_like=True, gc=False):
    start: int
    end: int
    protection: int
    shared: bool
    flags: tuple[str, ...]  # as in the VmFlags line of smaps
    name: bytes = b""  # of a mapping without a file, such as [heap]
    file: int = NONE
    offset: int = 0
    description: int = NONE  # set if a kind of descriptor makes this mapping


class Timer(Struct):
    id: int
    clock: int
    notify: int
    signal: int
    value: int
    thread: int
    setting: bytes  # struct itimerspec


class Blocked(Struct, omit_defaults=True):
    """The thread was inside a call, which its registers issue again."""

    remaining: int | None = None  # nanoseconds of a relative timeout
    transferred: int = 0


class Thread(Struct, omit_defaults=True):
    tid: int
    name: bytes
    registers: list[int]
    regsets: dict[int, bytes]
    mask: int
    alternate_stack: tuple[int, int, int]
    tid_address: int
    robust_list: tuple[int, int]
    rseq: tuple[int, int, int]
    blocked: Blocked | None = None
    signals: list[bytes] = []
    parent_death_signal: int = 0
    nice: int = 0  # above that of ckpt
    policy: int = 0
    affinity: list[int] = []
    no_new_privileges: bool = False


class Directory(Struct, omit_defaults=True):
    path: bytes
    deleted: bool = False


class Credentials(Struct):
    uids: tuple[int, int, int]  # real, effective, saved
    gids: tuple[int, int, int]
    groups: list[int]
    capabilities: tuple[int, int, int]  # effective, permitted, inheritable
    bounding: int


class Process(Struct, omit_defaults=True):
    """A zombie has an exit status and nothing after it; a process whose main thread has exited has no thread `pid`."""

    pid: int
    parent: int
    group: int
    session: int
    name: bytes
    exit_status: int | None = None
    exit_signal: int = 17

    command: list[bytes] = []
    executable: int = NONE
    directory: Directory | None = None
    umask: int = 0
    limits: list[tuple[int, int]] = []
    personality: int = 0
    subreaper: bool = False
    huge_pages_disabled: bool = False
    membarrier: int = 0
    register_permissions: int = 0  # on x86-64, the XSAVE components that it may use
    stopped: bool = False
    stop_reported: bool = False
    holds: int = 0
    credentials: Credentials | None = None

    terminal: int = NONE  # the description of its controlling terminal, if that belongs to the job
    foreground: int = 0

    boundaries: list[int] = []  # the first eleven fields of struct prctl_mm_map
    auxv: bytes = b""
    mappings: list[Mapping] = []
    guards: list[tuple[int, int]] = []
    pages: list[Chunk] = []

    actions: dict[int, bytes] = {}  # struct sigaction, where it is not the default
    signals: list[bytes] = []
    interval_timers: list[bytes] = []
    timers: list[Timer] = []
    threads: list[Thread] = []
    descriptors: list[Descriptor] = []
    locks: list[tuple[int, Lock]] = []  # POSIX locks, each with a descriptor number


class Settings(Struct, omit_defaults=True):
    """The options that a job keeps across restarts, unless a restart names others."""

    interval: float = 0.0
    signal: int = 12
    incremental: bool = False
    keep: int = 1
    track: list[bytes] = []
    file_limit: int = 64 << 20
    compress: Compression = "auto"
    code: bool = True
    cpu: str = ""


class Job(Struct):
    id: str
    command: list[bytes]
    directory: bytes
    settings: Settings
    checkpoints: int = 0
    started: float = 0.0


class Host(Struct):
    name: str
    kernel: str
    machine: str
    boot: str
    page_size: int
    cpu_features: list[str]
    register_layout: dict[int, tuple[int, int]]
    vdso: bytes


class Outside(Struct):
    """The ids of what surrounded the job; 0 where the job could see none."""

    parent: int
    group: int
    session: int


class Terminal(Struct):
    modes: bytes  # struct termios
    size: bytes  # struct winsize


class Manifest(Struct):
    job: Job
    host: Host
    created: float
    path: bytes  # where the image was written
    neighbours: list[bytes]  # some names in the job's directory, by which a copy of it is recognised
    original: tuple[int, int]  # the first process's pid on that host, and its start time
    outside: Outside
    monotonic: int
    boottime: int
    processes: list[Process]  # the program first; parents before children
    descriptions: list[Description]
    files: list[File]
    trees: list[Tree] = []
    layers: list[Layer] = []
    terminal: Terminal | None = None

    def contents(self) -> list[list[Chunk]]:
        """Every list of chunks in the image."""
        return [*(each.pages for each in self.processes), *(each.content for each in self.files if each.content)]

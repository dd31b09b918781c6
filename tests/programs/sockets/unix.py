"""Unix sockets. Each case sets something up, yields for the checkpoints, and checks it. Arguments choose cases."""

import os
import random
import select
import socket
import stat
import struct
import sys
from socket import AF_UNIX, MSG_DONTWAIT, SOCK_DGRAM, SOCK_SEQPACKET, SOCK_STREAM, SOL_SOCKET, socketpair

import check

SO_PEEK_OFF = 42


def bound(name, kind=SOCK_STREAM):
    sock = socket.socket(AF_UNIX, kind)
    sock.bind(name)
    return sock


def listening(name, kind=SOCK_STREAM):
    sock = bound(name, kind)
    sock.listen(7)
    return sock


def connected(name, kind=SOCK_STREAM):
    sock = socket.socket(AF_UNIX, kind)
    sock.connect(name)
    return sock


def peer_pid(sock):
    return struct.unpack("iII", sock.getsockopt(SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


def is_empty(sock):
    return check.raises(BlockingIOError, sock.recv, 1, MSG_DONTWAIT)


def full(kind, size):
    left, right = socketpair(type=kind)
    left.setsockopt(SOL_SOCKET, socket.SO_SNDBUF, 50000)
    left.setblocking(False)
    sent = []
    while not check.raises(BlockingIOError, left.send, message := random.randbytes(size)):
        sent.append(message)
    yield
    assert left.getsockopt(SOL_SOCKET, socket.SO_SNDBUF) == 100000
    assert not os.get_blocking(left.fileno()) and os.get_blocking(right.fileno())
    assert [right.recv(size if kind == SOCK_STREAM else size + 1) for _ in sent] == sent and is_empty(right)


def empty_messages(kind):
    left, right = socketpair(type=kind)
    messages = [b"", b"a", b"", b"", b"b", b""]
    for message in messages:
        left.send(message)
    yield
    assert [right.recv(9, MSG_DONTWAIT) for _ in messages] == messages and is_empty(right)


def peek_offset(kind):
    left, right = socketpair(type=kind)
    left.send(b"abcdef")
    right.setsockopt(SOL_SOCKET, SO_PEEK_OFF, 2)
    yield
    assert right.recv(2, socket.MSG_PEEK) == b"cd" and right.recv(9) == b"abcdef"


def half_closed(kind):
    left, right = socketpair(type=kind)
    left.send(b"last")
    left.shutdown(socket.SHUT_WR)
    yield
    assert [right.recv(9), right.recv(9)] == [b"last", b""] and check.raises(BrokenPipeError, left.send, b"x")
    assert right.send(b"back") and left.recv(9) == b"back"


def peer_closed(kind):
    left, right = socketpair(type=kind)
    left.send(b"last")
    left.close()
    yield
    assert right.recv(9) == b"last" and check.raises(ConnectionError, right.send, b"x")


def pending_error():
    left, right = socketpair()
    left.send(b"last")
    right.send(b"never read")
    left.close()
    yield
    assert right.recv(4) == b"last" and check.raises(ConnectionResetError, right.recv, 1)


def in_flight(kind):
    left, right = socketpair(type=kind)
    writer, reader = socketpair()
    pipe = os.pipe()
    file = os.memfd_create("shared")
    os.write(pipe[1], b"piped")
    socket.send_fds(writer, [b"nested"], [pipe[0]])
    left.send(b"before")
    socket.send_fds(left, [b"with"], [reader.fileno(), file])
    left.send(b"after")
    reader.close()
    os.close(pipe[0])
    yield
    assert socket.recv_fds(right, 6, 9)[:2] == (b"before", [])
    data, (inner, same_file), *_ = socket.recv_fds(right, 99, 9)
    assert data == b"with" and socket.recv_fds(right, 99, 9)[:2] == (b"after", [])
    os.write(file, b"123")
    assert os.lseek(same_file, 0, os.SEEK_CUR) == 3
    data, [end], *_ = socket.recv_fds(socket.socket(fileno=inner), 99, 9)
    os.write(pipe[1], b"!")
    assert data == b"nested" and os.read(end, 99) == b"piped!"


def sender_credentials(kind):
    left, right = socketpair(type=kind)
    right.setsockopt(SOL_SOCKET, socket.SO_PASSCRED, 1)
    left.send(b"mine")
    seen = right.recvmsg(9, 99, socket.MSG_PEEK)[1]
    yield
    assert peer_pid(left) == peer_pid(right) == os.getpid()
    data, control, *_ = right.recvmsg(9, 99)
    assert data == b"mine" and control[0][2][4:] == seen[0][2][4:] and struct.unpack_from("i", control[0][2])[0]


def server(name, kind):
    listener = listening(name, kind)
    name = listener.getsockname()
    if isinstance(name, str):
        os.chmod(name, 0o660)
    clients = [connected(name, kind) for _ in range(5)]
    accepted = [listener.accept()[0] for _ in range(3)]
    accepted[2].send(b"bye")
    accepted.pop().close()
    for index, end in enumerate(accepted):
        end.send(b"to %d" % index)
        clients[index].send(b"from %d" % index)
    yield
    assert listener.getsockname() == name and (isinstance(name, bytes) or stat.S_IMODE(os.stat(name).st_mode) == 0o660)
    assert all(each.getpeername() == name and peer_pid(each) == os.getpid() for each in clients)
    for index, end in enumerate(accepted):
        assert end.getsockname() == name and end.recv(9) == b"from %d" % index
        assert clients[index].recv(9) == b"to %d" % index
    assert [clients[2].recv(9), clients[2].recv(9)] == [b"bye", b""]
    for index, client in enumerate([*clients[3:], connected(name, kind)]):
        client.send(b"%d" % index)
        assert listener.accept()[0].recv(9) == b"%d" % index
    assert not select.select([listener], [], [], 0)[0]


def listener_gone(name):
    with listening(name) as listener:
        pairs = [(connected(name), listener.accept()[0]) for _ in range(2)]
    if not name.startswith("\0"):
        os.unlink(name)
    before = pairs[0][1].getsockname()
    yield
    for client, accepted in pairs:
        assert client.send(b"x") and accepted.recv(9) == b"x" and accepted.getsockname() == before
    assert check.raises(ConnectionRefusedError if name.startswith("\0") else FileNotFoundError, connected, name)


def two_processes():
    listener = listening("family")

    def child():
        sock = connected("family")
        return sock.recv(9) != b"%d" % os.getpid() or peer_pid(sock) != os.getppid()

    pid = check.fork(child)
    accepted = listener.accept()[0]
    yield
    accepted.send(b"%d" % peer_pid(accepted))
    assert check.reap(pid) == 0


def datagram_senders():
    receiver, named, anonymous = bound("inbox", SOCK_DGRAM), bound("", SOCK_DGRAM), connected("inbox", SOCK_DGRAM)
    named.sendto(b"named", "inbox")
    anonymous.send(b"anonymous")
    with bound("gone", SOCK_DGRAM) as gone:
        gone.sendto(b"gone", "inbox")
    name = named.getsockname()
    yield
    assert [receiver.recvfrom(99) for _ in range(3)] == [(b"named", name), (b"anonymous", None), (b"gone", "gone")]
    assert anonymous.send(b"again") and receiver.recv(9) == b"again" and is_empty(receiver)
    assert receiver.sendto(b"reply", name) and named.recv(9) == b"reply"


def bound_only():
    sock, fresh = bound("later"), socket.socket(AF_UNIX)
    yield
    sock.listen()
    fresh.connect("later")
    assert fresh.send(b"x") and sock.accept()[0].recv(9) == b"x"


KINDS = (SOCK_STREAM, SOCK_DGRAM, SOCK_SEQPACKET)
os.makedirs("sub", exist_ok=True)
GROUPS = {
    "pairs": [
        *(full(kind, size) for kind in KINDS for size in (3, 5000)),
        *(case(kind) for case in (peek_offset, peer_closed, in_flight, sender_credentials) for kind in KINDS),
        *(half_closed(kind) for kind in (SOCK_STREAM, SOCK_SEQPACKET)),
        pending_error(),
    ],
    "empty": [empty_messages(SOCK_DGRAM), empty_messages(SOCK_SEQPACKET)],
    "files": [
        server("relative", SOCK_STREAM),
        server("sub/../sub/packets", SOCK_SEQPACKET),
        listener_gone("removed"),
        two_processes(),
        bound_only(),
    ],
    "names": [
        server(os.path.abspath("absolute"), SOCK_STREAM),
        server(f"\0{check.NONCE}", SOCK_STREAM),
        server("", SOCK_SEQPACKET),
        listener_gone(os.path.abspath("removed too")),
        listener_gone(f"\0{check.NONCE} closed"),
        datagram_senders(),
    ],
}
check.run_cases([case for group in sys.argv[1:] for case in GROUPS[group]])

"""TCP, UDP and netlink. Each case sets something up, yields for the checkpoints, and checks it."""

import contextlib
import errno
import hashlib
import os
import random
import select
import socket
import struct
import sys
import threading
import time
from socket import AF_INET, AF_INET6, IPPROTO_TCP, MSG_DONTWAIT, SHUT_WR, SO_RCVBUF, SO_SNDBUF, SOCK_DGRAM, SOL_SOCKET

import check

V4, V6 = "127.0.0.1", "::1"
MAPPED = f"::ffff:{V4}"


def new(host, kind=socket.SOCK_STREAM, options=()):
    sock = socket.socket(AF_INET6 if ":" in host else AF_INET, kind)
    for option in options:
        sock.setsockopt(*option)
    return sock


def bound(host, *arguments, **options):
    sock = new(host, *arguments, **options)
    sock.bind((host, 0))
    return sock


def listening(host, backlog=9, options=()):
    sock = bound(host, options=options)
    sock.listen(backlog)
    return sock


def connected(listener, host=None, options=()):
    host = host or listener.getsockname()[0]
    sock = new(host, options=options)
    sock.connect((host, listener.getsockname()[1]))
    return sock


def pair(host=V4, options=()):
    with listening(host, options=options) as listener:
        return connected(listener, options=options), listener.accept()[0]


def fill(sock):
    """Writes until both the peer's buffer and our own are full."""
    sent = bytearray()
    while select.select([], [sock], [], 0.05)[1]:
        try:
            while True:
                block = random.randbytes(1 << 16)
                sent += block[: sock.send(block, MSG_DONTWAIT)]
        except BlockingIOError:
            pass
    return sent


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(1 << 20), b""))


def names(*socks):
    return [(sock.getsockname(), sock.getpeername()) for sock in socks]


def is_empty(sock):
    return check.raises(BlockingIOError, sock.recv, 1, MSG_DONTWAIT)


def full(size, ending):
    options = [(SOL_SOCKET, SO_SNDBUF, size), (SOL_SOCKET, SO_RCVBUF, size)] if size else []
    left, right = pair(options=options)
    there, back = fill(left), fill(right) if ending != "closed" else b""
    sizes = [right.getsockopt(*option[:2]) for option in options]
    if ending:
        left.close() if ending == "closed" else left.shutdown(SHUT_WR)
    yield
    assert [right.getsockopt(*option[:2]) for option in options] == sizes
    if not ending:
        left.shutdown(SHUT_WR)
    assert read_all(right) == there
    if back:
        right.shutdown(SHUT_WR)
        assert read_all(left) == back


def stalled():
    left, right = pair()
    digest = hashlib.sha256()

    def write():
        while block := random.randbytes(1 << 16) * (not os.path.exists("go")):
            left.sendall(block)
            digest.update(block)
        left.close()

    writer = threading.Thread(target=write)
    writer.start()
    yield
    data = read_all(right)
    writer.join()
    assert hashlib.sha256(data).digest() == digest.digest()


def busy():
    """One short connection after another, so that checkpoints meet them in every state."""
    listener = listening(V4)

    def serve():
        while True:
            with listener.accept()[0] as sock:
                if not (request := read_all(sock)):
                    return
                time.sleep(0.003)  # so that others wait to be accepted
                sock.sendall(request)

    def ask():
        while not os.path.exists("go"):
            with connected(listener) as sock:
                sock.sendall(request := random.randbytes(random.choice([1, 999, 30000])))
                sock.shutdown(SHUT_WR)
                assert read_all(sock) == request
            time.sleep(0.002)  # or TIME_WAIT would use up the host's ports

    server, *clients = [check.fork(body) for body in (serve, ask, ask, ask)]
    yield
    assert not any(map(check.reap, clients))
    connected(listener).close()
    assert not check.reap(server)


def shared_client_port():
    """On a busy host, one port is the source of connections to several places."""
    with bound(V4) as probe:
        port = probe.getsockname()[1]
    listeners, clients = [listening(V4) for _ in range(3)], [new(V4) for _ in range(3)]
    for listener, client in zip(listeners, clients, strict=True):
        with contextlib.suppress(OSError):  # IP_LOCAL_PORT_RANGE came with Linux 6.3
            client.setsockopt(socket.IPPROTO_IP, 51, struct.pack("HH", port, port))
        client.connect(listener.getsockname())
        client.send(b"early")
    before = names(*clients)
    yield
    assert names(*clients) == before and all(each.accept()[0].recv(9) == b"early" for each in listeners)


def plain_connection(host):
    left, right = pair(host)
    left.send(b"there")
    right.send(b"back")
    yield
    assert (right.recv(9), left.recv(9)) == (b"there", b"back") and is_empty(left) and is_empty(right)
    assert left.getpeername() == right.getsockname()


def server(host, client_host, reuse):
    listener = listening(host, 5, [(SOL_SOCKET, socket.SO_REUSEADDR, reuse)])
    ends = [end for _ in range(3) for end in (connected(listener, client_host), listener.accept()[0])]
    with connected(listener, client_host):  # the listener's side closes first, so that its port is in TIME_WAIT
        listener.accept()[0].close()
    before = listener.getsockname(), names(*ends)
    yield
    assert (listener.getsockname(), names(*ends)) == before
    assert struct.unpack_from("I", listener.getsockopt(IPPROTO_TCP, socket.TCP_INFO, 32), 28) == (5,)
    assert all(sock.getsockopt(SOL_SOCKET, socket.SO_REUSEADDR) == reuse for sock in (listener, ends[1]))
    with connected(listener, client_host) as client:
        assert client.send(b"new") and listener.accept()[0].recv(9) == b"new"


def options_kept():
    options = [
        (SOL_SOCKET, socket.SO_KEEPALIVE, 1),
        (SOL_SOCKET, socket.SO_RCVLOWAT, 2),
        (SOL_SOCKET, socket.SO_REUSEPORT, 1),
        (SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 7, 0)),
        (SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 3)),
        (socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1),
        (socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS, 9),
        (IPPROTO_TCP, socket.TCP_KEEPIDLE, 77),
        (IPPROTO_TCP, socket.TCP_CORK, 1),
        (IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 999),
    ]

    def values():
        return [
            sock.getsockopt(*each[:2], 16) for sock in socks for each in [*options, (IPPROTO_TCP, socket.TCP_NODELAY)]
        ]

    socks = [*pair(V6, options), listening(V6, options=options), new(V6, options=options)]
    socks[0].send(b"corked")
    socks[0].setblocking(False)
    before = values()
    yield
    assert values() == before and [os.get_blocking(sock.fileno()) for sock in socks] == [False, True, True, True]
    assert socks[1].recv(9) == b"corked"


def both_shut():
    left, right = pair()
    for sock in (left, right):
        sock.send(b"last")
        sock.shutdown(SHUT_WR)
    yield
    assert read_all(left) == read_all(right) == b"last" and check.raises(BrokenPipeError, left.send, b"x")


def read_shut():
    left, right = pair()
    left.shutdown(socket.SHUT_RD)
    yield
    assert left.recv(9) == b"" and left.send(b"x") and right.recv(9) == b"x"


def reset():
    left, right = pair()
    left.send(b"last")
    right.send(b"never read")
    left.close()
    yield
    assert right.recv(4) == b"last" and right.getsockopt(SOL_SOCKET, socket.SO_ERROR) == errno.ECONNRESET


def refused():
    deaf, sock = bound(V4), new(V4)
    sock.setblocking(False)
    sock.connect_ex(deaf.getsockname())
    yield
    assert sock.getsockopt(SOL_SOCKET, socket.SO_ERROR) == errno.ECONNREFUSED


def bound_only(host):
    sock, fresh = bound(host), new(host)
    before = sock.getsockname()
    yield
    sock.listen()
    fresh.connect(before)
    assert fresh.send(b"x") and sock.accept()[0].recv(9) == b"x"


def accept_queue(host, client_host, messages):
    listener = listening(host)
    clients = [connected(listener, client_host) for _ in messages]
    ports = [client.getsockname()[1] for client in clients]
    for client, message in zip(clients, messages, strict=True):
        client.sendall(message)
        if message == b"closed":
            client.close()
        elif message == b"shut":
            client.shutdown(SHUT_WR)
    yield
    for client, message, port in zip(clients, messages, ports, strict=True):
        accepted, origin = listener.accept()
        assert origin[1] == port
        if message not in (b"closed", b"shut"):
            client.shutdown(SHUT_WR)
        assert read_all(accepted) == message
        assert message == b"closed" or (accepted.send(b"reply") and client.recv(9) == b"reply")
    assert not select.select([listener], [], [], 0)[0]


def connecting():
    listener = listening(V4, 0)
    first, second = connected(listener), new(V4)
    second.setblocking(False)
    assert second.connect_ex(listener.getsockname()) == errno.EINPROGRESS
    yield
    assert listener.accept()[1] == first.getsockname()
    accepted = listener.accept()[0]
    assert select.select([], [second], []) and second.send(b"late") and accepted.recv(9) == b"late"


def datagrams(host, sender_host, messages=(b"one", b"x" * 60000, b"three")):
    receiver, sender, gone = (bound(each, SOCK_DGRAM) for each in (host, sender_host, sender_host))
    target = sender_host, receiver.getsockname()[1]
    expected = []
    for sock, message in [*((sender, each) for each in messages), *[(gone, b"gone")] * all(messages)]:
        sock.sendto(message, target)
        expected.append((message, sock.getsockname()[1]))
    gone.close()
    before = receiver.getsockname()
    yield
    assert [(data, origin[1]) for data, origin in (receiver.recvfrom(1 << 16) for _ in expected)] == expected
    assert is_empty(receiver) and receiver.getsockname() == before


def connected_datagrams():
    left, right, fresh = bound(V4, SOCK_DGRAM), new(V4, SOCK_DGRAM), new(V4, SOCK_DGRAM)
    right.connect(left.getsockname())
    left.connect(right.getsockname())
    for number in range(2000):  # more than fit
        left.send(b"%d" % number)
    yield
    count = 0
    while select.select([right], [], [], 0)[0]:
        assert right.recv(9) == b"%d" % count
        count += 1
    assert count >= 200 and right.send(b"back") and left.recv(9) == b"back" and fresh.getsockname()[1] == 0


def shared_port():
    socks = [new(V4, SOCK_DGRAM, [(SOL_SOCKET, socket.SO_REUSEPORT, 1)]) for _ in range(2)]
    socks[0].bind((V4, 0))
    senders = [bound(V4, SOCK_DGRAM) for _ in range(8)]
    for sender in senders:
        sender.sendto(b"first", socks[0].getsockname())
    socks[1].bind(socks[0].getsockname())
    yield
    assert all(socks[0].recv(9, MSG_DONTWAIT) == b"first" for _ in senders) and is_empty(socks[1])
    assert socks[0].getsockname() == socks[1].getsockname()


def multicast():
    membership = socket.inet_aton("239.1.2.3") + socket.inet_aton(V4)
    sock = bound(V4, SOCK_DGRAM, [(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)])
    yield
    sock.setsockopt(socket.IPPROTO_IP, socket.IP_DROP_MEMBERSHIP, membership)  # fails unless it is a member


def netlink():
    sock = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
    sock.bind((0, 1))
    before = sock.getsockname()
    yield
    assert sock.getsockname() == before
    sock.send(struct.pack("IHHII", 16, 1, 5, 42, 0))  # does nothing, and asks for an acknowledgement
    assert struct.unpack_from("I", sock.recv(999), 8) == (42,)


GROUPS = {
    "connections": [plain_connection(V4), both_shut(), read_shut(), reset()],
    "servers": [server(V4, V4, 0), server(V4, V4, 1), bound_only(V4), refused()],
    "full": [full(0, ending) for ending in ("", "shut", "closed")],
    "full-fixed": [full(size, ending) for size in (20000, 200000) for ending in ("", "shut", "closed")],
    "queues": [accept_queue(V4, V4, [b"", b""]), accept_queue(V4, V4, [b"a" * 70000, b"", b"closed", b"shut"])],
    "stalled": [stalled()],
    "busy": [busy()],
    "shared": [shared_client_port()],
    "connecting": [connecting()],
    "udp": [datagrams(V4, V4), connected_datagrams(), shared_port(), multicast(), netlink()],
    "empty": [datagrams(V4, V4, [b"", b"a", b"", b"", b"b"])],
    "ipv6": [
        plain_connection(V6),
        server(V6, V6, 0),
        server(MAPPED, V4, 0),
        server(V4, MAPPED, 1),
        options_kept(),
        bound_only(V6),
        accept_queue(MAPPED, V4, [b"a", b"closed"]),
        datagrams(V6, V6),
        datagrams(MAPPED, V4),
    ],
}
check.run_cases([case for group in sys.argv[1:] for case in GROUPS[group]])

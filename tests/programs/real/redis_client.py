"""Starts a redis-server on the loopback interface, and keeps its results there."""

import os
import socket
import subprocess
import time

from check import steps

with socket.create_server(("127.0.0.1", 0)) as probe:
    host, port = probe.getsockname()
options = ["--bind", host, "--port", str(port), "--unixsocket", "redis.sock", "--save", "", "--logfile", "redis.log"]
server = subprocess.Popen(["redis-server", *options])
while not os.path.exists("redis.sock"):  # made once the port is the server's
    assert server.poll() is None
    time.sleep(0.005)
stream = socket.create_connection((host, port)).makefile("rw")


def ask(*commands):
    stream.write("".join(f"{command}\r\n" for command in commands))
    stream.flush()
    return [int(stream.readline()[1:]) for _ in commands]


def work(state):
    ask(f"DEL sum:{state}")
    return sum(ask(*(f"INCRBY sum:{state} {state % number}" for number in range(1, 500)), "DBSIZE"))


steps(work)
with socket.create_connection((host, port)) as another:
    another.sendall(b"SHUTDOWN NOSAVE\r\n")
    assert server.wait() == 0

"""An asyncio server and its clients, over TCP on the loopback interface."""

import asyncio
import random
import zlib

from check import steps

SIZE = 100_000


async def serve(reader, writer):
    while first := await reader.read(1):
        writer.write((first + await reader.readexactly(SIZE - 1))[::-1])
        await asyncio.sleep(0.001)


async def ask(seed, reader, writer):
    writer.write(random.Random(seed).randbytes(SIZE))
    return zlib.crc32(await reader.readexactly(SIZE))


async def work(state):
    return sum(await asyncio.gather(*(ask(state + index, *client) for index, client in enumerate(clients))))


run = asyncio.new_event_loop().run_until_complete
server = run(asyncio.start_server(serve, "127.0.0.1", 0))
clients = [run(asyncio.open_connection(*server.sockets[0].getsockname())) for _ in range(4)]
steps(lambda state: run(work(state)))

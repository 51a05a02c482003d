"""The contender's end of the starting gun, which keeps imports and connecting out of the time."""

import asyncio
import os
import socket

QUEUE, SINK = "orders", "sink"
STEPS = 3
DATA_TYPE = f"{QUEUE}.Order"


def wait() -> socket.socket:
    """Report as ready, and return when the clock starts."""
    line = socket.socket(socket.AF_UNIX)
    line.connect(os.environ["BENCH_GUN"])
    line.sendall(f"{os.getpid()}\n".encode())
    line.recv(1)
    return line


async def fired() -> None:
    (await asyncio.to_thread(wait)).close()

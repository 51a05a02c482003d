"""Handlers that start child processes."""

import multiprocessing
import signal
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from servicebus import Bus

bus = Bus("app")


@dataclass
class Children:
    method: str


@dataclass
class ChildrenOfTheLoop:
    method: str


@dataclass
class Linger:
    method: str


def start_and_end_children(method):
    processes = multiprocessing.get_context(method)
    with processes.Pool(2) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
        pool.apply_async(time.sleep, [60])
    with ProcessPoolExecutor(1, processes) as executor:
        assert executor.submit(signal.getsignal, signal.SIGTERM).result() == signal.SIG_DFL
        assert executor.submit(signal.set_wakeup_fd, -1).result() == -1
        assert executor.submit(signal.pthread_sigmask, signal.SIG_BLOCK, []).result() == set()
    # The signal comes before the child has run any code of its own.
    for _ in range(20 if method == "fork" else 1):
        child = processes.Process(target=time.sleep, args=[60])
        child.start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
    with subprocess.Popen(["sleep", "60"]) as program:
        program.terminate()
    assert program.returncode == -signal.SIGTERM
    with Path("done").open("a") as done:
        done.write(f"{method}\n")


@bus.handler
def in_thread(message: Children, context):
    start_and_end_children(message.method)


@bus.handler
async def on_the_loop(message: ChildrenOfTheLoop, context):
    start_and_end_children(message.method)


@bus.handler
def linger(message: Linger, context):
    child = multiprocessing.get_context(message.method).Process(target=time.sleep, args=[60])
    child.start()
    Path("done").write_text(str(child.pid))

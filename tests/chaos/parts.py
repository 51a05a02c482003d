"""A part is one run on one stack, in a process of its own. A few go side by side."""

import asyncio
import logging
import multiprocessing
import os
import shutil
import signal
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

from tests.chaos.results import ROOT, Saved, figures, report, source
from tests.chaos.run import run
from tests.chaos.stacks import STACKS

PROOF_ROUNDS = 3
# Its six servers fill two cores, so it counts for three jobs.
_WEIGHTS = {"cluster+replica-set": 3}


@dataclass(frozen=True)
class Part:
    name: str
    stack: str
    seed: int

    @property
    def weight(self):
        return _WEIGHTS.get(self.stack, 1)


def proof_parts(seed):
    """Round by round. The heaviest come first, or the cores would be half idle while each waited for room."""
    turns = [(stack, number + 1) for number in range(PROOF_ROUNDS) for stack in reversed(STACKS)]
    turns.sort(key=lambda turn: turn[0] not in _WEIGHTS)
    return [Part(f"{stack}-{number}", stack, seed + n) for n, (stack, number) in enumerate(turns)]


def run_side_by_side(parts, size, results, jobs):
    """Each saves what it found in the folder `results`. If interrupted, they stop their servers first."""
    # The workers run in another folder, where they might import another checkout.
    os.environ["PYTHONPATH"] = str(ROOT)
    waiting, running = list(parts), {}
    try:
        while waiting or running:
            while waiting and (not running or sum(running.values()) + waiting[0].weight <= jobs):
                part = waiting.pop(0)
                process = multiprocessing.get_context("spawn").Process(
                    target=_run_alone, args=(part, size, results)
                )
                process.start()
                running[process] = part.weight
            wait([process.sentinel for process in running])
            running = {process: weight for process, weight in running.items() if process.is_alive()}
    finally:
        for process in running:
            process.terminate()
        for process in running:
            process.join()


def _run_alone(part, size, results):
    # Ctrl-C must not reach the servers, or the part would save that as a failure.
    os.setsid()
    # The customers' own connections suffer the faults too, and would say so.
    logging.disable(logging.WARNING)
    with suppress(asyncio.CancelledError):
        asyncio.run(_attempt(part, size)).write(results)


async def _attempt(part, size):
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(8))
    loop.add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    began, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix="servicebus-chaos-"))
    code = source()
    saved = Saved(part.name, part.stack, part.seed, code.commit, code.tree, seconds=0)

    def say(text):
        print(f"{time.monotonic() - began:4.0f} s  {part.name}: {text}", flush=True)

    try:
        result = await run(part.stack, size, part.seed, folder, say)
    except Exception:
        say(traceback.format_exc())
        saved.failure = "it did not finish"
    else:
        print(report(part.name, result), end="\n\n", flush=True)
        saved.figures, saved.faults = figures(result), dict(result.faults)
        saved.slowest_canary, saved.failure = max(result.delays.values()), ", ".join(result.findings)
    if saved.failure:
        say(f"FAILED: {saved.failure}. The workers' logs are in {folder}.")
    else:
        shutil.rmtree(folder)
    saved.seconds = time.monotonic() - began
    # Each worker that restarts imports the source again.
    if source().tree != code.tree:
        saved.tree = None
    return saved

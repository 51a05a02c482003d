"""The user's module in the tests of `servicebus run`. Handlers leave files behind to say where they are."""

import asyncio
import logging
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import structlog

from servicebus import Bus, ConsumeContext, Process, ProcessContext, ProcessData, TerminalError

EDITION = "one"


@dataclass
class Job:
    name: str
    action: str = "none"


@dataclass
class ThreadJob:
    name: str


@dataclass
class Add:
    key: str
    amount: int = 1


@dataclass
class Overdue:
    pass


@dataclass
class Total(ProcessData):
    total: int = 0


bus = Bus(
    os.environ.get("APP_NAME", "app"),
    error_queue=os.environ.get("APP_ERRORS", "errors"),
    concurrency=int(os.environ.get("APP_CONCURRENCY", "8")),
    shutdown_timeout=timedelta(seconds=float(os.environ.get("APP_GRACE", "20"))),
)
counter = Process("Counter", Total, correlate_by="key")


@counter.starts_with
async def add(message: Add, data: Total, context: ProcessContext) -> None:
    if Path("broken").exists():
        raise TerminalError("the till is broken")
    data.total += message.amount
    logging.getLogger("shop").info("from logging amqp://shop:%s@localhost", "hunter2")
    structlog.get_logger("shop").info("from structlog", amount=message.amount)
    context.request_timeout(Overdue(), after=timedelta(hours=1), name="deadline")


@counter.on_timeout
async def overdue(message: Overdue, data: Total, context: ProcessContext) -> None:
    context.mark_complete()


bus.include(counter)


@bus.handler
async def work(message: Job, context: ConsumeContext) -> None:
    if message.action == "spawn":
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
        Path("grandchild").write_text(str(child.pid))
    Path(f"started-{message.name}").touch()
    match message.action:
        case "wait":
            while not Path("release").exists():
                await asyncio.sleep(0.01)
        case "wait in a thread":
            await asyncio.to_thread(time.sleep, 60)
        case "block":
            while not Path("release").exists():
                time.sleep(0.01)
        case "hold the interpreter":
            re.fullmatch(r"(a+)+b", "a" * 31)
        case "die":
            os._exit(1)
    with Path("done").open("a") as done:
        done.write(f"{message.name} {EDITION}\n")


@bus.handler
def work_in_thread(message: ThreadJob, context: ConsumeContext) -> None:
    Path(f"started-{message.name}").touch()
    while not Path("release").exists():
        time.sleep(0.01)

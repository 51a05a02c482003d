"""One worker process. A supervisor starts it as `python -m servicebus.hosting.worker <pipes>`."""

import asyncio
import fcntl
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import BinaryIO

import msgspec
import uvloop

from servicebus.bus import Bus, view_of
from servicebus.errors import ConfigurationError, ServiceBusError, UnavailableError
from servicebus.hosting.channel import CUT_SHORT, REPORT_SECONDS, Cause, Fault, Report, Reporter, Settings
from servicebus.hosting.checks import Checks
from servicebus.hosting.forks import disown_forks
from servicebus.hosting.loading import BrokenModuleError, load_bus, set_up_django
from servicebus.hosting.output import configure_logging, printable
from servicebus.hosting.threads import LoopThreads, unfinished_handlers
from servicebus.logs import get_logger
from servicebus.pipeline.groups import contained
from servicebus.pipeline.poison import reason_of
from servicebus.stores import InMemorySagaStore
from servicebus.telemetry.recorder import label_by_process
from servicebus.telemetry.tally import Series

_STARTING_POLL_SECONDS = 0.02
_EXIT_SECONDS = 2.0
_OBJECTS_BETWEEN_COLLECTIONS = 50_000

log = get_logger("servicebus.hosting.worker")


def main() -> int:
    pipes = [int(argument) for argument in sys.argv[1:]]
    del sys.argv[1:]
    for pipe in pipes:
        os.set_inheritable(pipe, False)
    lifeline, reporter = os.fdopen(pipes[0], "rb", closefd=False), Reporter(pipes[1])
    settings = msgspec.json.decode(lifeline.readline(), type=Settings)
    _die_with_supervisor(lifeline)
    disown_forks(pipes)
    configure_logging(settings.log_level, settings.log_format)
    if settings.workers > 1:
        label_by_process()
    try:
        _tune_collector()
        uvloop.run(_serve(_checked_bus(settings), reporter, pipes[2], watched=settings.watched))
    except Exception as error:
        reporter.send(Report(fault=_fault(error)))
        return 1
    return 0


def _die_with_supervisor(lifeline: BinaryIO) -> None:
    """Kill this process group, with anything that handlers started, when the supervisor's pipe closes."""
    pipe = lifeline.fileno()
    if sys.platform == "linux":
        # The kernel does it, so it happens even while a handler's C code keeps the thread below from running.
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(pipe, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="servicebus-lifeline", daemon=True).start()


def _tune_collector() -> None:
    """By default the collector would walk the messages in hand many times, though they hold few cycles."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def _checked_bus(settings: Settings) -> Bus:
    if settings.django_path is not None:
        set_up_django(settings.django_path)
    bus = load_bus(settings.target, transport=settings.transport, store=settings.store)
    bus.check()
    if settings.workers > 1 and any(isinstance(s, InMemorySagaStore) for s in bus.saga_stores.values()):
        raise ConfigurationError(
            f"{settings.workers} workers cannot share a memory store: each would have its own copy of every "
            "saga. Use --workers 1, or a store such as sqlite:///servicebus.db."
        )
    return bus


async def _serve(bus: Bus, reporter: Reporter, asks: int, *, watched: bool) -> None:
    threads = LoopThreads()
    asyncio.get_running_loop().set_default_executor(threads)
    tally, workers, checks = view_of(bus).tally, view_of(bus).workers, Checks(bus, threads)
    running = asyncio.create_task(bus.run(), name="servicebus-run")
    watchers: list[asyncio.Task[None]] = []

    def tell(gauges: list[Series] | None = None) -> bool:
        ready = bus.ready and not running.cancelling()
        if not reporter.caught_up():
            return ready
        status = Report(ready=ready, shutdown_seconds=bus.shutdown_timeout.total_seconds())
        if watched:
            stalled = [series for worker in workers for series in worker.watchdog.gauges]
            status = msgspec.structs.replace(
                status, checks=checks.latest, counts=tally.take_counts(), gauges=gauges, stalled=stalled
            )
        reporter.send(status)
        return ready

    def drain() -> None:
        # Once only: systemd signals the workers as well as their supervisor, which then signals them again.
        if not running.cancelling():
            running.cancel()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, drain)
    started = False
    # A worker that cannot start says why in one line, which the warnings of our PostgreSQL pool would bury.
    logging.getLogger("psycopg.pool").addFilter(lambda it: started or "'servicebus'" not in it.getMessage())
    try:
        while not running.done():
            ready = tell()
            # Not sooner, since a check may use the bus and its resources.
            if watched and ready and not started:
                watchers.append(asyncio.create_task(checks.repeat(), name="servicebus-checks"))
                watchers.append(asyncio.create_task(_answer(asks, bus, tell), name="servicebus-gauges"))
            started = started or ready
            await asyncio.wait([running], timeout=REPORT_SECONDS if started else _STARTING_POLL_SECONDS)
        tell()  # What it counted while it drained.
        if not running.cancelled():
            running.result()
    finally:
        for watcher in watchers:
            watcher.cancel()
        # Python would wait for ever for the thread of a `def` handler that has outlasted the drain.
        if running.done():
            leave = threading.Timer(_EXIT_SECONDS, _leave, [bus.name, threads, int(not running.cancelled())])
            leave.daemon = True
            leave.start()


def _leave(endpoint: str, threads: LoopThreads, code: int) -> None:
    if unfinished := unfinished_handlers(endpoint, threads):
        code = CUT_SHORT
        log.error(
            "Cutting handlers' threads short. Their messages will come again; check what they left half done",
            count=len(unfinished),
            places=sorted(set(unfinished)),
        )
    os._exit(code)


async def _answer(asks: int, bus: Bus, tell: Callable[[list[Series]], object]) -> None:
    """Gauges cost queries, so they are read only when somebody scrapes."""
    loop, asked = asyncio.get_running_loop(), asyncio.Event()

    def hear() -> None:
        os.read(asks, 4096)
        asked.set()

    loop.add_reader(asks, hear)
    try:
        while await asked.wait():
            asked.clear()
            tell(await _read_gauges(bus))
    finally:
        loop.remove_reader(asks)


async def _read_gauges(bus: Bus) -> list[Series]:
    if not (workers := view_of(bus).workers):
        return []
    try:
        return await contained(workers[0].session.telemetry.read_gauges(), "A store")
    except Exception:
        log.exception("The gauges could not be read")
        return []


def _fault(error: Exception) -> Fault:
    text = printable(reason_of(error))
    if isinstance(error, BrokenModuleError):
        log.debug("The import failed", exc_info=error.__cause__)
        return Fault(Cause.IMPORT, text)
    if isinstance(error, UnavailableError):
        return Fault(Cause.UNAVAILABLE, text)
    if isinstance(error, ServiceBusError):
        return Fault(Cause.CONFIGURATION, text)
    log.error("The worker failed", exc_info=error)
    return Fault(Cause.UNEXPECTED, f"The worker failed with {type(error).__name__}: {text}")


if __name__ == "__main__":
    sys.exit(main())

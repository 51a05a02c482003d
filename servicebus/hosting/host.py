"""What `servicebus run` does: a supervisor, with signals, the health port and reloading around it."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing
from importlib.util import cache_from_source
from pathlib import Path

from servicebus.errors import ServiceBusError
from servicebus.hosting.health import serve_health
from servicebus.hosting.loading import BrokenModuleError
from servicebus.hosting.metrics import Totals
from servicebus.hosting.supervisor import Supervisor
from servicebus.logs import get_logger

log = get_logger(__name__)


class Host:
    def __init__(self, new_supervisor: Callable[[Totals], Supervisor]) -> None:
        self._new_supervisor = new_supervisor
        self._totals = Totals()
        self._supervisor = new_supervisor(self._totals)
        self._leaving = asyncio.Event()
        self._woken = asyncio.Event()

    async def run(self, *, reload: bool, health: tuple[str, int] | None) -> bool:
        """Run until a signal. Gives False if a worker had to be killed, or cut a handler's thread short."""
        loop = asyncio.get_running_loop()
        with ExitStack() as stack:
            for number in (signal.SIGTERM, signal.SIGINT):
                loop.add_signal_handler(number, self._on_signal)
                stack.callback(loop.remove_signal_handler, number)
            if health:
                server = await serve_health(*health, lambda: self._supervisor, self._totals)
                stack.enter_context(closing(server))
            await (self._run_reloading() if reload else self._supervisor.run())
        log.info("Stopped")
        return self._supervisor.drained

    def _on_signal(self) -> None:
        if self._leaving.is_set():
            log.warning("Killing the workers; their messages return to the queue")
            self._supervisor.kill()
        else:
            log.info("Stopping when the work in hand is done; signal again to stop at once")
            self._leaving.set()
            self._wake()

    def _wake(self) -> None:
        self._woken.set()
        self._supervisor.stop()

    async def _run_reloading(self) -> None:
        watching = asyncio.create_task(self._watch_files(), name="servicebus-reload")
        watching.add_done_callback(lambda _: self._wake())
        first = True
        try:
            while True:
                try:
                    await self._supervisor.run()
                except ServiceBusError as error:
                    # No edit mends a wrong command line.
                    if first and not isinstance(error, BrokenModuleError):
                        raise
                    log.error("Cannot start; waiting for a file to change", reason=str(error))
                await self._woken.wait()
                if self._leaving.is_set() or watching.done():
                    return
                self._woken.clear()
                self._supervisor, first = self._new_supervisor(self._totals), False
        finally:
            self._leaving.set()
            await watching

    async def _watch_files(self) -> None:
        import watchfiles

        async for changes in watchfiles.awatch(
            Path.cwd(),
            watch_filter=watchfiles.PythonFilter(),
            stop_event=self._leaving,
            ignore_permission_denied=True,
        ):
            paths = sorted({path for _, path in changes})
            for path in paths:
                # Python trusts cached bytecode if the source has the same size and second as before.
                Path(cache_from_source(path)).unlink(missing_ok=True)
            log.info("Reloading", changed=paths)
            self._wake()

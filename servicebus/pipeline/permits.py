"""Each run of a handler that has a limit needs a permit. It is taken last, just before the handler runs."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Final

from servicebus.drivers.urls import redact
from servicebus.errors import ConcurrencyError, DuplicateSagaError, Postpone, TerminalError, UnavailableError
from servicebus.formats.waiting import NO_KEY, WaitingList
from servicebus.logs import get_logger
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import key_text
from servicebus.pipeline.gates import Gate, GateSettings, Start
from servicebus.pipeline.limit import Limit, Outcome
from servicebus.pipeline.lines import PutOff
from servicebus.pipeline.middleware import Filtered
from servicebus.pipeline.outages import Outages
from servicebus.pipeline.poison import reason_of
from servicebus.pipeline.waiting import MustWait
from servicebus.ports.clock import to_millis
from servicebus.telemetry import metrics
from servicebus.telemetry.recorder import Telemetry

log = get_logger(__name__)

# These say nothing of whatever the handler calls.
_NO_VERDICT: Final = (
    TerminalError,
    Postpone,
    PutOff,
    Filtered,
    UnavailableError,
    ConcurrencyError,
    DuplicateSagaError,
)
_LEAST_LATENESS_MS: Final = 50


class PermitNeeded(Exception):
    """A handler is in a transaction, which must not wait for a permit. Take it outside, and begin again."""

    def __init__(self, permit: AbstractAsyncContextManager[None]) -> None:
        self.permit = permit


@dataclass(slots=True)
class Turn:
    """A message has been let go from a waiting list, and need not go behind the others again."""

    where: WaitingList
    since: int
    decided: asyncio.Event = field(default_factory=asyncio.Event)
    """This is set once its limit counts it, or never will."""


class Permits:
    def __init__(self, settings: GateSettings, outages: Outages, telemetry: Telemetry) -> None:
        self.turns: dict[int, Turn] = {}
        """By the `id` of the message's envelope."""
        self.gates: dict[WaitingList, Gate] = {}
        self.settings = settings
        self._outages = outages
        self._telemetry = telemetry

    def gate(self, limit: Limit, where: WaitingList) -> Gate:
        """Only one that has work is kept, so ask again after any wait."""
        return self.gates.get(where) or Gate(limit, where.key, self.settings, partial(self._forget, where))

    async def flush(self) -> None:
        await asyncio.gather(*(gate.flush() for gate in self.gates.values()))

    def close(self) -> None:
        for gate in self.gates.values():
            gate.close()

    @asynccontextmanager
    async def permit(
        self,
        limit: Limit,
        message: object,
        envelope: Envelope,
        thread: Callable[[], asyncio.Future[object] | None],
    ) -> AsyncIterator[None]:
        """Raises `MustWait` if the limit has no room, or if the block fails while the limit is tripped."""
        what = f"The key of the limit {limit.name!r}"
        where = WaitingList(
            "limit", limit.name, NO_KEY if limit.key is None else key_text(limit.key(message), what)
        )
        gate, start = await self._take(limit, where, envelope)
        self._telemetry.count(metrics.LIMIT_RUNS, limit.name)
        try:
            yield
        except Exception as error:
            if (running := thread()) is not None and not running.done():
                gate.count_until(running)
            failed_before = envelope.count(h.RETRY_COUNT) or h.FAILED_IN_OUTAGE in envelope.headers
            outcome: Outcome = "later failure" if failed_before else "first failure"
            if isinstance(error, _NO_VERDICT):
                outcome = "no verdict"
            reason = f"{type(error).__name__}: {redact(reason_of(error))}"
            if not await gate.end(start, outcome, reason) or outcome == "no verdict":
                raise
            log.warning(
                "A message failed while its limit is tripped, and waits", limit=limit.name, error=reason
            )
            raise MustWait(where, headers={h.FAILED_IN_OUTAGE: "true"}) from error
        except BaseException:
            gate.end(start, "no verdict")
            raise
        await gate.end(start, "success")

    async def _take(self, limit: Limit, where: WaitingList, envelope: Envelope) -> tuple[Gate, Start]:
        turn, clock = self.turns.get(id(envelope)), self.settings.clock
        since = turn.since if turn is not None and turn.where == where else None
        lateness = max(limit.per / timedelta(milliseconds=10), _LEAST_LATENESS_MS)
        from_list = since is not None

        async def ask() -> tuple[Gate, Start | None]:
            gate = self.gates[where] = self.gate(limit, where)
            return gate, await gate.ask(from_list=from_list)

        while True:
            try:
                gate, start = await self._outages.retry_during_outage(ask)
            finally:
                if turn is not None:
                    turn.decided.set()
            if start is None:
                raise MustWait(where, since)
            try:
                if (early := start.at - to_millis(clock.now())) >= 1:
                    await clock.sleep(early / 1000)
            except BaseException:
                gate.end(start, "no verdict")
                raise
            if limit.rate is None or to_millis(clock.now()) - start.at <= lateness:
                return gate, start
            # This worker was frozen or busy. Runs that start late together would break the rate.
            gate.end(start, "no verdict")
            from_list = True

    def _forget(self, where: WaitingList) -> None:
        self.gates.pop(where, None)

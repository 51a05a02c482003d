"""A saga's timeouts. Each is fed to this worker as if its queue had delivered it."""

import asyncio

from servicebus.formats.timers import text_for, timer_queue
from servicebus.messages import headers as h
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.receiver import Receiver
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import IClock
from servicebus.ports.store import ITimeoutStore
from servicebus.timers.kinds import Claim, Reschedule, TimerKind


class Timeouts(TimerKind):
    poll_seconds = 0.1
    unseen_ms = 1000
    never_early = True

    def __init__(self, store: ITimeoutStore, runtime: Runtime, receiver: Receiver, concurrency: int) -> None:
        super().__init__(store, timer_queue("timeout", runtime.endpoint))
        # These slots are apart from the queue's, so neither starves the other. Slow handlers cost none.
        self.most_at_once = self.fewest_at_once = concurrency
        self._receiver = receiver
        self._clock = runtime.clock

    async def fire(self, message: Outgoing, claim: Claim) -> Reschedule | None:
        claim.saga = text_for(h.SAGA_TIMEOUT, message.headers.get(h.SAGA_TIMEOUT))
        delivery = _DueTimeout(message, claim, self._clock)
        if (handling := self._receiver.receive(delivery)) is not None:
            await asyncio.wait([handling])
        return None if delivery.acked else Reschedule(claim.until, message)


class _DueTimeout:
    published = False

    def __init__(self, message: Outgoing, claim: Claim, clock: IClock) -> None:
        self.envelope = message.envelope()
        self.redelivered = claim.row.claims > 1
        self.acked = False
        self._claim = claim
        self._clock = clock

    @property
    def held(self) -> bool:
        return self._clock.now() < self._claim.until

    def ack(self) -> None:
        self.acked = True

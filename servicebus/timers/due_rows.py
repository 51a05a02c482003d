"""A due row can be fed to this worker as if its queue had delivered it."""

from servicebus.messages.envelope import Envelope
from servicebus.ports.clock import IClock
from servicebus.timers.kinds import Claim


class DueRow:
    published = False

    def __init__(self, envelope: Envelope, claim: Claim, clock: IClock, *, redelivered: bool) -> None:
        self.envelope = envelope
        self.redelivered = redelivered
        self.acked = False
        self._claim = claim
        self._clock = clock

    @property
    def held(self) -> bool:
        return self._clock.now() < self._claim.until

    def ack(self) -> None:
        self.acked = True

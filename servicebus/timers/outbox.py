"""Messages that an application sent in its own transaction. Each is a row that is due at once."""

from collections.abc import Awaitable

from servicebus.formats.timers import outbox_queue, text_for
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.store import ITimeoutStore
from servicebus.timers.kinds import Claim, TimerKind


class OutboxRows(TimerKind):
    def __init__(self, store: ITimeoutStore, runtime: Runtime) -> None:
        super().__init__(store, outbox_queue(runtime.endpoint))
        self._sender = runtime.sender

    def fire(self, message: Outgoing, claim: Claim) -> Awaitable[None]:
        claim.destination = text_for("to", message.to) or text_for("type", message.type)
        return self._sender.deliver([message])

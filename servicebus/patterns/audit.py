"""The audit queue, which gets a copy of each message that was handled."""

from functools import partial

from servicebus.errors import MessageRefusedError
from servicebus.messages import headers as h
from servicebus.messages.outgoing import wire_time
from servicebus.pipeline.incoming import Handled, Proceed, Received
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import to_millis

# Parking a copy that had these would tell the caller that its request had failed.
_FOR_A_CALLER = {h.REQUEST_ID, "requestMessageId"}


async def audit(runtime: Runtime, queue: str, proceed: Proceed, message: Received) -> Handled:
    """This is a step of the pipeline."""
    handled = await proceed(message)
    if not handled.failed and handled.filtered < len(message.handlers):
        now, sender = wire_time(to_millis(runtime.clock.now())), runtime.sender
        copy = message.envelope.with_headers({h.TIME_PROCESSED: now, h.SUCCESS: "true"})
        try:
            await runtime.outages.retry_during_outage(partial(sender.keep, queue, copy))
        except MessageRefusedError:
            # It is retried and parked as any refused send is. Failing here would run the handlers again.
            await sender.deliver_envelopes([copy.with_headers({h.DESTINATION: queue}, without=_FOR_A_CALLER)])
    return handled

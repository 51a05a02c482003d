"""Timeouts that ServiceConnect for Node had already put on its queue when this endpoint took it over.

They have no address and are live in no record, so each finds its saga as a message does, by its body.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from servicebus.engine.definition import SagaState, Transition
from servicebus.engine.inbox import SagaInbox
from servicebus.messages import headers as h
from servicebus.messages.codec import message_codec
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import key_text
from servicebus.pipeline.drops import Drop
from servicebus.pipeline.incoming import IHandler, Incoming
from servicebus.pipeline.middleware import Filtered
from servicebus.pipeline.runtime import Runtime


@dataclass
class _NodeTimeout:
    correlation_id: str | int


class _NodeTimeoutInbox(SagaInbox):
    def __init__(self, ours: SagaInbox, endpoint: str) -> None:
        timeout = ours._step

        async def decide(incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition | None:
            # Node can have begun only the first instance under a key.
            if not state.address.instance.endswith("-1"):
                raise Filtered((), Drop.TIMEOUT_CANCELLED)
            return await timeout.decide(incoming, state, runtime)

        step = replace(timeout, kind="message", when_missing="discard", when_closed="skip", decide=decide)
        super().__init__(step, ours._runner, ours.retry)
        self._sender = {h.LANGUAGE: "Node", h.SOURCE: endpoint, h.DESTINATION: endpoint, h.RESPONSE_ID: None}

    def accepts(self, envelope: Envelope) -> bool:
        return all(envelope.text(name) == value for name, value in self._sender.items())

    def _find(self, incoming: Incoming) -> tuple[str, str | None]:
        body = message_codec(_NodeTimeout).decode(incoming.envelope.body)
        return key_text(body.correlation_id, "The timeout's CorrelationId"), None


def node_timeout_inboxes(handlers: Iterable[IHandler], endpoint: str) -> Iterator[IHandler]:
    for handler in handlers:
        if isinstance(handler, SagaInbox) and handler._step.kind == "timeout":
            yield _NodeTimeoutInbox(handler, endpoint)

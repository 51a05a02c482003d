"""Timeouts that ServiceConnect for Node had already put on its queue when this endpoint took it over.

They have no address and are live in no record, so each finds its saga as a message does, by its body.
"""

from dataclasses import dataclass, replace

from servicebus.engine.definition import SagaState, Step, Transition
from servicebus.engine.inbox import SagaInbox
from servicebus.engine.runner import SagaRunner
from servicebus.messages import headers as h
from servicebus.messages.codec import message_codec
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import key_text
from servicebus.pipeline.drops import Drop
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.middleware import Filtered
from servicebus.pipeline.runtime import Runtime


@dataclass
class _NodeTimeout:
    correlation_id: str | int


class NodeTimeoutInbox(SagaInbox):
    def __init__(self, timeout: Step, runner: SagaRunner, runtime: Runtime) -> None:
        async def decide(incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition | None:
            # Node can have begun only the first instance under a key.
            if not state.address.instance.endswith("-1"):
                raise Filtered((), Drop.TIMEOUT_CANCELLED)
            return await timeout.decide(incoming, state, runtime)

        step = replace(
            timeout, kind="message", key_of=_key, when_missing="discard", when_closed="skip", decide=decide
        )
        super().__init__(step, runner, runtime)
        endpoint = runtime.endpoint
        self._sender = {h.LANGUAGE: "Node", h.SOURCE: endpoint, h.DESTINATION: endpoint, h.RESPONSE_ID: None}

    def accepts(self, envelope: Envelope) -> bool:
        return all(envelope.text(name) == value for name, value in self._sender.items())


def _key(incoming: Incoming) -> str:
    body = message_codec(_NodeTimeout).decode(incoming.envelope.body)
    return key_text(body.correlation_id, "The timeout's CorrelationId")

"""Handlers that keep no state."""

from dataclasses import dataclass
from typing import Any

from servicebus.messages import headers as h
from servicebus.messages.codec import MessageCodec
from servicebus.messages.envelope import Envelope
from servicebus.pipeline.context import ConsumeContext, Effects
from servicebus.pipeline.functions import UserFunction
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.retry import RetryPolicy
from servicebus.pipeline.runtime import Runtime


@dataclass(frozen=True, slots=True)
class PlainRegistration:
    function: UserFunction
    codec: MessageCodec[Any]
    retry: RetryPolicy | None


class PlainHandler:
    def __init__(self, registration: PlainRegistration, runtime: Runtime) -> None:
        self.name = registration.function.name
        self.codec = registration.codec
        self.retry = registration.retry or runtime.retry
        self._function = registration.function
        self._runtime = runtime

    def accepts(self, envelope: Envelope) -> bool:
        return h.SAGA_TIMEOUT not in envelope.headers and h.FOR_SAGA not in envelope.headers

    async def handle(self, incoming: Incoming) -> None:
        runtime = self._runtime
        scope = (runtime.endpoint, self.name, incoming.id, self.codec.name)
        effects = Effects(runtime.router, scope, runtime.clock.now())
        context = ConsumeContext(incoming, effects, runtime.router)
        await self._function.run(runtime, incoming, effects, incoming.take(), context)
        if effects.messages:
            await runtime.sender.deliver(effects.messages)

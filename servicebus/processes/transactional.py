"""A plain handler with `transactional=True` runs as a saga of one step, whose key is the message's id."""

from servicebus.engine.definition import SagaDefinition, SagaState, Step, Style, StyleDescription, Transition
from servicebus.messages.checks import check_name
from servicebus.pipeline.context import ConsumeContext, Effects
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.plain import PlainRegistration
from servicebus.pipeline.runtime import Runtime


def as_saga(handler: PlainRegistration, data_type: str | None) -> SagaDefinition:
    function, codec = handler.function, handler.codec

    async def decide(incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition:
        scope = (runtime.endpoint, function.name, incoming.id, codec.name)
        effects = Effects(runtime.router, scope, state.now)
        context = ConsumeContext(incoming, effects, runtime.router)
        await function.run(runtime, incoming, effects, incoming.take(), context)
        state.now = effects.now
        return Transition({}, "completed", True, effects.messages)

    step = Step(
        name=function.name,
        codec=codec,
        kind="message",
        key_of=lambda incoming: incoming.id,
        when_missing="start",
        when_closed="skip",
        retry=handler.retry,
        decide=decide,
        transactional=True,
        blocks=not function.is_async,
        limit=function.limit,
    )
    return SagaDefinition(
        name=f"{function.name}.{codec.name}",
        style=Style(StyleDescription("transactional_handler", internal=True)),
        read=lambda fields, _: fields,
        steps=[step],
        data_type=None if data_type is None else f"{check_name('A data_type', data_type)}.{codec.name}",
    )

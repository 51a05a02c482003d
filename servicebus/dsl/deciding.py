"""The engine calls these to decide what a message, a signal or a cancel does to a pure saga."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Final

from servicebus.dsl.emitting import TransitionBuilder
from servicebus.dsl.machine import Change, HandlerChain
from servicebus.dsl.model import Context
from servicebus.dsl.rules import Handler, Rules
from servicebus.engine.definition import SagaState, Transition
from servicebus.engine.inputs import cancel_name
from servicebus.errors import CompensationError, UsageError
from servicebus.pipeline.context import ConsumeContext
from servicebus.pipeline.functions import UserFunction
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.runtime import Runtime
from servicebus.processes.failures import failed_of
from servicebus.telemetry.metrics import SAGA, Metric

COMPENSATIONS: Final = Metric(
    "counter", "servicebus.saga.compensations", "{run}", "Saved runs of undo handlers.", (SAGA,)
)


@dataclass(frozen=True, slots=True)
class Decider:
    rules: Rules
    handler: Handler
    is_signal: bool = False
    failure_of: type | None = None
    """If the input is a failure notice, this is the class of the message that it tells of."""

    async def __call__(self, incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition:
        if self.is_signal and state.closed:
            raise UsageError(
                f"Saga {self.rules.name} {state.address.key!r} has ended as {state.status}, so it takes no "
                "signal. A query still works."
            )
        builder = TransitionBuilder(self.rules, incoming, state, runtime)
        outer = ConsumeContext(incoming, builder.effects, runtime.router)
        context = Context(now=state.now, message_id=incoming.id, headers=outer.headers, attempt=outer.attempt)
        chain = HandlerChain(self.rules, builder.saga, context)

        async def handle(message: object, _: object) -> None:
            state.now = outer.now
            chain.context = replace(context, now=state.now)
            chain.forward(self.handler, message)
            builder.add(chain.changes, chain.result, chain.reason)

        # The effects are made inside the middleware, so that it wraps the sends, as for any other handler.
        function = UserFunction(handle, self.handler.name)
        message = (
            incoming.take()
            if self.failure_of is None
            else failed_of(incoming.peek(), self.failure_of, incoming.envelope.headers)
        )
        await function.run(runtime, incoming, builder.effects, message, outer, bare=self.is_signal)
        transition = builder.transition()
        transition.saved = partial(_report, chain, state, runtime)
        return transition


async def cancel(rules: Rules, incoming: Incoming, state: SagaState, runtime: Runtime) -> Transition | None:
    if state.closed:
        return None
    builder = TransitionBuilder(rules, incoming, state, runtime)
    change = Change(cancel_name(rules.name), state.fields, "cancelled", state.revision + 1)
    builder.add([change], None, incoming.take().reason)
    return builder.transition()


def _report(chain: HandlerChain, state: SagaState, runtime: Runtime) -> None:
    _, data_type, key = state.address
    if undone := len(chain.changes) - 1:
        runtime.telemetry.count(COMPENSATIONS, data_type, amount=undone)
    if chain.failure is not None:
        last = chain.changes[-1]
        raise CompensationError(
            f"{last.handler} could not undo saga {data_type} {key!r}, which is saved as {last.status}: "
            f"{last.error.rstrip('.') if last.error else ''}. Undo the rest by hand; a retry changes nothing."
        ) from chain.failure

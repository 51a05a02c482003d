"""Commands go to sinks. An endpoint has a table of them, and one that sends over the bus is shipped."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Final

from servicebus.dsl.commands.effects import Worker
from servicebus.dsl.commands.model import Command, CommandError, Receipt, Sink
from servicebus.engine.definition import SagaDefinition
from servicebus.errors import ConfigurationError, InvalidMessageError
from servicebus.messages import headers as h
from servicebus.messages.checks import check_count, check_duration, check_name
from servicebus.messages.codec import message_codec
from servicebus.messages.lineage import descendants
from servicebus.messages.names import type_name
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.functions import annotations_of, is_async
from servicebus.pipeline.retry import RetryPolicy, check_policy
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import to_millis

LEASE: Final = timedelta(seconds=60)
_LONGEST_CALL: Final = timedelta(seconds=50)
_SINKS: Final = 64
_TOPICS: Final = 1024
_ID_BYTES: Final = 256


@dataclass(frozen=True, slots=True)
class BusSink:
    """`endpoint_sink` and `saga_sink` give this. The broker's confirm is its receipt."""

    queue: str | None
    saga: SagaDefinition | None = None

    async def send(self, command: Command, runtime: Runtime) -> Receipt:
        headers = {
            **command.headers,
            h.CORRELATION_KEY: command.correlation_key,
            h.IDEMPOTENCY_KEY: command.id,
        }
        if self.saga is not None:
            _check_for(self.saga, command)
            headers[h.FOR_SAGA] = self.saga.name
        message = Outgoing(
            id=command.id,
            type=command.topic,
            body=command.payload,
            source=runtime.endpoint,
            created_at=to_millis(runtime.clock.now()),
            to=self.queue or runtime.endpoint,
            headers=headers,
        )
        await runtime.sender.post(message.envelope())
        now = runtime.clock.now()
        return Receipt(kind=command.kind, worker=command.worker, run_id=command.id, accepted_at=now)


def endpoint_sink(queue: str) -> BusSink:
    """Make a sink that sends each command to this queue, as a message whose type is its topic."""
    return BusSink(check_name("The queue of an endpoint_sink", queue))


def is_id(value: object) -> bool:
    if not isinstance(value, str) or not value.strip():
        return False
    try:
        return len(value.encode()) <= _ID_BYTES
    except UnicodeEncodeError:
        return False


def _check_for(saga: SagaDefinition, command: Command) -> None:
    handled = [step.codec.type for step in saga.steps if step.key_of is not None]
    classes: dict[str, type[Any]] = {type_name(it): it for cls in handled for it in (cls, *descendants(cls))}
    if command.topic not in classes or not (is_id(command.id) and is_id(command.correlation_key)):
        raise CommandError("misconfigured")
    try:
        message_codec(classes[command.topic]).decode(command.payload.encode())
    except InvalidMessageError as error:
        raise CommandError("rejected") from error


@dataclass(frozen=True, slots=True)
class Destination:
    sink: Sink | BusSink
    topics: Mapping[str, Worker[Any]] | None
    retry: RetryPolicy | None
    timeout: timedelta

    def takes(self, command: Command) -> bool:
        if self.topics is None:
            return True
        return command.topic in self.topics and self.topics[command.topic].id == command.worker


class Sinks:
    def __init__(self) -> None:
        self.by_name: dict[str, Destination] = {}

    def add(self, name: str, destination: Destination) -> None:
        what = f"the sink {check_name('The name of a sink', name)}"
        sink, topics = destination.sink, destination.topics
        if name in self.by_name:
            raise ConfigurationError(f"Two sinks are called {name}. Rename one.")
        check_count("The number of sinks", len(self.by_name) + 1, _SINKS)
        if not isinstance(sink, BusSink):
            annotations_of(sink, f"of {what}", ("command",))
            if not is_async(sink):
                raise ConfigurationError(f"The function of {what} is awaited. Make it an `async def`.")
        if topics is not None:
            check_count(f"The number of topics of {what}", len(topics), _TOPICS)
            for topic, worker in topics.items():
                check_name(f"A topic of {what}", topic)
                if not isinstance(worker, Worker):
                    raise ConfigurationError(
                        f"The topic {topic} of {what} leads to {worker!r}. Pass what define_worker gave."
                    )
        check_policy(what, destination.retry)
        if not timedelta(0) < check_duration(f"The timeout of {what}", destination.timeout) <= _LONGEST_CALL:
            raise ConfigurationError(
                f"The timeout of {what} must be above zero, and at most {_LONGEST_CALL.seconds} seconds to "
                "end inside its lease. Have the sink start the work, and not wait for it."
            )
        self.by_name[name] = destination

    def check(self, endpoint: str, sagas: list[SagaDefinition]) -> None:
        if not self.by_name and (names := [saga.name for saga in sagas if "command" in saga.timer_effects]):
            raise ConfigurationError(
                f"The saga {names[0]} has durable worker commands, and endpoint {endpoint!r} has no sink to "
                "hand them to. Add one with bus.command_sink."
            )
        for name, destination in self.by_name.items():
            sink = destination.sink
            if not isinstance(sink, BusSink) or sink.saga is None or sink.queue not in (None, endpoint):
                continue
            if not any(saga is sink.saga for saga in sagas):
                raise ConfigurationError(
                    f"The sink {name} feeds the saga {sink.saga.name}, which is not part of endpoint "
                    f"{endpoint!r}. Include it, or name its endpoint with to=."
                )

"""A handler declares a command with these, and it is checked before its transition is saved."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final, Generic, Literal, TypeAlias, TypeVar
from uuid import UUID

from servicebus.dsl.canonical import BYTES, canonical
from servicebus.dsl.effects import Effect
from servicebus.dsl.rules import Rules
from servicebus.errors import ConfigurationError, InvalidMessageError, TerminalError
from servicebus.formats.record import Fields
from servicebus.messages import limits
from servicebus.messages.checks import check_name
from servicebus.messages.codec import document, message_codec
from servicebus.messages.codec.compiler import is_record
from servicebus.messages.identity import key_text

Schema = TypeVar("Schema")
Kind: TypeAlias = Literal["job", "task"]

SAGA_NAME_BYTES: Final = 100
_EFFECTS: Final = 256


@dataclass(frozen=True, slots=True)
class Worker(Generic[Schema]):
    """`define_worker` gives this."""

    id: str
    schema: type[Schema]


@dataclass(frozen=True, slots=True)
class WorkerEffect(Effect):
    kind: Kind
    worker: Worker[Any]
    payload: str
    """It is canonical JSON."""
    destination: str
    topic: str
    correlation_key: str | None


def define_worker(id: str, schema: type[Schema]) -> Worker[Schema]:
    """Declare a job or task that runs elsewhere. `schema` is its payload's class, such as a message has."""
    return Worker(check_name("A worker's id", id), message_codec(schema).hint)


def worker_job(
    worker: Worker[Schema],
    payload: Schema | dict[str, Any],
    *,
    destination: str,
    topic: str | None = None,
    correlation_key: str | int | UUID | None = None,
) -> Effect:
    """Have the sink called `destination` start this job. `topic` is the schema's wire name, unless given."""
    return _effect("job", worker, payload, destination, topic, correlation_key)


def worker_task(
    worker: Worker[Schema],
    payload: Schema | dict[str, Any],
    *,
    destination: str,
    topic: str | None = None,
    correlation_key: str | int | UUID | None = None,
) -> Effect:
    """This works like `worker_job`, for a sink that tells tasks from jobs."""
    return _effect("task", worker, payload, destination, topic, correlation_key)


def check_transition(
    rules: Rules, handler: str, effects: Sequence[Effect], fields: Fields, *, undoes: bool
) -> None:
    commands = [effect for effect in effects if isinstance(effect, WorkerEffect)]
    if commands and not rules.commands:
        raise TerminalError(
            f"{handler} returned a worker {commands[0].kind}, and the saga {rules.name} has not opted in. "
            "Call .durable_worker_commands() on its builder."
        )
    if commands and undoes:
        raise TerminalError(
            f"{handler} is an undo handler, and returned a worker {commands[0].kind}. Send a message instead."
        )
    if rules.commands:
        advice = "Spread the work over several messages."
        limits.check(f"The list that {handler} returned", len(effects), _EFFECTS, advice, "effects")
        size = sum(len(command.payload.encode()) for command in commands)
        limits.check(f"The sum of {handler}'s payloads", size, BYTES, advice)
        canonical(fields, f"The state of {rules.name}")


def identifier(value: object, what: str) -> str:
    text = key_text(value, what)
    limits.check(what, len(text.encode()), limits.NAME_BYTES, "Use a shorter one, or a hash of it.")
    return text


def _effect(
    kind: Kind, worker: Worker[Any], payload: object, destination: str, topic: str | None, key: object
) -> WorkerEffect:
    if not isinstance(worker, Worker):
        raise TerminalError(f"worker_{kind} was given {worker!r} for a worker. Make one with define_worker.")
    about = f"the {kind} {worker.id}"
    try:
        destination = check_name(f"The destination of {about}", destination)
        topic = check_name(
            f"The topic of {about}", message_codec(worker.schema).name if topic is None else topic
        )
    except ConfigurationError as error:
        raise TerminalError(str(error)) from None  # No retry will mend it.
    return WorkerEffect(
        kind,
        worker,
        _payload(worker.schema, payload, f"The payload of {about}"),
        destination,
        topic,
        None if key is None else identifier(key, f"The correlation_key of {about}"),
    )


def _payload(schema: type[Any], payload: object, what: str) -> str:
    """Give its canonical text, unless the worker would read something else from that."""
    codec = message_codec(schema)
    if type(payload) is schema:
        text = canonical(json.loads(codec.encode(payload)), what)
        place = _difference(payload, codec.decode(text.encode()))
    elif isinstance(payload, dict):
        text = canonical(payload, what)
        read = codec.encode(codec.decode(text.encode()))
        place = _difference(document.parse(text.encode(), what), document.parse(read.encode(), what))
    else:
        raise InvalidMessageError(f"{what} is a {type(payload).__name__}. Pass a {schema.__name__}.")
    if place is None:
        return text
    raise InvalidMessageError(
        f"{what} would change on its way, at {schema.__name__}{place:.200}. Give every field and no other, "
        "each of its declared type, and in a dict under its name on the wire. Pass long numbers as text."
    )


def _difference(given: Any, read: Any) -> str | None:
    """Give the path to the first difference, or None if there is none."""
    if type(given) is type(read):
        given, read = _parts(given), _parts(read)
    if not (type(given) is type(read) is dict):
        return None if given == read and isinstance(given, bool) == isinstance(read, bool) else ""
    for key in given | read:
        place = _difference(given[key], read[key]) if key in given and key in read else ""
        if place is not None:
            return f".{key}{place}"
    return None


def _parts(value: Any) -> Any:
    """A record's own `==` may look at more than its fields, or at less."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if is_record(type(value)):
        return {name: getattr(value, name) for name in message_codec(type(value)).fields}
    return value

"""Asking whether this code would take a message, a timeout or a command. No handler runs."""

from collections.abc import Sequence
from typing import Any

from servicebus.dsl.commands.rows import CODEC, NAME_PREFIX
from servicebus.endpoint.assembly import build_handlers
from servicebus.engine.definition import SagaDefinition
from servicebus.engine.storage import Storage
from servicebus.errors import StoredFormatError, TerminalError, UnhandledMessageError
from servicebus.formats import record
from servicebus.messages import headers as h
from servicebus.messages.codec import MessageCodec, document, message_codec
from servicebus.messages.codec.renames import renames_in
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import SagaAddress
from servicebus.messages.lineage import class_named
from servicebus.messages.outgoing import Outgoing
from servicebus.operations.check.report import Kind, Level
from servicebus.operations.check.site import Site
from servicebus.patterns.aggregator import _Batch
from servicebus.pipeline.matching import Matcher
from servicebus.ports.store import ISagaStore

_READ_THE_OLD_FORM = "Let the class read the old form too: give a new field a default, and keep old types."


class Messages:
    def __init__(self, site: Site) -> None:
        self._site, self._add, session = site, site.found.add, site.session
        self._matcher = Matcher(build_handlers(session, session.runtime), session.telemetry)
        self._untaken: set[tuple[str, str]] = set()
        """The timeouts that have been counted from their sagas' records, by data type and name."""

    def check_timeout_type(self, storage: Storage, name: str, key: str) -> None:
        if self._site.shares(storage.data_type):
            return  # Only the timeout's row says which endpoint it is for.
        if not any(it.kind == "timeout" and it.codec.name == name for it in storage.definition.steps):
            self._untaken.add((storage.data_type, name))
            self._no_timeout_handler(storage.data_type, name, key)

    def _no_timeout_handler(self, data_type: str, name: str, key: str) -> None:
        remedy = (
            f"Keep its handler until none is pending. If the class was renamed, put @message({name!r}) on it."
        )
        if name.startswith("ServiceBus."):
            remedy = (
                "Keep the saga's timeout, or the scatter's on_gather under its name, until none is pending."
            )
        self._add(
            "break", "timeout", data_type, key, f"No handler takes the pending timeout {name!r}.", remedy
        )

    async def check_timeout(self, envelope: Envelope, saga: SagaAddress) -> None:
        name, storage = envelope.type_name or "", self._site.included[saga.data_type]
        if (saga.data_type, name) in self._untaken:
            return
        steps = (it for it in storage.definition.steps if it.kind == "timeout" and it.codec.name == name)
        if (step := next(steps, None)) is not None and _fits(step.codec, envelope):
            return
        if not await is_live(
            storage.store, saga.data_type, saga.key, envelope.text(h.TICK_OF) or envelope.message_id
        ):
            return
        if step is None:
            self._no_timeout_handler(saga.data_type, name, saga.key)
        else:
            self._read(step.codec, envelope, "timeout", saga.data_type, saga.key, "break")

    async def check(self, envelope: Envelope, subject: str, *, published: bool = False) -> None:
        site, name = self._site, envelope.type_name
        if h.UNDELIVERED in envelope.headers or h.STREAM_ID in envelope.headers:
            return  # The first is on its way elsewhere, and a stream does not outlive its worker.
        timeout = SagaAddress.parse(envelope.text(h.SAGA_TIMEOUT))
        if timeout is not None and timeout.data_type in site.included:
            await self.check_timeout(envelope, timeout)
            return
        saga = timeout or SagaAddress.parse(envelope.text(h.RESPONSE_ID))
        example = saga.key if saga else envelope.message_id
        try:
            handlers = self._matcher.handlers_for(envelope, published=published)
        except (UnhandledMessageError, TerminalError) as error:
            moved = saga and saga.data_type not in site.included and site.taken_by(saga.data_type)
            if not moved and name not in site.forwarded:
                remedy = (
                    "Keep the old handler until these have been handled, or the class's name with @message."
                )
                self._add("break", "message", subject, example, str(error), remedy, like=("untaken", name))
            return
        if not handlers:
            return
        # Another service's message may well have fields that are not ours, and lack some that are.
        level: Level = "break" if envelope.text(h.SOURCE) == site.name else "warning"
        message = self._read(
            self._matcher.reader(envelope, handlers), envelope, "message", subject, example, level
        )
        if isinstance(message, _Batch):
            for definition in site.session.registry.sagas:
                if any(step.codec.name == name for step in definition.steps):
                    self.check_batch(definition, message.messages, subject, example)

    def check_batch(
        self, aggregator: SagaDefinition, messages: Sequence[tuple[str, str]], subject: str, key: str | None
    ) -> None:
        for name, body in messages:
            codec: MessageCodec[Any] = message_codec(class_named(name, aggregator.steps[0].codec.hint))
            self._read(codec, Envelope(body.encode(), {}), "message", subject, key, "break")

    def check_command(self, effect: Outgoing, subject: str, key: str) -> None:
        registry = self._site.session.registry
        try:
            command = CODEC.decode(effect.body.encode())
        except TerminalError as error:
            self._add(
                "warning", "unread", subject, key, str(error), "Mend the command's row.", like="command"
            )
            return
        name, worker = command.destination, command.name.removeprefix(NAME_PREFIX).partition(":")[2]
        if (sink := registry.sinks.by_name.get(name)) is None:
            text, keep = f"Pending commands go to the sink {name!r}, which is gone.", "that bus.command_sink"
        elif sink.topics is not None and getattr(sink.topics.get(command.topic), "id", None) != worker:
            text = f"The sink {name!r} does not take the topic {command.topic!r} for the worker {worker!r}."
            keep = "that pair in its topics"
        elif not any("command" in saga.timer_effects for saga in registry.sagas):
            text, keep = "Nothing would hand the pending commands to their sink.", "durable_worker_commands()"
        else:
            return
        self._add("break", "command", subject, key, text, f"Keep {keep} until they have been handed over.")

    def _read(
        self,
        codec: MessageCodec[Any],
        envelope: Envelope,
        kind: Kind,
        subject: str,
        example: str | None,
        level_of_rename: Level,
    ) -> object:
        try:
            message = codec.decode(envelope.body, envelope.headers)
        except TerminalError as error:
            text = f"The {kind} {codec.name!r} does not fit its class. {error}"
            self._add("break", kind, subject, example, text, _READ_THE_OLD_FORM, like=("unfit", codec.name))
            return None
        for rename in renames_in(codec, document.parse(envelope.body, codec.name)):
            remedy = f"If it was renamed, go on declaring the old field until no such {kind} is left."
            self._add(level_of_rename, "field", subject, example, f"The {kind} {rename}", remedy)
        return message


def _fits(codec: MessageCodec[Any], envelope: Envelope) -> bool:
    try:
        codec.decode(envelope.body, envelope.headers)
    except TerminalError:
        return False
    return not renames_in(codec, document.parse(envelope.body, codec.name))


async def is_live(store: ISagaStore, data_type: str, key: str, id: str | None) -> bool:
    """The row of a cancelled timeout may stay until it is due."""
    if (saga := await store.find_by_correlation_id(data_type, key)) is None:
        return False
    try:
        _, kept = record.split(data_type, saga.data)
    except StoredFormatError:
        return True
    return kept is not None and any(it.id == id for it in kept.timeouts)

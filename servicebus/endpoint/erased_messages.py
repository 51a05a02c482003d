"""Telling which parked and waiting messages belong to a saga that is being erased."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Literal

from servicebus.endpoint.predecessors import has_included, retired_into
from servicebus.engine.erasure import Remains
from servicebus.engine.inbox import SagaInbox
from servicebus.engine.runner import SagaRunner
from servicebus.errors import ServiceBusError
from servicebus.formats.erasure import link_digest
from servicebus.formats.history import Entry
from servicebus.formats.notices import Stamp
from servicebus.messages import headers as h
from servicebus.messages.codec import message_codec
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import SagaAddress
from servicebus.patterns.aggregator import batched_in
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.matching import Matcher
from servicebus.pipeline.poison import PoisonedMessage
from servicebus.pipeline.runtime import Runtime
from servicebus.pipeline.shared_store import SharedStore
from servicebus.ports.clock import from_millis
from servicebus.workflows.core.protocol import Command, Result

_ADDRESSES = (h.SAGA_TIMEOUT, h.RESPONSE_ID, h.REQUEST_ID, h.TOLD)
_Whose = Literal["own", "former", "other"]


class OwnMessages:
    def __init__(
        self,
        remains: Remains,
        runner: SagaRunner,
        runtime: Runtime,
        shared: SharedStore | None,
        all_handlers: Collection[str],
        *,
        only_earlier: bool,
    ) -> None:
        """With `only_earlier`, a message that has only the key counts if it was sent before the erasure."""
        self.unsure = 0
        """How many have the key somewhere in them, and may or may not be for this saga."""
        self._shared = shared
        self._all_handlers = all_handlers
        self._queues: dict[str | None, _Whose] = {runtime.endpoint: "own", None: "other"}
        self._remains = remains
        self._erasure = remains.erasure
        self._sent = set(remains.erasure.sent)
        self._storage = runner.storage
        self._endpoint = runtime.endpoint
        self._only_earlier = only_earlier
        steps = runner.storage.definition.steps
        self._handlers = {step.name for step in steps}
        self._matcher = Matcher([SagaInbox(step, runner, runtime) for step in steps], runtime.telemetry)

    async def has(self, envelope: Envelope, queue: str | None) -> bool:
        """`queue` is where the message was to be handled."""
        stamp = Stamp.on(envelope)
        for text in (*map(envelope.text, _ADDRESSES), stamp.address if stamp else None):
            address = SagaAddress.parse(text)
            if address and address[1:] == (self._storage.data_type, self._erasure.key):
                return await self._remains.has_instance(address.instance)
        if envelope.message_id in self._sent:
            return True
        if self._only_earlier and not self._is_earlier(envelope):
            return False
        if self._names_it_as_sender(envelope):
            return True
        if queue is not None and queue not in self._queues:
            self._queues[queue] = await self._whose(queue)
        if self._queues[queue] == "former":
            return self._failed_in_it(envelope)
        return self._queues[queue] == "own" and self._is_for_it(envelope)

    def has_entry(self, entry: Entry) -> bool:
        headers = entry.headers | {h.TYPE_NAME: entry.type, h.MESSAGE_ID: entry.id}
        return self._leads_to_key(Envelope((entry.body or "").encode(), headers)) is True

    async def _whose(self, queue: str) -> _Whose:
        """A former home of the saga is another service now, with handlers of its own."""
        shared, data_type = self._shared, self._storage.data_type
        if shared and queue in await retired_into(shared, self._endpoint):
            return "own"
        named_it = data_type.rpartition(".")[0] == queue
        return "former" if named_it or (shared and await has_included(shared, queue, data_type)) else "other"

    def _failed_in_it(self, envelope: Envelope) -> bool:
        parked, key = PoisonedMessage(envelope), self._erasure.key
        if parked.handler in self._handlers and parked.saga_key == key:
            return True
        if parked.saga_key in (None, key) and (found := self._leads_to_key(envelope)) is not False:
            self.unsure += found or key == envelope.text(h.CORRELATION_KEY) or key.encode() in envelope.body
        return False

    def _is_earlier(self, envelope: Envelope) -> bool:
        with suppress(ValueError, TypeError):
            return datetime.fromisoformat(envelope.text(h.TIME_SENT) or "") <= from_millis(self._erasure.at)
        return False

    def _names_it_as_sender(self, envelope: Envelope) -> bool:
        definition, key = self._storage.definition, self._erasure.key
        if envelope.text(h.SAGA_LINK) == self._storage.data_type:
            return envelope.text(h.FAILED_SAGA_KEY) == key
        # A workflow and its gates put no address on what they send each other.
        with suppress(ServiceBusError):
            if definition.style.description.plans and envelope.type_name == message_codec(Command).name:
                it = message_codec(Command).decode(envelope.body).identity
                return (it.workflow, it.business_key) == (definition.name, key)
            if envelope.type_name == message_codec(Result).name:
                it = message_codec(Result).decode(envelope.body).identity
                return (f"{it.workflow}:v{it.version}:{it.step}", it.business_key) == (definition.name, key)
        return False

    def _is_for_it(self, envelope: Envelope) -> bool:
        parked, key = PoisonedMessage(envelope), self._erasure.key
        if parked.handler is not None:
            if parked.handler not in self._all_handlers:  # It has been renamed, or is gone.
                return parked.saga_key == key and self._leads_to_key(envelope) is True
            if parked.handler not in self._handlers:
                return False  # Another handler still needs it.
            if parked.saga_key == key:
                return True
        if (found := self._leads_to_key(envelope)) is None:
            found = envelope.text(h.CORRELATION_KEY) == key
            self.unsure += not found and key.encode() in envelope.body
        return found

    def _leads_to_key(self, envelope: Envelope) -> bool | None:
        """Give None if the message is of a type that the saga takes, and its key cannot be read."""
        try:
            return any(self._matches(envelope))
        except Exception:  # The user's own function may find the key.
            return None

    def _matches(self, envelope: Envelope) -> Iterator[bool]:
        for inbox in (inboxes := self._matcher.yet_to_take(envelope)):
            assert isinstance(inbox, SagaInbox)
            step = inbox.step
            if (address := inbox.address_on(envelope)) is not None:
                yield address.key == self._erasure.key
            elif step.key_of is not None:
                reader = self._matcher.reader(envelope, inboxes)
                key = step.key_of(incoming := Incoming(envelope, "", step.codec, reader=reader))
                if step.linked_by is not None:
                    yield link_digest(step.linked_by, key) in self._erasure.links
                else:
                    yield key == self._erasure.key
                for gathered in batched_in(incoming.peek()):
                    yield from self._matches(gathered)

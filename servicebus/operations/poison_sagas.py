"""Which sagas a parked message has to do with, as far as the message itself tells."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal, TypeAlias

import msgspec

from servicebus.engine.definition import Step
from servicebus.formats.notices import Stamp
from servicebus.messages import headers as h
from servicebus.messages.codec import document
from servicebus.messages.codec.shape import fold_key
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import SagaAddress
from servicebus.operations.definitions import RegisteredSaga
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.poison import PoisonedMessage

Relation: TypeAlias = Literal["failed_in", "addressed_to", "sent_by", "names_key"]


class RelatedSaga(msgspec.Struct, frozen=True):
    """`names_key` is a match by key alone: the body has the key where this type of saga looks for it.

    Only `addressed_to` and `sent_by` know the `instance`, which tells apart the sagas that have had one key.
    """

    saga: str
    key: str
    relation: Relation
    instance: str | None = None


class SagaFinder:
    """Without the sagas' code, a finder has only the addresses in the headers to go by."""

    def __init__(self, sagas: Iterable[RegisteredSaga] = ()) -> None:
        self._by_handler: dict[tuple[str | None, str | None], str] = {}
        self._takers: dict[tuple[str | None, str | None], list[tuple[str, Step]]] = {}
        self._starters: dict[str | None, list[tuple[str, Step]]] = {}
        for saga in sagas:
            endpoint, data_type = saga.bus.name, saga.data_type
            for step in saga.definition.steps:
                self._by_handler.setdefault((endpoint, step.name), data_type)
                if step.key_of is not None and step.linked_by is None and not saga.style.internal:
                    self._takers.setdefault((endpoint, step.codec.name), []).append((data_type, step))
                    if step.when_missing == "start":
                        self._starters.setdefault(endpoint, []).append((data_type, step))

    def handled_by(self, queue: str | None, handler: str | None) -> str | None:
        return self._by_handler.get((queue, handler))

    def related_to(self, envelope: Envelope) -> tuple[RelatedSaga, ...]:
        """Give each saga once, by the surest sign of it."""
        found: dict[str, RelatedSaga] = {}
        for it in _addresses(envelope):
            found.setdefault(it.saga, it)
        parked = PoisonedMessage(envelope)
        if (saga := self.handled_by(parked.queue, parked.handler)) and (key := parked.saga_key):
            known = found.get(saga)
            found[saga] = RelatedSaga(
                saga, key, "failed_in", known.instance if known and known.key == key else None
            )
        takers = [] if parked.handler and not saga else self._takers.get((parked.queue, parked.type_name), [])
        sent = any(it.relation == "sent_by" for it in found.values())
        senders = [] if sent or saga else self._starters.get(envelope.text(h.SOURCE), [])
        for data_type, step in (*(it for it in takers if saga in (None, it[0])), *senders):
            if data_type not in found and (key := _key_named(step, envelope)):
                found[data_type] = RelatedSaga(data_type, key, "names_key")
        return tuple(found.values())


def _addresses(envelope: Envelope) -> Iterator[RelatedSaga]:
    stamp = Stamp.on(envelope) if h.ON_FAILURE in envelope.headers else None
    texts: tuple[tuple[Relation, str | None], ...] = (
        ("addressed_to", envelope.text(h.SAGA_TIMEOUT)),
        ("addressed_to", envelope.text(h.RESPONSE_ID)),
        ("sent_by", envelope.text(h.REQUEST_ID)),
        ("sent_by", stamp.address if stamp else None),
    )
    for relation, text in texts:
        if address := SagaAddress.parse(text):
            yield RelatedSaga(address.data_type, address.key, relation, address.instance)


def _key_named(step: Step, envelope: Envelope) -> str | None:
    """Find the key as the saga would, or else in the bare JSON, where other fields need not be readable."""
    assert step.key_of is not None
    # The function that finds a key may be the user's, and may raise anything.
    if step.codec.name == envelope.type_name:
        with suppress(Exception):
            return step.key_of(Incoming(envelope, "", step.codec))
    with suppress(Exception):
        fields = _Fields(document.parse(envelope.body, "The body"))
        return step.key_of(Incoming(envelope, "", step.codec, untouched=fields))
    return None


class _Fields:
    """A JSON object that stands in for a message."""

    def __init__(self, plain: dict[str, Any]) -> None:
        self.__plain = plain

    def __getattr__(self, name: str) -> Any:
        values = [value for key, value in self.__plain.items() if fold_key(key) == fold_key(name)]
        if len(values) != 1:
            raise AttributeError(name)
        return _Fields(values[0]) if isinstance(values[0], dict) else values[0]

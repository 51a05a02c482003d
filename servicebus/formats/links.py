"""The stored form of a second key, while it is an effect in its saga's record."""

from dataclasses import dataclass
from typing import Final

from servicebus.formats.record import Bookkeeping
from servicebus.messages import headers as h
from servicebus.messages.codec import message_codec
from servicebus.messages.identity import effect_id
from servicebus.messages.names import message
from servicebus.messages.outgoing import Outgoing


@message("ServiceBus.Link")
@dataclass(frozen=True)
class Link:
    """The body of a link effect, and of the message that stands for a refused one in the poison queue."""

    name: str
    value: str
    saga: str
    key: str
    instance: str


CODEC: Final = message_codec(Link)


def link_effect(link: Link, endpoint: str, now: int, *, undo: bool = False) -> Outgoing:
    return Outgoing(
        id=effect_id(link.saga, link.key, link.instance, link.name, link.value, int(undo)),
        type=CODEC.name,
        body=CODEC.encode(link),
        source=endpoint,
        created_at=now,
        to=endpoint,
        headers={h.SAGA_LINK: link.saga},
        kind="unlink" if undo else "link",
    )


def link_of(effect: Outgoing) -> Link:
    return CODEC.decode(effect.body.encode())


def links_of(data_type: str, key: str, bookkeeping: Bookkeeping) -> list[Link]:
    return [Link(name, value, data_type, key, bookkeeping.instance) for name, value in bookkeeping.links]

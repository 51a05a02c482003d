"""The stored form of a scatter: an entry in its saga's notes, and pages for what does not fit there."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Final, TypeAlias

import msgspec

from servicebus.formats.record import Fields
from servicebus.messages.codec import MessageCodec, message_codec
from servicebus.messages.identity import effect_id
from servicebus.messages.names import message, renamed
from servicebus.messages.outgoing import Outgoing

SCATTERS: Final = "scatters"
"""The note that holds an instance's open scatters, by their ids."""


class Item(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """A request, or its answer: a reply or a failure notice. It is stored as JSON text."""

    place: int
    message: Outgoing
    changed_body: str | None = None
    """What incoming middleware made of a reply, if it changed it."""


class Items(msgspec.Struct, rename="camel", omit_defaults=True):
    """A list that only grows, and that keeps no more than one page of itself in the record."""

    pages: str = ""
    """It has `<id>:<number of items>` and a space for each. A list would slow each save."""
    rest: list[str] = []
    rest_bytes: int = 0
    bytes: int = 0

    def page_ids(self) -> list[str]:
        return [page.partition(":")[0] for page in self.pages.split()]

    def count_from(self, page: int) -> int:
        """Count the items in this page and those behind it."""
        return sum(int(it.partition(":")[2]) for it in self.pages.split()[page:])


class RequestType(msgspec.Struct, frozen=True):
    """Where a request's class was."""

    module: str
    path: str


class Scatter(msgspec.Struct, kw_only=True, rename="camel", omit_defaults=True):
    name: str
    count: int = 0
    requests: Items
    answers: Items
    unanswered: int = 0
    answered: str = ""
    """A bit for each request, four to a hex digit, lowest first."""
    sent_pages: int = 0
    gather_timeout: str = ""
    send_timeout: str = ""
    """The ids of its two timeouts."""
    headers: dict[str, str] = {}
    """Those that outgoing middleware and the trace gave its first timeout. Later ones have them too."""
    types: dict[str, RequestType] = {}
    """The types of its requests, by wire name."""

    def has_answer(self, place: int) -> bool:
        return bool(int(self.answered[place // 4], 16) >> place % 4 & 1)

    def set_answered(self, place: int) -> None:
        at = place // 4
        digit = int(self.answered[at], 16) | 1 << place % 4
        self.answered = f"{self.answered[:at]}{digit:x}{self.answered[at + 1 :]}"
        self.unanswered -= 1


def returned_id(address: str, first_id: str) -> str:
    """Give the id under which an answer comes again, if its scatter is abandoned."""
    return effect_id("returned", address, first_id)


def scatter_in(notes: Fields, id: str) -> Scatter | None:
    """Give a copy."""
    stored = notes.get(SCATTERS, {}).get(id)
    return None if stored is None else msgspec.convert(stored, Scatter)


def scatters_in(notes: Fields) -> dict[str, Scatter]:
    return msgspec.convert(notes.get(SCATTERS, {}), dict[str, Scatter])


def with_scatter(notes: Fields, id: str, scatter: Scatter | None) -> Fields:
    """Give new notes, in which the scatter is added, replaced or, for None, left out."""
    others = {other: stored for other, stored in notes.get(SCATTERS, {}).items() if other != id}
    return notes | {SCATTERS: others if scatter is None else others | {id: msgspec.to_builtins(scatter)}}


read_item: Final = msgspec.json.Decoder(Item).decode


def write_item(item: Item) -> str:
    return msgspec.json.encode(item).decode()


@dataclass
class _Gather:
    scatter: str


Gather: TypeAlias = _Gather
"""The timeout that runs a scatter's handler. It falls due at the deadline, or with the last answer."""


@cache
def gather_codec(name: str) -> MessageCodec[Any]:
    return message_codec(renamed(Gather, f"ServiceBus.Gathered[{name}]"))


@message("ServiceBus.Scatter.SendRequests")
@dataclass(frozen=True)
class SendRequests:
    """The timeout that sends the next batch of a scatter's requests."""

    scatter: str


@message("ServiceBus.Scatter.ReturnAnswers")
@dataclass(frozen=True)
class ReturnAnswers:
    """Puts a page of answers back in the queue, since their saga ended before it had gathered them.

    The page's id is in a header: it is random, and a replay compares bodies.
    """

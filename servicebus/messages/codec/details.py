"""Details are what JSON leaves out of a value: a time's zone, and which fields of a model were not set.

Shapes attach a detail to the JSON text or object that they write, and look for one on what they read.
Details are kept apart from the JSON, and each is tied to what it describes, so a stale one is ignored.
"""

import hashlib
from collections.abc import Iterator
from contextvars import ContextVar
from functools import lru_cache
from itertools import groupby
from typing import Any, Final, TypeAlias
from zoneinfo import ZoneInfo

import msgspec

from servicebus.logs import get_logger
from servicebus.messages import limits

Detail: TypeAlias = str | tuple[str, ...] | None
"""The name of a text's zone, or the keys of an object that were not set."""
Details: TypeAlias = dict[int, tuple[Any, Detail]]
"""Each node and its detail, by the node's `id`. Holding the node keeps that from being reused."""
_Entries: TypeAlias = list[tuple[str, Detail]]

FIELD: Final = "servicebus:details"
"""Where a state's details are among its fields, between a load and a save. No class can have this field."""

current: ContextVar[Details | None] = ContextVar("servicebus_details", default=None)
log = get_logger(__name__)
_read_header = msgspec.json.Decoder(tuple[str, list[tuple[Detail, list[int | tuple[int, int]]]]]).decode


def attach(node: Any, detail: Detail) -> None:
    if (details := current.get()) is not None:
        details[id(node)] = node, detail


def detail_of(node: Any) -> Any:
    details = current.get()
    return details[id(node)][1] if details and id(node) in details else None


@lru_cache(maxsize=1024)
def zone_named(name: str) -> ZoneInfo | None:
    try:
        return ZoneInfo(name)
    except Exception:  # The name may be anything, and so may the file that it leads to.
        log.warning("A time's zone is unknown here, so it has a fixed offset. Update tzdata", zone=name[:80])
        return None


def to_header(plain: Any, body: bytes, what: str) -> str | None:
    """Give the current details by their places in the body. Even steps, as in a list, are counted."""
    places: dict[Detail, list[int]] = {}
    for place, node in enumerate(_nodes(plain)):
        if detail := detail_of(node):
            places.setdefault(detail, []).append(place)
    entries = []
    for detail, found in places.items():
        steps = groupby(place - before for before, place in zip([0, *found], found, strict=False))
        runs = [(step, len(list(same))) for step, same in steps]
        entries.append((detail, [step if count == 1 else (step, count) for step, count in runs]))
    header = msgspec.json.encode((_digest(body), entries))
    return header.decode() if entries and _fits(header, limits.MESSAGE_DETAIL_BYTES, what) else None


def from_header(plain: Any, body: bytes, header: Any) -> Any:
    """Give a copy with its details attached, if the header is sound and was made for this body."""
    try:
        digest, entries = _read_header(header)
    except (msgspec.DecodeError, UnicodeError, TypeError):
        return plain
    if digest != _digest(body):
        return plain
    nodes = list(_nodes(copy := _copy(plain)))
    found: dict[int, Detail] = {}
    for detail, runs in entries:
        place = 0
        for step, count in ((run, 1) if isinstance(run, int) else run for run in runs):
            for _ in range(count):
                if not 0 <= (place := place + step) < len(nodes) or place in found:
                    return plain
                found[place] = detail
    for place, detail in found.items():
        _attach_if_apt(nodes[place], detail)
    return copy


def to_state(fields: dict[str, Any], earlier: Any, what: str) -> dict[str, Any]:
    """Add the current details by their content, which stays when other code renames or moves it."""
    details = current.get() or {}
    kinds = {type(node) for node, _ in details.values()}
    if not kinds:
        return fields
    # A zone that this machine lacks is kept for the machines that have it.
    lacking = {text: it for text, it in _entries(earlier) if type(it) is str and zone_named(it) is None}
    entries: _Entries = []
    for content, nodes in _by_content(fields, kinds).items():
        found = [detail_of(node) or lacking.get(content) for node in nodes]
        if any(found):
            entries += [(content, detail) for detail in (found[:1] if len(set(found)) == 1 else found)]
    if entries and _fits(text := msgspec.json.encode(entries), limits.STATE_DETAIL_BYTES, what):
        return fields | {FIELD: msgspec.json.decode(text)}
    return fields


def from_state(fields: dict[str, Any]) -> dict[str, Any]:
    """Give a copy with its details attached."""
    copy: dict[str, Any] = _copy(without(fields))
    stored: dict[str, list[Detail]] = {}
    for content, detail in _entries(fields[FIELD]):
        stored.setdefault(content, []).append(detail)
    kinds = {str if type(it) is str else dict for found in stored.values() for it in found if it}
    for content, nodes in _by_content(copy, kinds).items():
        found = stored.get(content, [])
        # Equal values with different details go by their order, unless other code has changed their number.
        found = found[:1] * len(nodes) if len(set(found)) == 1 else found
        if len(found) == len(nodes):
            for node, detail in zip(nodes, found, strict=True):
                _attach_if_apt(node, detail)
    return copy


def without(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != FIELD} if FIELD in fields else fields


def _entries(stored: Any) -> _Entries:
    try:
        return msgspec.convert(stored or [], _Entries)
    except msgspec.ValidationError:
        return []


def _attach_if_apt(node: Any, detail: Detail) -> None:
    if detail and (type(node) is str) == (type(detail) is str):
        attach(node, detail)


def _by_content(fields: dict[str, Any], kinds: set[Any]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for node in _nodes(fields, sort=True):
        if type(node) in kinds and node is not fields:
            content = node if type(node) is str else _digest(msgspec.json.encode(node, order="sorted"))
            found.setdefault(content, []).append(node)
    return found


def _nodes(plain: Any, *, sort: bool = False) -> Iterator[Any]:
    """Give each object, key and text, in the order in which they are written or else sorted by key."""
    stack = [plain]
    while stack:
        node = stack.pop()
        if type(node) is list:
            stack += reversed(node)
        elif type(node) is str:
            yield node
        elif type(node) is dict:
            yield node
            for key in sorted(node, reverse=True) if sort else reversed(node):
                stack += node[key], key


def _copy(node: Any) -> Any:
    """Parsers and stores may use one object for equal texts, and each needs an `id` of its own."""
    if type(node) is dict:
        return {_copy(key): _copy(item) for key, item in node.items()}
    if type(node) is list:
        return list(map(_copy, node))
    return f" {node}"[1:] if type(node) is str else node


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def _fits(text: bytes, limit: int, what: str) -> bool:
    if len(text) > limit:
        log.warning(
            "Too many zones and unset fields to keep, so times will have fixed offsets and every field "
            "will count as set. Split the data",
            data=what,
            bytes=len(text),
            limit=limit,
        )
    return len(text) <= limit

"""What a person means by the text in a search box: a key, the start of one, or a second key."""

from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

import msgspec

from servicebus.formats import record
from servicebus.operations.connections import Connections
from servicebus.operations.definitions import RegisteredSaga
from servicebus.operations.sagas import listing_of
from servicebus.ports.store import ListedSaga, SagaKey


class SecondKey(msgspec.Struct, frozen=True):
    """The text is this saga's second key of that `name`."""

    name: str
    saga: str
    key: str


class Meant(NamedTuple):
    prefix: str
    named: list[ListedSaga]
    """The sagas whose whole key it is, and then those whose second key it is."""
    second_keys: list[SecondKey]


async def meant_by(connections: Connections, sagas: Sequence[RegisteredSaga], typed: str) -> Meant:
    """Space around a pasted key is dropped, unless some key really has it."""
    text, named, linked, second_keys, begins = typed, {}, {}, [], False
    for text in dict.fromkeys([typed, typed.strip()]):
        for saga in sagas if text else ():
            async with connections.opened(saga.store):
                if (row := await row_of(saga, text)) is not None:
                    named[row.key] = row
                async for name, row in _linked(saga, text):
                    linked[row.key] = row
                    second_keys.append(SecondKey(name, *row.key))
                begins = begins or (text != text.strip() and bool(await with_prefix(saga, text, 1)))
        if named or linked or begins:
            break
    return Meant(text, list((named | linked).values()), second_keys)


async def row_of(saga: RegisteredSaga, key: str) -> ListedSaga | None:
    found = await saga.store.find_by_correlation_id(saga.data_type, key)
    return None if found is None else ListedSaga(SagaKey(saga.data_type, key), found.data)


async def with_prefix(saga: RegisteredSaga, prefix: str, limit: int) -> list[ListedSaga]:
    """List the rows in key order, without the one whose key is just the prefix."""
    after = SagaKey(saga.data_type, prefix)
    rows = await listing_of(saga.store).list_sagas(data_type=saga.data_type, after=after, limit=limit)
    return [row for row in rows if row.key.correlation_id.startswith(prefix)]


async def _linked(saga: RegisteredSaga, value: str) -> AsyncIterator[tuple[str, ListedSaga]]:
    # No definition lists the names, since a handler may link any. Each is a data type, so skip along those.
    start = record.side_type("link", f"{saga.data_type}:")
    after = SagaKey(start, "")
    while rows := await listing_of(saga.store).list_sagas(after=after, limit=1):
        if not (data_type := rows[0].key.data_type).startswith(start):
            return
        name, after = data_type.removeprefix(start), SagaKey(f"{data_type}\0", "")
        link = await saga.store.find_by_correlation_id(data_type, value)
        row = link and await row_of(saga, link.data["key"])
        # A link can outlast its saga, whose key another may have taken since.
        if row and [name, value] in map(list, record.bookkeeping_of(row.data).get("links", ())):
            yield name, row

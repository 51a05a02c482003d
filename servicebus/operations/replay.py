"""Replaying a stored saga that an operator has named."""

from typing import Any

import msgspec

from servicebus.bus import view_of
from servicebus.errors import UsageError
from servicebus.formats.erasure import is_erased
from servicebus.operations.definitions import RegisteredSaga


class Departure(msgspec.Struct, frozen=True):
    version: int
    message_type: str
    what: str
    recorded: Any
    replayed: Any
    text: str


class Replayed(msgspec.Struct, frozen=True):
    saga: str
    key: str
    transitions: int
    difference: Departure | None


async def replay_stored(saga: RegisteredSaga, key: str) -> Replayed:
    """Replay the key's last instance."""
    async with saga.bus:
        sagas = view_of(saga.bus).session().sagas
        if not (history := await sagas.history(saga.definition, key, None)):
            row = await saga.store.find_by_correlation_id(saga.data_type, key)
            if row and is_erased(row.data):
                raise UsageError(f"{saga.data_type} {key!r} was erased, so there is nothing to replay.")
            raise UsageError(f"{saga.data_type} {key!r} has no history to replay. Turn its history on.")
        it = await sagas.replay(saga.definition, history)
    found = None
    if it is not None:
        found = Departure(it.entry.version, it.entry.message_type, it.what, it.recorded, it.replayed, str(it))
    return Replayed(saga.data_type, key, history[-1].version, found)

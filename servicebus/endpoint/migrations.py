"""Two side rows keep workers and `servicebus migrate` out of each other's way. Their keys are endpoints."""

from contextlib import suppress
from typing import Final

from servicebus.errors import ConcurrencyError, ConfigurationError, DuplicateSagaError
from servicebus.formats.record import KEY, side_type
from servicebus.pipeline.shared_store import SharedStore

UNFINISHED: Final = side_type("migrations", "unfinished")
"""The target has this row, which names the `source`, until the copy has been verified."""
PAUSED_WORKERS: Final = side_type("workers", "paused")
"""The broker cannot see a paused worker, which has no consumer. So it keeps saving this empty row."""


async def refuse_half_copied(store: SharedStore, endpoint: str) -> None:
    if found := await store.rows.find_by_correlation_id(UNFINISHED, endpoint):
        source = found.data.get("source")
        raise ConfigurationError(
            f"{store.rows!r} has only a part of the data of {endpoint!r}: the migration from {source} has "
            "not finished. Run the same `servicebus migrate` again, or go back to that store, which is whole."
        )


async def show_life(store: SharedStore, endpoint: str) -> None:
    found = await store.rows.find_by_correlation_id(PAUSED_WORKERS, endpoint)
    # A worker that wins the race has said the same.
    with suppress(ConcurrencyError, DuplicateSagaError):
        if found is None:
            await store.rows.insert(PAUSED_WORKERS, {KEY: endpoint})
        else:
            await store.rows.update(PAUSED_WORKERS, {KEY: endpoint}, found.concurrency_token)

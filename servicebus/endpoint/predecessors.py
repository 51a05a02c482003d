"""The endpoints' rows, and what they say of the endpoints that came before one."""

from contextlib import suppress

import msgspec

from servicebus.engine.paging import rows_of
from servicebus.formats.endpoints import ENDPOINTS, EndpointState
from servicebus.pipeline.shared_store import SharedRow, SharedStore


def endpoint_row(store: SharedStore, endpoint: str) -> SharedRow[EndpointState]:
    return SharedRow(store, ENDPOINTS, endpoint, EndpointState)


async def read_endpoints(store: SharedStore) -> dict[str, EndpointState]:
    """A damaged row is left out."""
    found: dict[str, EndpointState] = {}
    async for row in rows_of(store.rows, ENDPOINTS):
        with suppress(msgspec.ValidationError):
            found[row.key.correlation_id] = msgspec.convert(row.data, EndpointState)
    return found


async def retired_into(store: SharedStore, endpoint: str) -> list[str]:
    """Give its forwarding addresses. One that has a row again has been started again, and is left out."""
    names = (await endpoint_row(store, endpoint).read()).forwarded_from
    return [name for name in names if await endpoint_row(store, name).read() == EndpointState()]


async def has_included(store: SharedStore, endpoint: str, data_type: str) -> bool:
    row = await endpoint_row(store, endpoint).read()
    return data_type in row.sagas or data_type in row.had

"""What the endpoints' rows say of those that came before an endpoint."""

from servicebus.formats.endpoints import ENDPOINTS, EndpointState
from servicebus.pipeline.shared_store import SharedRow, SharedStore


async def retired_into(store: SharedStore, endpoint: str) -> list[str]:
    """Give its forwarding addresses. One that has a row again has been started again, and is left out."""
    names = (await _row_of(store, endpoint)).forwarded_from
    return [name for name in names if await _row_of(store, name) == EndpointState()]


async def has_included(store: SharedStore, endpoint: str, data_type: str) -> bool:
    row = await _row_of(store, endpoint)
    return data_type in row.sagas or data_type in row.had


async def _row_of(store: SharedStore, endpoint: str) -> EndpointState:
    return await SharedRow(store, ENDPOINTS, endpoint, EndpointState).read()

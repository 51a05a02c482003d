"""Each endpoint has a row in its shared store, so that others can tell where a saga is now."""

from typing import Final

import msgspec

from servicebus.formats.record import side_type

ENDPOINTS: Final = side_type("endpoints", "known")
"""The data type of those rows, whose keys are the endpoints' names."""


class IncludedSaga(msgspec.Struct, frozen=True):
    name: str
    types: list[str]
    """The wire names of the messages that it takes."""


class EndpointState(msgspec.Struct, rename="camel", omit_defaults=True):
    """The first three fields describe the code of the worker that started last."""

    subscriptions: list[str] = []
    sagas: dict[str, IncludedSaga] = {}
    """By data type."""
    changed_at: int = 0
    had: list[str] = []
    """The data types that it once included, and no longer does."""
    gathered: list[str] = []
    """The data types whose timers it has looked for under all other endpoints."""
    took_over_from: list[str] = []
    """The endpoints under which it found some."""
    forwarded_from: list[str] = []
    """The endpoints that were retired into it. Its workers take what arrives in their queues."""

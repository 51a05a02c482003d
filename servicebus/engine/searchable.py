"""The fields of a saga's state that its store indexes."""

from collections.abc import Sequence
from typing import Any

from servicebus.messages.codec import StateCodec


def searchable_fields(saga: str, names: Sequence[str], codec: StateCodec[Any] | None) -> tuple[str, ...]:
    """A state that is a JSON object has no codec."""
    return tuple(names)

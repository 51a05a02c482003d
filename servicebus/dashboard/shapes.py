"""The parts that requests are made of."""

from datetime import datetime
from typing import Annotated, TypeAlias

import msgspec
from msgspec import Meta

Text: TypeAlias = Annotated[str, Meta(min_length=1, max_length=1024)]
Limit: TypeAlias = Annotated[int, Meta(ge=1, le=1000)]
Moment: TypeAlias = Annotated[datetime, Meta(tz=True, description="The moment itself is included.")]
Seconds: TypeAlias = Annotated[float, Meta(ge=0, le=10**10, description="Seconds since it started.")]
Strict: TypeAlias = Annotated[bool, Meta(description="Refuse fields that the class would ignore.")]


class Asked(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A misspelt filter must not widen a selection."""

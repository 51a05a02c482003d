"""A stall is work that makes no progress."""

from typing import Literal, NamedTuple


class Stall(NamedTuple):
    kind: Literal["work", "rows", "put_back", "put_off", "pool", "job", "schedule", "queue"]
    name: str
    """A saga's data type, a handler, a timer queue, a pool or a job. It is a label, so it is no key."""
    seconds: float
    detail: str
    """One sentence, with the saga's key if there is one, the cause and the next move."""
    key: str | None = None
    """That of the saga which it holds up, if one is known."""

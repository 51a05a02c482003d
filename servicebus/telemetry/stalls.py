"""A stall is work that makes no progress."""

from typing import Literal, NamedTuple


class Stall(NamedTuple):
    kind: Literal["work", "rows", "put_back", "pool"]
    name: str
    """A saga's data type, a handler, a timer queue or a pool. A metric's label holds it, so it is no key."""
    seconds: float
    detail: str
    """One sentence, with the saga's key if there is one, the cause and the next move."""

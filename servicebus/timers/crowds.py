"""Finding the sagas and destinations whose rows fill a pump, so that the rows behind them may pass."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from servicebus.timers.kinds import Claim


class Crowds(NamedTuple):
    texts: list[str]
    """Each is in the payloads of one crowd."""
    places: int
    """The places that are taken if each crowd counts as one row."""


def crowds_among(claims: Collection[Claim], slow: Collection[Claim], least: int) -> Crowds:
    """A crowd is `least` rows or more, of one saga or for one destination."""
    sagas = _frequent([it.saga for it in claims], least)
    # A destination that one saga floods stays open to the others. Rows of no saga are an application's own
    # sends, which keep their order unless they are slow.
    shared = [it.destination for it in claims if it.saga is not None and it.saga not in sagas]
    destinations = _frequent(shared, least) | _frequent([it.destination for it in slow], least)
    others = sum(it.saga not in sagas and it.destination not in destinations for it in claims)
    crowds = sorted(sagas | destinations)
    return Crowds(crowds, others + len(crowds))


def _frequent(texts: list[str | None], least: int) -> set[str]:
    return {text for text, count in Counter(texts).items() if text is not None and count >= least}

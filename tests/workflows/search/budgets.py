"""How far the tests search, and how far `--long` does."""

from tests.workflows.search.exhaustive import Bounds

SHORT = [
    Bounds(steps=1, attempts=(2, 2, 2), recoveries=1),
    Bounds(steps=1, attempts=(1, 1, 1), recoveries=1, held=1),
    Bounds(steps=1, attempts=(1, 1, 1), recoveries=1, mends=True),
    Bounds(steps=2, attempts=(1, 1, 1), recoveries=0),
]
LONG = [
    Bounds(steps=1, attempts=(2, 2, 2), recoveries=2),
    Bounds(steps=1, attempts=(2, 2, 2), recoveries=1, mends=True),
    Bounds(steps=1, attempts=(2, 2, 2), recoveries=1, held=2),
    Bounds(steps=2, attempts=(1, 1, 1), recoveries=0, held=1),
    Bounds(steps=2, attempts=(1, 1, 1), recoveries=1),
]
UNREDUCED = Bounds(steps=1, attempts=(1, 1, 1), recoveries=1)
# Four runs for each of the 324 definitions of three steps, and forty.
SHORT_SEEDS, LONG_SEEDS = 1296, 12_960

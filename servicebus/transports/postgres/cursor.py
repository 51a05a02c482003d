"""A claim starts near where the last ones ended, so that it does not read the dead rows before that."""

from collections import deque
from typing import Final

_COMMITTED_WITHIN: Final = 1.0
"""A send commits within so many seconds of taking its id. One that takes longer is found by a rewind."""


class Cursor:
    """This is a place among a queue's ready messages, by id, or among its delayed ones, by due time."""

    def __init__(self, front: int) -> None:
        self._front = self._start = front
        self._rewound = False
        self._ends: deque[tuple[float, int]] = deque()
        """Each recent claim has its time here, and the place that it reached."""

    def rewind(self) -> None:
        """Have claims start from the front, until one has had the room to take what is there."""
        self._rewound = True

    def start(self, now: float) -> int:
        while self._ends and self._ends[0][0] <= now - _COMMITTED_WITHIN:
            _, self._start = self._ends.popleft()
        return self._front if self._rewound else self._start

    def claimed(self, now: float, reached: int, *, left_some: bool) -> None:
        """`reached` is 0 if the claim took none of these messages."""
        if not reached:
            self._rewound = self._rewound and left_some
            return
        if self._rewound and left_some:
            # More may wait right behind these, which is before where claims have been starting.
            self._start = min(self._start, reached)
            self._ends.clear()
        self._rewound = False
        self._ends.append((now, reached))

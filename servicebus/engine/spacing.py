"""Workers that hold inputs for the same saga spread out their tries, so that few of them lose.

A broker deals the replies to one saga's requests out to all workers together. If each tried at once,
all but one would run its handler for nothing. The workers share nothing, so each waits for a random time.
That time is counted in tries, and so follows the speed of the store and the load of the machine.
Pauses end on a beat, about one try apart, so that the sagas which wake together share their round trips.
"""

import math
from datetime import UTC, datetime, timedelta

_WIDEST = 32
"""Tries are spread over at most this many times the length of one."""
_LONGEST = timedelta(seconds=4)
_LONGEST_TRY = timedelta(milliseconds=250)
_CALM = timedelta(seconds=10)
"""After this long with no lost race, nothing waits, however few replies have come."""
# The spread settles where one reply in six loses its first try.
_WIDER, _NARROWER = 1.0, 0.2
_LONG_AGO = datetime.min.replace(tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


class Spacing:
    """One worker's pauses for one type of saga. Replies wait only while they have lately lost races."""

    def __init__(self) -> None:
        self.spread = 0.0
        """The number of tries that pauses are spread over. While it is 0, nothing waits."""
        self._one_try = timedelta(0)
        self._lost_at = _LONG_AGO

    def before_reply(self, now: datetime, jitter: float) -> timedelta:
        """Give the pause before a reply's first try. Replies that come meanwhile share its save."""
        if abs(now - self._lost_at) > _CALM:
            self.spread = 0
        return self.to_the_beat(now, min(self._one_try * self.spread, _LONGEST) * jitter)

    def to_the_beat(self, now: datetime, pause: timedelta) -> timedelta:
        """Lengthen a pause, so that it ends together with others."""
        if not self.spread:
            return pause
        # A power of two keeps the beat steady while the length of a try drifts.
        beat: timedelta = _MILLISECOND * 2 ** round(math.log2(max(self._one_try / _MILLISECOND, 1)))
        return pause + (_LONG_AGO - now - pause) % beat

    def note_reply(self, began: datetime, now: datetime, *, lost: bool) -> None:
        """Hear how a reply's first try went."""
        # One slow handler, or a clock that jumps, must not set the pace of the others.
        took = min(max(now - began, timedelta(0)), _LONGEST_TRY)
        self._one_try += (took - self._one_try) / 8 if self.spread else took - self._one_try
        if lost:
            self._lost_at = now
        self.spread = min(max(self.spread + (_WIDER if lost else -_NARROWER), 0), _WIDEST)

"""The check of progress: once faults stop, what hangs or is full holds up no other work."""

from tests.simulation.ledger import Check
from tests.simulation.loop import at_once

NEW_WORK_SECONDS = 15
"""For a message that is sent after the last fault, behind a fresh backlog."""
ROUND_TRIPS_FOR_EACH_AHEAD = 2
"""A queue is first in, first out. So it is also allowed time for the messages that the faults left in it."""
OLD_WORK_SECONDS = 90
"""For all that the faults left behind. It may have to wait for a lease to run out, and then for a sweep."""


class Progress:
    """It begins when the faults have stopped. The trouble lasts until the healthy work has ended."""

    def __init__(self, world, queue, troubled):
        self._world, self._ledger = world, world.ledger
        self._troubled = troubled
        self._began = world.loop.time()
        self._canaries = []
        ahead = at_once(world.broker.connection.depth(queue))
        self._new_bound = NEW_WORK_SECONDS + ahead * ROUND_TRIPS_FOR_EACH_AHEAD * 2 * world.settings.latency

    def watch(self, key, input):
        self._canaries.append((key, input))

    def look(self):
        """Whether all healthy work has ended."""
        waited = self._world.loop.time() - self._began
        new = [f"{it[1]} has not been handled" for it in self._canaries if not self._ledger.ever_applied(*it)]
        old = [detail for _, detail in self._world.healthy_debts(self._troubled)]
        for debts, bound in ((new, self._new_bound), (old, OLD_WORK_SECONDS)):
            if debts and waited >= bound:
                self._ledger.require(False, Check.PROGRESS, f"{waited:.0f} s after the faults, {debts[0]}")
        return not (new or old)

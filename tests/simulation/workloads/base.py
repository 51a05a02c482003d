from abc import ABC, abstractmethod
from datetime import timedelta

import msgspec

from servicebus import Bus, RetryPolicy

_RETRY = RetryPolicy(
    attempts=50,
    first_delay=timedelta(seconds=0.2),
    max_delay=timedelta(seconds=2),
    wait_for_saga=timedelta(seconds=8),
)


class HandlerFailure(Exception):
    pass


class Workload(ABC):
    """One type of saga, and its traffic.

    Each handler calls `ledger.begin` first and `ledger.finish` last, and tells the `Run` all that it does.
    Chance comes from `world.random` alone, and the traffic must not cause work without end.
    """

    situations = frozenset()
    """Notes of the ledger, particular to this workload, that the seeds in CI must reach."""

    @classmethod
    def suited(cls, settings):
        """The settings that a seed drew, within what this workload can afford."""
        return settings

    def __init__(self, world):
        self.world, self.ledger, self.settings = world, world.ledger, world.settings

    @abstractmethod
    def buses(self):
        """Pairs of a bus and its number of workers. Sagas take `settings.keep_completed`."""

    @abstractmethod
    def traffic(self):
        """(second, queue, message id, message) for each. Tell `ledger.expect` those that must be applied.

        With None for its queue, a message is published.
        """

    def delivered(self, envelope, registry):
        """Hear of each delivery, and of the code that it meets."""
        return

    def calm(self):
        """Look at the world, every few seconds once the faults have stopped."""
        return

    def debts(self):
        """What must still happen, beyond what the ledger knows of."""
        return ()

    def parked(self, message):
        """Hear of each message that is found in the poison queue."""
        return

    def reuse(self, key, message_id):
        """The queue and a message that start this completed saga again, or None if nothing can."""
        return

    def excuses(self, parked):
        """Whether this message belongs in the poison queue. If so, tell `ledger.excuse`."""
        return False

    def history_of(self, document):
        """The numbers of the runs that made this instance's stored state, in order."""
        return document["history"]

    async def replay(self, data_type, history):
        """The first difference, if its handlers can be run again. It must not wait for anything."""
        return

    def stamp_of(self, body):
        """None for a message that no handler sent."""
        return msgspec.json.decode(body).get("Stamp")

    def bus(self, name):
        return Bus(name, retry=_RETRY, concurrency=self.settings.concurrency)

    def finish_or_fail(self, run):
        if self.world.chance(self.settings.handler_failures):
            self.ledger.note("handler failure", run.input)
            raise HandlerFailure
        self.ledger.finish(run)

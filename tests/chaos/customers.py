"""The load, and a subscriber that notes every event it causes."""

import asyncio
import json
from collections import deque

from servicebus.errors import BrokerUnavailableError
from tests.chaos.bank import Deposit, Ended, Posted, Served, TransferRequested
from tests.chaos.books import Books
from tests.chaos.canaries import BOUND, Canaries
from tests.waiting import eventually

EVENTS = {"Posted": Posted, "Ended": Ended, "Served": Served}
BURST = 200
_ACCOUNTS = [f"account-{number}" for number in range(100)]
_BATCH_SECONDS = 0.5
_REPEATED, _UNANSWERED = 0.1, 0.05


class Customers:
    def __init__(self, bus, random, bound=BOUND, per_second=40, most_open=500):
        self.books = Books()
        self.canaries = Canaries(self._send, bound)
        self.repeats = 0
        self.may_stop = False
        self._bus = bus
        self._random = random
        self._most_open = most_open
        self._batch = round(per_second * _BATCH_SECONDS)
        self._open_transfers = set()
        self._open_deposits = set()

    @property
    def waiting(self):
        """How many transfers and deposits have not been heard of as finished."""
        return len(self._open_transfers) + len(self._open_deposits)

    def hear(self, delivery):
        envelope = delivery.envelope
        fields = {name.lower(): value for name, value in json.loads(envelope.body).items()}
        event = EVENTS[envelope.type_name](**fields)
        if isinstance(event, Served):
            self.canaries.hear(event.name)
        else:
            self.books.events.append((envelope.message_id, event))
            if isinstance(event, Ended):
                self._open_transfers.discard(event.transfer)
            else:
                self._open_deposits.discard((event.account, event.reference))
        delivery.ack()

    async def transfer(self, at_least):
        """A steady stream, until `may_stop`. Some requests are sent again at once, and some much later."""
        random, later = self._random, deque()
        while not self.may_stop or len(self.books.requests) < at_least:
            await eventually(lambda: len(self._open_transfers) < self._most_open, within=240)
            batch = [self._request() for _ in range(self._batch)]
            repeats = [request for request in batch if random.random() < _REPEATED]
            later += repeats[1:]
            repeats[1:] = [later.popleft() for _ in range(len(later) - 30)]
            self.repeats += len(repeats)
            sends = (self._send(request, request.transfer) for request in batch + repeats)
            await asyncio.gather(asyncio.sleep(_BATCH_SECONDS), *sends)

    async def burst(self, account, kind=Deposit, size=BURST):
        """Deposits for one new account, all at the same moment."""
        deposits = [kind(account, f"{account}/{number}", 1) for number in range(size)]
        self.books.deposits += deposits
        self._open_deposits.update((account, deposit.reference) for deposit in deposits)
        repeats = deposits[:: round(1 / _REPEATED)]
        self.repeats += len(repeats)
        await asyncio.gather(*(self._send(deposit, deposit.reference) for deposit in deposits + repeats))

    def _request(self):
        random, name = self._random, f"transfer-{len(self.books.requests)}"
        source, target = random.sample(_ACCOUNTS, 2)
        request = TransferRequested(
            name, source, target, random.randint(1, 2000), answered=random.random() > _UNANSWERED
        )
        self.books.requests.append(request)
        self._open_transfers.add(name)
        return request

    async def _send(self, message, message_id):
        """As the manual asks: again under the same id, but never after the broker has confirmed it."""
        while True:
            try:
                return await self._bus.send(message, to="bank", message_id=message_id)
            except BrokerUnavailableError:
                await asyncio.sleep(0.5)

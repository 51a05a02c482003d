"""What the API's routes share."""

from functools import partial

from servicebus.operations.connections import Connections
from servicebus.operations.events import Feed
from servicebus.operations.overview import overview
from servicebus.operations.parked import PoisonQueues
from servicebus.operations.readings import Latest
from servicebus.operations.trouble import Troubles
from servicebus.operations.workers import workers


class Api:
    def __init__(self, connections: Connections, *, read_only: bool) -> None:
        self.connections = connections
        self.read_only = read_only
        self.parked = PoisonQueues(connections)
        self.feed = Feed(connections)
        self.overview = Latest(partial(overview, connections))
        self.workers = Latest(partial(workers, connections))
        self.troubles = Troubles(connections, self.parked, self.workers)

    async def close(self) -> None:
        await self.parked.close()
        await self.connections.aclose()

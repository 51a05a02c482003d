"""What the API's routes share."""

from servicebus.operations.connections import Connections
from servicebus.operations.events import Feed
from servicebus.operations.overview import Overviews
from servicebus.operations.parked import PoisonQueues


class Api:
    def __init__(self, connections: Connections, *, read_only: bool) -> None:
        self.connections = connections
        self.read_only = read_only
        self.parked = PoisonQueues(connections)
        self.feed = Feed(connections)
        self.overviews = Overviews(connections)

    async def close(self) -> None:
        await self.parked.close()
        await self.connections.aclose()

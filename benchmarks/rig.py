"""The servers, and a fresh track on them for each run."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import cached_property
from pathlib import Path

from benchmarks.contenders import gun
from benchmarks.track import Track
from servicebus.transports import transport_from_url
from tests.servers.mongodb import MongoDb, fresh_name
from tests.servers.postgres import Postgres
from tests.servers.rabbitmq import RabbitMq


class Rig(ExitStack):
    """Each server starts when it is first needed."""

    def __init__(self, rounds: int, scale: float) -> None:
        super().__init__()
        self.rounds = range(rounds)
        self._scale = scale

    def sized(self, count: int) -> int:
        return round(count * self._scale)

    @cached_property
    def rabbitmq(self) -> RabbitMq:
        return self.enter_context(RabbitMq())

    @cached_property
    def mongodb(self) -> MongoDb:
        # The plain environment, so that the server runs just as it was built.
        return self.enter_context(MongoDb(cache_gb=4, env=os.environ))

    @cached_property
    def postgres(self) -> Postgres:
        return self.enter_context(Postgres())

    @contextmanager
    def mongo_database(self) -> Iterator[str]:
        name = fresh_name()
        yield self.mongodb.url(name)
        with self.mongodb.client() as client:
            client.drop_database(name)

    @contextmanager
    def postgres_database(self) -> Iterator[str]:
        name = self.postgres.new_database()
        yield self.postgres.url(name)
        # Or its vacuum would run in the next contender's time.
        self.postgres.execute(f"DROP DATABASE {name} WITH (FORCE)")

    @asynccontextmanager
    async def track(self, store: str = "mongodb") -> AsyncIterator[Track]:
        """`store` is "sqlite", "postgresql alone", or goes with RabbitMQ: "mongodb", "postgresql", a URL."""
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="servicebus-bench-")))
            if store == "sqlite":
                transport = store = f"sqlite:///{folder}/servicebus.db"
            elif store == "postgresql alone":
                transport = store = stack.enter_context(self.postgres_database())
            else:
                transport = stack.enter_context(self.rabbitmq.vhost())
            if store == "mongodb":
                store = stack.enter_context(self.mongo_database())
            elif store == "postgresql":
                store = stack.enter_context(self.postgres_database())
            async with transport_from_url(transport).connect() as connection:
                await asyncio.gather(connection.declare(gun.QUEUE), connection.declare(gun.SINK))
                yield Track(folder, transport, store, connection)

"""servicebus with one handler under a limit, and one that is free."""

import time
from dataclasses import dataclass

from benchmarks.contenders import gun
from benchmarks.contenders.ours import Done, starting_gun
from servicebus import Bus, ConsumeContext, Limit

RATE = 20


@dataclass
class Charge:
    number: int


@dataclass
class Ping: ...


bus = Bus(gun.QUEUE)
bus.resource(starting_gun._factory)


@bus.handler(limit=Limit("provider", rate=RATE, concurrency=5, trip_after=10))
async def charge(message: Charge, context: ConsumeContext) -> None:
    context.send(Done(str(message.number), time.time()), to=gun.SINK)


@bus.handler
async def ping(message: Ping, context: ConsumeContext) -> None:
    context.send(Done("ping"), to=gun.SINK)

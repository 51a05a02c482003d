"""servicebus as a second service, which answers the sagas of the first."""

from dataclasses import dataclass

from benchmarks.contenders.ours import starting_gun
from servicebus import Bus, ConsumeContext

STOCK = "stock"


@dataclass
class Reserve:
    line: int


@dataclass
class Reserved:
    line: int


bus = Bus(STOCK)
bus.resource(starting_gun._factory)


@bus.handler
async def reserve(message: Reserve, context: ConsumeContext) -> None:
    context.reply(Reserved(message.line))

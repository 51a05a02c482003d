"""Stands in for airlines, hotels and car hire: a process for each part in each city."""

from dataclasses import dataclass, field

from servicebus import Bus, Process, ProcessContext, ProcessData, RetryLater, TerminalError

from .messages import DEADLINE, Release, Reserve, Reserved, SoldOut

CAPACITY = {"flight": 6, "hotel": 4, "car": 2}


@dataclass
class Places(ProcessData):
    last_reference: int = 0
    taken: list[int] = field(default_factory=list)


places = Process("Places", Places, correlate_by=lambda message: f"{message.part} in {message.city}")


@places.starts_with
async def reserve(message: Reserve, data: Places, context: ProcessContext) -> None:
    if message.part == "hotel" and message.city.startswith("Atlantis"):
        raise TerminalError("The hotel is under water.")
    if message.part == "car" and message.city.startswith("Timbuktu") and context.attempt == 1:
        raise RetryLater(DEADLINE * 1.5)
    if len(data.taken) == CAPACITY[message.part]:
        context.reply(SoldOut(message.part))
        return
    data.last_reference += 1
    data.taken.append(data.last_reference)
    context.reply(Reserved(message.part, data.last_reference))


@places.handles
async def release(message: Release, data: Places, context: ProcessContext) -> None:
    data.taken.remove(message.reference)


bus = Bus("suppliers")
bus.include(places)

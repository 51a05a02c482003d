"""Another agency: it asks for a flight, a hotel and a car at once, and keeps all of them or none."""

from dataclasses import dataclass, field

from servicebus import Bus, Gathered, Process, ProcessContext, ProcessData

from .messages import (
    DEADLINE,
    PARTS,
    BookTrip,
    Release,
    Reserve,
    Reserved,
    SoldOut,
    TripBooked,
    TripCalledOff,
)


@dataclass
class Holiday(ProcessData):
    city: str = ""
    held: list[Reserved] = field(default_factory=list)


holiday = Process("Holiday", Holiday, correlate_by="trip_id", restart=False)


@holiday.starts_with
async def book(message: BookTrip, data: Holiday, context: ProcessContext) -> None:
    if context.is_new:
        data.city = message.city
        context.scatter([Reserve(part, data.city) for part in PARTS], within=DEADLINE, name="reserve")


@holiday.on_gather("reserve")
async def decide(gathered: Gathered[Reserved | SoldOut], data: Holiday, context: ProcessContext) -> None:
    reserved = [reply for reply in gathered.replies if isinstance(reply, Reserved)]
    problems = [f"no {reply.part}" for reply in gathered.replies if isinstance(reply, SoldOut)]
    problems += [f"the {failed.message.part} failed" for failed in gathered.failures]
    problems += [f"no answer about the {request.part}" for request in gathered.unanswered]
    if problems:
        for reservation in reserved:
            await give_back(reservation, data, context)
        context.publish(TripCalledOff(data.correlation_id, ", ".join(problems)))
    else:
        data.held = reserved
        context.publish(TripBooked(data.correlation_id))
    context.mark_complete()


# This takes what comes after the deadline, and all that a cancelled holiday had got.
@holiday.on_reply(after_complete=True)
async def give_back(message: Reserved | SoldOut, data: Holiday, context: ProcessContext) -> None:
    if isinstance(message, Reserved):
        context.send(Release(message.part, data.city, message.reference))


bus = Bus("holidays", routes={Reserve: "suppliers", Release: "suppliers"})
bus.include(holiday)

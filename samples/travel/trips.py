"""An agency: it reserves a flight, a hotel and a car in turn, and gives them back if it cannot have all."""

from dataclasses import dataclass, field

from servicebus import Bus
from servicebus.dsl import (
    Context,
    Effect,
    Saga,
    TimedOut,
    compensate,
    complete,
    define_query,
    define_saga,
    define_signal,
    fail,
    publish,
    send,
)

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

withdraw = define_signal("withdraw")
itinerary = define_query("itinerary", list[Reserved])


@dataclass
class Trip:
    city: str = ""
    held: list[Reserved] = field(default_factory=list)


def book(saga: Saga[Trip], message: BookTrip, context: Context) -> list[Effect]:
    if saga.status != "pending":
        return []
    saga.state.city = message.city
    return [send(Reserve(PARTS[0], message.city))]


def reserved(saga: Saga[Trip], message: Reserved, context: Context) -> list[Effect]:
    held = saga.state.held
    held.append(message)
    if saga.status != "running":  # The trip was called off while the supplier was at work.
        return [compensate(message)]
    if len(held) < len(PARTS):
        return [send(Reserve(PARTS[len(held)], saga.state.city))]
    return [publish(TripBooked(saga.key)), complete(held)]


def release(saga: Saga[Trip], message: Reserved, context: Context) -> list[Effect]:
    saga.state.held.remove(message)
    return [send(Release(message.part, saga.state.city, message.reference))]


def call_off(saga: Saga[Trip], reason: str) -> list[Effect]:
    """It ends as compensated, or as failed if there was nothing to give back."""
    undo = [compensate(reservation, reason) for reservation in reversed(saga.state.held)]
    return [publish(TripCalledOff(saga.key, reason)), *(undo or [fail(reason)])]


trip = (
    define_saga("trip")
    .state(Trip())
    .correlate("trip_id")
    .timeout(DEADLINE)
    .on(BookTrip, book)
    .on(Reserved, reserved, can_start=False, after_complete=True)
    .on(SoldOut, lambda saga, message, _: call_off(saga, f"no {message.part}"), can_start=False)
    .on(TimedOut, lambda saga, *_: call_off(saga, "no answer"))
    .compensate(Reserved, release)
    .on_signal(withdraw, lambda saga, _: call_off(saga, "withdrawn"))
    .on_query(itinerary, lambda saga: saga.state.held)
    .build()
)

bus = Bus("trips", routes={Reserve: "suppliers", Release: "suppliers"})
bus.include(trip)

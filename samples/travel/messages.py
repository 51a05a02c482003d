"""What the travel agencies and their suppliers say to each other."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

Part = Literal["flight", "hotel", "car"]
PARTS: tuple[Part, ...] = ("flight", "hotel", "car")
DEADLINE = timedelta(seconds=int(os.environ.get("TRAVEL_DEADLINE_SECONDS", "900")))


@dataclass(frozen=True)
class BookTrip:
    trip_id: str
    city: str


@dataclass(frozen=True)
class TripBooked:
    trip_id: str


@dataclass(frozen=True)
class TripCalledOff:
    trip_id: str
    reason: str


@dataclass(frozen=True)
class Reserve:
    part: Part
    city: str


@dataclass(frozen=True)
class Reserved:
    part: Part
    reference: int


@dataclass(frozen=True)
class SoldOut:
    part: Part


@dataclass(frozen=True)
class Release:
    part: Part
    city: str
    reference: int

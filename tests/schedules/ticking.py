"""A saga that counts a schedule's ticks. Real workers run this module too."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from servicebus import Bus, Process, ProcessData

EVERY = timedelta(milliseconds=50)


@dataclass
class Tick:
    at: datetime
    key: str = "ticks"


@dataclass
class Tally(ProcessData):
    ticks: list[datetime] = field(default_factory=list)


tally = Process("Tally", Tally, correlate_by="key", history=False)


@tally.starts_with
async def count(message: Tick, data: Tally, context):
    data.ticks.append(message.at)


def tick(at):
    return Tick(at)


def make_bus(**options):
    bus = Bus("app", **options)
    bus.include(tally)
    bus.schedule("often", tick, every=EVERY, missed="all")
    return bus


bus = make_bus()

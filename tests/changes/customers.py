"""A process that leaves a customer's address everywhere. The first release can run it too."""

from dataclasses import dataclass
from datetime import timedelta

from servicebus import Process, ProcessContext, ProcessData, TerminalError


@dataclass
class Joined:
    customer: str
    address: str


@dataclass
class Moved:
    customer: str
    address: str


@dataclass
class Left:
    customer: str


@dataclass
class Thanked:
    customer: str
    address: str


@dataclass
class Bounced:
    address: str


@dataclass
class Letter:
    address: str


@dataclass
class Delivered:
    address: str


@dataclass
class Renew:
    address: str


@dataclass
class Customer(ProcessData):
    address: str = ""


def customers(*, late=True, **options):
    process = Process("Customer", Customer, correlate_by="customer", **options)

    @process.starts_with
    async def joined(message: Joined, data: Customer, context: ProcessContext):
        data.address = message.address
        context.link("address", message.address)
        context.request_timeout(Renew(message.address), after=timedelta(days=300))
        context.send(Letter(message.address), to="post")

    @process.handles
    async def moved(message: Moved, data: Customer, context: ProcessContext):
        if "nowhere" in message.address:
            raise TerminalError(f"There is no {message.address}.")
        data.address = message.address
        context.request_timeout(Renew(message.address), after=timedelta(days=300), name="renew")

    @process.handles
    async def left(message: Left, data: Customer, context: ProcessContext):
        context.mark_complete()

    @process.handles(linked_by="address")
    async def bounced(message: Bounced, data: Customer, context: ProcessContext):
        pass

    @process.on_reply(after_complete=late)
    async def delivered(message: Delivered, data: Customer, context: ProcessContext):
        data.address = message.address

    @process.handles(after_complete=late)
    async def thanked(message: Thanked, data: Customer, context: ProcessContext):
        data.address = message.address

    @process.on_timeout
    async def renew(message: Renew, data: Customer, context: ProcessContext):
        pass

    return process

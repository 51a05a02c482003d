"""One run on one stack: start it, load it, strike it, let it settle, and read the books."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from random import Random

from servicebus.errors import UnavailableError
from servicebus.operations.sagas import Sagas
from servicebus.pipeline.poison import PoisonedMessage
from tests.chaos import bank
from tests.chaos.books import Books, check
from tests.chaos.customers import EVENTS, Customers
from tests.chaos.faults import Scene
from tests.chaos.services import Services, stop_cleanly
from tests.chaos.stacks import STACKS, faults_of

_SETTLING_SECONDS = 150
_READS_AT_ONCE = 200


@dataclass(frozen=True)
class Size:
    transfers: int
    """At least. They go on for as long as the faults do."""
    faults: int | None
    """None is one of each kind."""
    deadline: float
    """Seconds, after which the run has failed."""
    per_second: int = 40
    """How many transfers are asked for."""
    only: Sequence[str] = ()
    """The kinds of fault to choose from, if not all."""
    without: Sequence[str] = ()


SHORT = Size(transfers=200, faults=None, deadline=900)
# At this pace the transfers last about as long as the faults, and three runs fit on two cores.
LONG = Size(transfers=3000, faults=34, deadline=2400, per_second=12)


@dataclass
class Result:
    books: Books
    findings: dict[str, list[str]]
    faults: Counter
    repeats: int
    bursts: list[int]
    """How many deposits each burst's account applied."""
    delays: dict[str, float]
    """The slowest canary's seconds, for each occasion."""
    seconds: float


async def run(stack, size, seed, folder, say):
    """Leaves the workers' logs in `folder`."""
    began = time.monotonic()
    async with asyncio.timeout(size.deadline), AsyncExitStack() as exits:
        blocking = exits.enter_context(ExitStack())
        parts = [await _whole(blocking.enter_context, part(folder)) for part in STACKS[stack]]
        transport, store = parts[0], parts[-1]
        faults = _chosen(faults_of(parts), size)
        bus = await exits.enter_async_context(bank.make_bus(transport=transport.url, store=store.url))
        connection = await exits.enter_async_context(bus.transport.connect())
        await connection.declare("events", subscriptions=list(EVENTS))
        await exits.enter_async_context(bus.store)
        services = await _whole(Services, blocking, folder, transport.url, store.url)
        customers = Customers(bus, Random(f"{seed} load"), per_second=size.per_second)
        scene = Scene(services, customers, Random(f"{seed} faults"), asyncio.get_running_loop(), say)
        plan = list(islice(_in_rounds(list(faults), scene.random), size.faults or len(faults)))

        async with connection.consume("events", customers.hear, prefetch=1000):
            async with asyncio.TaskGroup() as load:
                load.create_task(customers.transfer(size.transfers))
                await _whole(scene.see_recovery)
                for number, name in enumerate(plan):
                    say(f"fault {number + 1} of {len(plan)}, {name}; {customers.waiting} under way")
                    load.create_task(customers.burst(f"burst-{number}"))
                    await asyncio.sleep(scene.random.uniform(0, 0.15))
                    await _whole(faults[name], scene)
                    await customers.canaries.release(f"after {name}")
                    await _whole(scene.see_recovery)
                customers.may_stop = True
            say(f"settling; {customers.waiting} under way")
            await settle(bus, connection, customers)
            for service in services.lasting:
                await _whole(stop_cleanly, service)
        books = await read_books(bus, connection, customers)
    bursts = [books.accounts.get(f"burst-{number}", bank.Account()).postings for number in range(len(plan))]
    findings, delays = check(books) | customers.canaries.check(), customers.canaries.worst_delays()
    return Result(books, findings, Counter(plan), customers.repeats, bursts, delays, time.monotonic() - began)


def _chosen(faults, size):
    unknown = set(size.only) - set(faults)
    assert not unknown, f"This stack has no fault named {sorted(unknown)}. Choose from {list(faults)}."
    return {name: faults[name] for name in size.only or faults if name not in size.without}


async def _whole(function, *arguments):
    """In a thread, and to its end even if cancelled, so that no server starts after the clean-up."""
    call = asyncio.ensure_future(asyncio.to_thread(function, *arguments))
    try:
        return await asyncio.shield(call)
    finally:
        await asyncio.wait([call])


def _in_rounds(names, random):
    while True:
        yield from names
        random.shuffle(names)


async def settle(bus, connection, customers, seconds=_SETTLING_SECONDS):
    """Until nothing is left to do. If that never comes, the books say what was left.

    A killed worker leaves effects that it sent and had not yet cleared. The sweeper takes them 30 to 40 s
    after they were saved, so no run ends sooner than that after its last kill.
    """
    deadline = time.monotonic() + seconds
    while (left := await _work_left(bus, connection, customers)) and time.monotonic() < deadline:
        await asyncio.sleep(0.25)
    customers.books.stalled = left


async def _work_left(bus, connection, customers):
    counts = {"transfers and deposits under way": customers.waiting}
    try:
        counts["unsent effects"] = (await Sagas(bus.saga_stores).backlog(datetime.now(UTC))).unsent_effects
        for queue in ("bank", "bank.Suspects", "reviews"):
            counts[f"messages in {queue}"] = await connection.depth(queue)
    except UnavailableError as error:
        # The customers' connections have met the faults too, and may not have been used since.
        return [str(error)]
    return [f"{count} {name}" for name, count in counts.items() if count]


async def read_books(bus, connection, customers):
    books = customers.books
    async with connection.browse("events") as deliveries:
        async for delivery in deliveries:
            customers.hear(delivery)
    async with connection.browse(bus.error_queue) as deliveries:
        parked = [PoisonedMessage(delivery.envelope) async for delivery in deliveries]
    books.poisoned = [f"{it.type_name} {it.message_id}: {it.reason}" for it in parked]
    accounts = {name for request in books.requests for name in (request.source, request.target)}
    books.accounts = await _find(bus, bank.account, accounts | {it.account for it in books.deposits})
    books.transfers = await _find(bus, bank.transfer, [request.transfer for request in books.requests])
    return books


async def _find(bus, process, keys):
    # Thousands at once could wait for each other until the store's deadline.
    places = asyncio.Semaphore(_READS_AT_ONCE)

    async def find(key):
        async with places:
            return await bus.find(process, key, include_completed=True)

    found = await asyncio.gather(*map(find, keys))
    return {data.correlation_id: data for data in found if data}

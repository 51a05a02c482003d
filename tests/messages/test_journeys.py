"""Unset fields, zones and type arguments survive each way that a message travels."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Generic, TypeVar
from zoneinfo import ZoneInfo

import msgspec
import pytest
from pydantic import BaseModel

from servicebus import Aggregator, Bus, Failed, Gathered, Limit, Process, ProcessData, RetryPolicy, message
from servicebus.dsl import define_saga, define_signal, send
from servicebus.errors import ConfigurationError, InvalidMessageError, TerminalError
from servicebus.operations.poison_queue import PoisonQueue, Selection
from servicebus.operations.sagas import saga_in_row
from servicebus.ports.store import SagaKey
from servicebus.stores import SqliteSagaStore
from servicebus.testing import Harness

T = TypeVar("T")
BERLIN = ZoneInfo("Europe/Berlin")
NINE = datetime(2030, 3, 30, 9, tzinfo=BERLIN)
HOUR = timedelta(hours=1)


class Patch(BaseModel):
    at: datetime
    name: str | None = None
    email: str | None = None


class Answer(Patch):
    pass


class Lost(Patch):
    pass


def made(cls=Patch):
    return cls(at=NINE, name=None)


def gist(patch):
    return patch.model_fields_set, patch.at.tzinfo


WHOLE = gist(made())


@dataclass
class Go:
    correlation_id: str = "1"


@dataclass
class Data(ProcessData):
    at: datetime | None = None
    seen: list[str] = field(default_factory=list)


def listener(name="people", **options):
    bus, seen = Bus(name, **options), []

    @bus.handler
    async def take(message: Patch, context):
        seen.append(gist(message))

    return bus, seen


async def test_sends_publishes_delays_slips_and_outgoing_middleware():
    (bus, seen), (other, seen_next) = listener(), listener("next")

    @bus.outgoing
    def tag(message, context, proceed):
        context.headers["Tenant"] = "north"
        proceed()

    @bus.handler
    async def go(message: Go, context):
        context.send(made())
        context.send(made(), after=HOUR)
        context.publish(made())

    async with Harness(bus, other) as harness:
        await harness.deliver(Go())
        await bus.send(made(), then=["next"])
        await harness.advance(HOUR)
        assert seen == [WHOLE] * 4
        assert seen_next == [WHOLE] * 2
        assert [gist(it) for it in harness.sent] == [WHOLE] * 5
        assert [gist(it) for it in harness.published_of(Patch)] == [WHOLE]


async def test_headers_that_are_passed_on_do_not_describe_another_message():
    bus, seen = listener()

    @bus.handler
    async def again(message: Patch, context):
        if "email" not in message.model_fields_set:
            copied = {"BodyDetails": context.headers["BodyDetails"]}
            context.send(
                Patch(at=datetime.fromisoformat(NINE.isoformat()), name=None, email=None), headers=copied
            )

    async with Harness(bus) as harness:
        await harness.deliver(made())
    assert [it[0] for it in seen] == [{"at", "name"}, {"at", "name", "email"}]


async def test_retries_the_poison_queue_and_an_edit():
    bus, seen = Bus("people", retry=RetryPolicy(attempts=2)), []

    @bus.handler
    async def fail(message: Patch, context):
        seen.append(gist(message))
        raise RuntimeError("down") if len(seen) == 1 else TerminalError("no")

    async with Harness(bus, raise_errors=False) as harness:
        await harness.deliver(made(), message_id="m")
        await harness.advance(HOUR)
        parked = PoisonQueue(harness._workers[0].session.connection, "errors")
        await parked.retry(Selection())
        await harness.settle()
        assert seen == [WHOLE] * 3
        await parked.edit_and_retry("m", harness.poisoned[0].envelope.body.replace(b'l":null', b'l":"a@b"'))
        await harness.settle()
    assert seen[3][0] == {"at", "name", "email"}


async def test_the_outbox_and_a_waiting_list(tmp_path):
    bus, seen, path = Bus("people", outbox=True), [], str(tmp_path / "shop.db")

    @bus.handler(limit=Limit("slow", rate=1, per=HOUR))
    async def take(message: Patch, context):
        seen.append(gist(message))

    with closing(sqlite3.connect(path)) as db:
        async with Harness(bus, store=SqliteSagaStore(path)) as harness:
            for _ in range(3):
                await bus.send(made(), transaction=db)
            db.commit()
            await harness.settle()
            assert len(seen) == 1
            await harness.advance(3 * HOUR)
    assert seen == [WHOLE] * 3


async def test_a_request_and_its_reply():
    bus, seen = listener()

    @bus.handler
    async def answer(message: Patch, context):
        context.reply(made(Answer))

    async with Harness(bus) as harness:
        assert gist(await harness.wait_for(bus.request(made(), reply=Answer))) == WHOLE
    assert seen == [WHOLE]


async def test_an_aggregator():
    bus, batches, seen = Bus("people"), Aggregator("Patches", Patch, size=3), []

    @batches.handler
    async def take(messages, context):
        seen.extend(it.model_fields_set for it in messages)

    bus.include(batches)
    patches = [made(), Patch(at=NINE.astimezone(UTC), name="a", email="b"), Patch(at=NINE, email="b")]
    async with Harness(bus) as harness:
        for patch in patches * 2:
            await harness.deliver(patch)
    assert seen == [it.model_fields_set for it in patches * 2]


@pytest.mark.parametrize("changes", [False, True])
async def test_timeouts_failures_scatters_and_their_replay(changes):
    bus, people, process, seen = Bus("orders"), Bus("people"), Process("Order", Data), []

    @people.handler
    async def answer(message: Patch, context):
        if isinstance(message, Lost):
            raise TerminalError("no")
        context.reply(made(Answer))

    @bus.incoming
    async def change(message, context, proceed):
        if changes and isinstance(message, Answer):
            message.at += HOUR
        await proceed()

    @process.starts_with
    async def go(message: Go, data, context):
        context.request_timeout(made(), after=HOUR)
        context.send(made(Lost), to="people")
        context.scatter([made(), made(Lost)], to="people", name="some", within=HOUR)
        context.scatter([made()], to="nobody", name="none", within=HOUR)

    def note(data, *patches):
        seen.extend(map(gist, patches))
        data.seen += [f"{sorted(it.model_fields_set)} {it.at.tzinfo}" for it in patches]

    @process.on_timeout
    async def due(message: Patch, data, context):
        note(data, message)

    @process.on_failure
    async def failed(failed: Failed[Lost], data, context):
        note(data, failed.message)

    async def gathered(all: Gathered[Answer], data, context):
        note(data, *all.replies, *(it.message for it in all.failures), *all.unanswered)

    async def timed_out(all: Gathered[Answer], data, context):
        await gathered(all, data, context)

    process.on_gather("some")(gathered)
    process.on_gather("none")(timed_out)
    bus.include(process)
    async with Harness(bus, people, raise_errors=False) as harness:
        await harness.deliver(Go())
        await harness.advance(HOUR)
        assert seen == [WHOLE] * 5
        assert await bus.replay(process, await bus.history(process, "1"), allow_io=True) is None


def meetings(**options):
    bus, process = Bus("meetings"), Process("Meeting", Data, **options)

    @process.starts_with
    async def go(message: Go, data, context):
        data.at = data.at + timedelta(days=1) if data.at else NINE

    bus.include(process)
    return bus, process


async def test_state_keeps_its_zone_out_of_sight_and_through_an_upgrade():
    bus, process = meetings()
    async with Harness(bus) as harness:
        await harness.deliver(Go())
        [entry] = await bus.history(process, "1")
        fields = {"at": "2030-03-30T09:00:00+01:00", "seen": []}
        assert entry.after == fields
        assert [it.path for it in entry.changes] == [("at",), ("seen",)]
    stored = (await harness.store.find_by_correlation_id("meetings.Meeting", "1")).data
    assert stored.keys() == {"correlationId", "_saga", *fields}
    assert stored["_saga"]["notes"]["details"] == [[fields["at"], "Europe/Berlin"]]
    assert saga_in_row(SagaKey("meetings.Meeting", "1"), stored).state == fields

    bus, process = meetings(version=2, upgrade=lambda old, _: (lambda at, seen: {"at": at})(**old))
    async with Harness(bus, store=harness.store) as harness:
        await harness.deliver(Go())
        assert (await harness.find(process, "1")).at.isoformat() == "2030-03-31T09:00:00+02:00"


@dataclass
class Item:
    at: datetime


@dataclass
class DataPage(Generic[T]):
    items: list[T]


class StructPage(msgspec.Struct, Generic[T]):
    items: list[T]


class ModelPage(BaseModel, Generic[T]):
    items: list[T]


@dataclass
class Kept(ProcessData, Generic[T]):
    items: list[T] = field(default_factory=list)


pages = pytest.mark.parametrize("page", [DataPage, StructPage, ModelPage])
ITEMS = [Item(NINE)]


@pages
async def test_a_generic_message_reply_batch_and_state(page):
    bus, seen = Bus("shop", routes={page[Item]: "shop"}), []
    process = Process("Kept", Kept[Item], correlate_by=lambda _: "1")
    batches = Aggregator("Pages", page[Item], size=1)

    @bus.handler
    async def take(message: page[Item], context):
        seen.append(message.items)

    @bus.handler
    async def answer(message: Go, context):
        context.reply(page[Item](items=ITEMS))

    @batches.handler
    async def batch(messages, context):
        seen.append(messages[0].items)

    @process.starts_with
    async def keep(message: page[Item], data: Kept[Item], context):
        data.items += message.items

    bus.include(process)
    bus.include(batches)
    async with Harness(bus) as harness:
        await bus.publish(page[Item](items=ITEMS))
        await bus.send(page[Item](items=ITEMS))
        await harness.settle()
        assert seen == [ITEMS] * 4
        assert harness.sent[0].items == ITEMS
        assert [it.at.tzinfo for it in (await harness.find(process, "1")).items] == [BERLIN] * 2
        assert await bus.replay(process, await bus.history(process, "1"), allow_io=True) is None
        assert (await harness.wait_for(bus.request(Go(), reply=page[Item]))).items == ITEMS


@pages
async def test_a_generic_class_in_a_scatter_and_a_failure(page):
    bus, people, process, seen = Bus("orders"), Bus("people"), Process("Order", Data), []

    @people.handler
    async def answer(message: Go, context):
        context.reply(page[Item](items=ITEMS))

    @process.starts_with
    async def go(message: Go, data, context):
        context.scatter([Go()], to="people", name="pages", within=HOUR)
        context.send(page[Item](items=ITEMS), to="people")

    @process.on_gather("pages")
    async def gathered(all: Gathered[page[Item]], data, context):
        seen.append(all.replies[0].items)

    @process.on_failure
    async def failed(failed: Failed[page[Item]], data, context):
        seen.append(failed.message.items)

    bus.include(process)
    async with Harness(bus, people, raise_errors=False) as harness:
        await harness.deliver(Go(), to="orders")
        await harness.advance(timedelta(days=2))
    assert seen == [ITEMS] * 2


async def test_a_pure_saga_with_generic_state_and_messages_and_a_signal():
    def add(saga, message, context):
        saga.state.items += message.items
        return [send(made(), to="people")]

    seen, signal = [], define_signal("patch", Patch)
    saga = (
        define_saga("Pages")
        .state(DataPage[Item]([]))
        .on(StructPage[Item], add, correlate_by=lambda _: "1")
        .on_signal(signal, lambda saga, patch: seen.append(gist(patch)))
        .build()
    )
    assert saga.apply(StructPage(ITEMS)).saga.state.items == ITEMS
    bus = Bus("shop")
    bus.include(saga)
    async with Harness(bus) as harness:
        await harness.deliver(StructPage(ITEMS))
        await bus.signal(saga, "1", signal, made())
        assert (await harness.find(saga, "1")).items[0].at.tzinfo is BERLIN
    assert seen == [WHOLE]


async def test_handlers_of_two_types_with_one_wire_name_are_refused():
    bus = Bus("shop")

    @bus.handler
    async def items(message: DataPage[Item], context): ...

    @bus.handler
    async def numbers(message: DataPage[int], context): ...

    with pytest.raises(ConfigurationError, match="Give each a class of its own"):
        async with Harness(bus):
            pass


async def test_a_generic_model_without_its_type_is_refused_unless_that_is_meant(caplog):
    class Lone(BaseModel, Generic[T]):
        items: list[T]

    @message("Named")
    class Named(BaseModel, Generic[T]):
        items: list[T]

    class Handled(BaseModel, Generic[T]):
        items: list[T]

    bus, seen = Bus("shop"), []

    @bus.handler
    async def take(message: Handled, context):
        seen.append(message.items)

    typed = ModelPage[Item], Handled[int]  # Pydantic keeps these only while something else does.
    assert all(map(issubclass, typed, (ModelPage, Handled)))
    async with Harness(bus) as harness:
        with pytest.raises(InvalidMessageError, match=r"Write ModelPage\[\w+\]\(\.\.\.\)"):
            await bus.publish(ModelPage(items=[]))
        with pytest.raises(InvalidMessageError, match=r"Write Lone\[YourType\]"):
            await bus.send(Lone(items=ITEMS), to="other")
        await bus.publish(Lone(items=[1]))
        assert "published without its type" in caplog.text
        await bus.publish(Named(items=ITEMS))
        await bus.publish(Handled(items=[1]))
        await harness.deliver(Handled(items=[2]))
    assert seen == [[1], [2]]


async def test_a_bare_generic_model_is_sent_to_its_handler_although_the_program_has_a_typed_one():
    sender, receiver, seen = Bus("shop"), Bus("archive"), []

    @receiver.handler
    async def take(message: ModelPage, context):
        seen.append(message.items)

    @sender.handler
    async def take_typed(message: ModelPage[Item], context): ...

    async with Harness(sender, receiver) as harness:
        await sender.send(ModelPage(items=[1]), to="archive")
        await harness.settle()
    assert seen == [[1]]

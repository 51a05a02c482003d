from contextlib import aclosing, asynccontextmanager

import pytest

from servicebus import RetryPolicy, StoreUnavailableError
from servicebus.bus import view_of
from servicebus.operations.connections import Connections
from servicebus.operations.doctor import examine_bus
from servicebus.operations.schedules import Schedules
from servicebus.testing import Harness
from servicebus.timers.schedules.row import SchedulesRow
from tests.schedules.fleet import DAY, HOUR, MINUTE, SECOND, START, open_fleet
from tests.schedules.ticking import Tick, tick


@pytest.fixture
async def fleet():
    async with open_fleet() as fleet:
        yield fleet


def worker(fleet, every=HOUR, message=tick, **options):
    bus = fleet.bus(retry=RetryPolicy(attempts=1))
    if every is not None:
        bus.schedule("job", message, every=every, **{"to": "out"} | options)
    return bus


@asynccontextmanager
async def operator(bus):
    async with aclosing(Connections([bus])) as connections:
        yield Schedules(bus, connections)


async def gauges(bus):
    series = await view_of(bus).session().telemetry.read_gauges()
    return {gauge.name: value for gauge, labels, (value,) in series if labels == ("app", "job")}


async def test_three_workers_send_each_tick_once(store):
    async with open_fleet(store) as fleet:
        await fleet.start(*(worker(fleet) for _ in range(3)))

        await fleet.advance(30 * MINUTE, times=10)

        assert fleet.times() == [n * HOUR for n in range(1, 6)]


@pytest.mark.parametrize(("missed", "owed"), [("all", [2, 3, 4]), ("latest", [4]), ("none", [])])
async def test_missed_holds_after_downtime(store, missed, owed, caplog):
    async with open_fleet(store) as fleet:
        await fleet.start(first := worker(fleet, missed=missed))
        await fleet.advance(HOUR)
        await fleet.stop(first)
        await fleet.advance(3.5 * HOUR)

        await fleet.start(worker(fleet, missed=missed), worker(fleet, missed=missed))
        await fleet.advance(30 * MINUTE)

        assert fleet.times() == [n * HOUR for n in (1, *owed, 5)]
        assert sum(it.count for it in caplog.records if it.msg == "Skipped a message") == 3 - len(owed)


async def test_a_tick_that_was_sent_and_not_noted_comes_again_under_its_id(fleet, monkeypatch):
    async def away(*_):
        raise StoreUnavailableError("It is away.")

    await fleet.start(first := worker(fleet))
    with monkeypatch.context() as patch:
        patch.setattr(fleet.store, "update", away)
        with pytest.raises(StoreUnavailableError):
            await fleet.advance(HOUR)
    await fleet.stop(first)

    await fleet.start(worker(fleet))
    await fleet.advance(MINUTE)

    sent, again = fleet.transport.peek("out")
    assert (sent.message_id, sent.body) == (again.message_id, again.body)


async def test_a_long_catch_up_goes_in_batches_and_holds_up_no_other_schedule(fleet):
    bus = worker(fleet, SECOND, missed="all")
    bus.schedule("other", Tick(START, "other"), every=DAY, to="out")
    await fleet.start(bus)
    fleet.clock.time += 365 * DAY

    await fleet._round(bus)

    assert sorted(body["Key"] for body in fleet.sent()) == ["other", *["ticks"] * 100]


@pytest.mark.parametrize("fault", ["raises", "exits", "none", "withheld"])
async def test_a_tick_that_cannot_be_made_is_parked_and_can_be_sent_later(fleet, fault):
    broken = {START + HOUR}

    def make(at):
        if at in broken and fault in ("raises", "exits"):
            raise {"raises": KeyError, "exits": SystemExit}[fault]("rate")
        return None if at in broken and fault == "none" else Tick(at)

    bus = worker(fleet, message=make)
    bus.outgoing(lambda message, context, proceed: None if message.at in broken else proceed())
    await fleet.start(bus)

    await fleet.advance(HOUR, times=2)

    (parked,) = fleet.poisoned()
    assert "servicebus schedules run job --at 2030-01-01T01:00:00.000Z" in parked.reason
    assert fleet.times() == [2 * HOUR]
    broken.clear()
    async with operator(bus) as schedules:
        assert (await schedules.run("job", actor="ada", at=START + HOUR)).message_id == parked.message_id
    assert fleet.times() == [2 * HOUR, HOUR]


async def test_ticks_for_a_missing_queue_are_parked_and_later_ones_arrive(fleet):
    await fleet.start(worker(fleet, to="later"))

    await fleet.advance(HOUR)
    await fleet.connection.declare("later")
    await fleet.advance(HOUR)

    assert [(it.type_name, it.queue) for it in fleet.poisoned()] == [("Tick", "later")]
    assert len(fleet.transport.peek("later")) == 1


@pytest.mark.parametrize(("new_every", "minutes"), [(5 * MINUTE, [5, 10]), (None, [])])
async def test_a_deploy_holds_against_old_workers_and_a_rollback_undoes_it(store, new_every, minutes):
    async with open_fleet(store) as fleet:
        await fleet.start(old := worker(fleet, 2 * MINUTE))
        await fleet.advance(2 * MINUTE)

        await fleet.start(new := worker(fleet, new_every))
        await fleet.advance(MINUTE, times=3)
        await fleet.stop(old)
        await fleet.start(worker(fleet, 2 * MINUTE), worker(fleet, 2 * MINUTE))
        await fleet.advance(MINUTE, times=5)
        assert fleet.times() == [n * MINUTE for n in (2, *minutes)]

        await fleet.stop(new)
        await fleet.advance(10 * SECOND, times=24)
        assert fleet.times()[-2:] == [12 * MINUTE, 14 * MINUTE]


async def test_a_harness_plays_a_rollback(fleet):
    for day, every in enumerate((HOUR, DAY, HOUR)):
        async with Harness(worker(fleet, every), store=fleet.store, start=START + day * DAY) as harness:
            await harness.advance(DAY)

            assert len(harness.sent) == DAY // every


async def test_a_changed_message_takes_effect_and_loses_no_tick_to_the_deploy(fleet):
    await fleet.start(old := worker(fleet, message=Tick(START, "old")))
    await fleet.stop(old)
    await fleet.advance(HOUR + MINUTE)

    await fleet.start(worker(fleet, message=Tick(START, "new")), worker(fleet, message=Tick(START, "old")))
    await fleet.advance(HOUR)

    assert [body["Key"] for body in fleet.sent()] == ["new", "new"]


async def test_old_workers_with_no_schedules_leave_the_first_one_alone(fleet):
    await fleet.start(old := worker(fleet, None))
    await fleet.start(worker(fleet, MINUTE))
    view_of(old).workers[0].schedules._rest_until = 0  # It rests by the event loop's time.
    await fleet.advance(MINUTE, times=2)
    await fleet.stop(old)

    await fleet.start(worker(fleet, None))
    await fleet.advance(MINUTE, times=2)

    assert fleet.times() == [n * MINUTE for n in range(1, 5)]


async def test_an_outage_is_no_sign_that_the_new_workers_are_gone(fleet, monkeypatch):
    async def away(*_):
        raise StoreUnavailableError("It is away.")

    await fleet.start(old := worker(fleet, MINUTE))
    await fleet.start(worker(fleet, HOUR))
    keeper = view_of(old).workers[0].schedules
    await keeper.look()
    with monkeypatch.context() as patch:
        patch.setattr(fleet.store, "find_by_correlation_id", away)
        fleet.clock.time += 5 * MINUTE
        with pytest.raises(StoreUnavailableError):
            await keeper.look()

    await keeper.look()
    await fleet.advance(MINUTE, times=3)

    assert fleet.times() == []


async def test_a_schedule_that_other_workers_keep_out_of_force_is_a_stall(fleet):
    await fleet.start(bus := worker(fleet))
    await fleet.start(worker(fleet, None))

    await fleet.advance(MINUTE, times=11)

    assert "workers that do not have it are in force" in (await bus.health())["stalled"].description


async def test_an_overdue_schedule_is_a_stall_until_it_ticks(fleet):
    await fleet.start(bus := worker(fleet))
    running = view_of(bus).workers[0]
    await fleet.store.timeouts.claim_due(running.schedules.ticks.queue, START + HOUR, 1, 5 * MINUTE)

    await fleet.advance(HOUR + MINUTE)

    (stall,) = (await bus.health())["stalled"].data["stalls"]
    assert (stall["kind"], stall["name"], stall["seconds"]) == ("schedule", "job", 60)
    assert (await gauges(bus))["servicebus.schedule.overdue"] == 60
    await fleet.advance(5 * MINUTE)
    assert (fleet.times(), "stalled" in await bus.health()) == ([HOUR], False)


async def test_a_timer_that_is_lost_is_set_again(fleet):
    await fleet.start(bus := worker(fleet))
    (stored,) = (await SchedulesRow(view_of(bus).adapters().shared, "app").read()).schedules
    await fleet.store.timeouts.delete(stored.timer)

    await fleet.advance(HOUR + MINUTE)

    assert fleet.times() == [HOUR]


async def test_a_pause_outlives_a_deploy_and_shows_until_it_is_resumed(store, caplog):
    async with open_fleet(store) as fleet:
        await fleet.start(old := worker(fleet))
        async with operator(old) as schedules:
            await schedules.pause("job", actor="ada", reason="The bank is down")
        await fleet.advance(HOUR)
        await fleet.stop(old)
        await fleet.start(new := worker(fleet, missed="all"))
        await fleet.advance(HOUR)

        health = await new.health()
        assert (fleet.times(), health["schedulesPaused"].status, "stalled" in health) == (
            [],
            "degraded",
            False,
        )
        assert [it.actor for it in caplog.records if it.msg == "A schedule is paused"] == ["ada"] * 2
        if isinstance(store, str):
            assert any("'job' was paused by ada" in it.text for it in await examine_bus(new))
        assert await gauges(new) == {"servicebus.schedule.overdue": 0, "servicebus.schedule.paused": 1}
        async with operator(new) as schedules:
            await schedules.resume("job", actor="bo")
            await fleet.settle()
            (listed,) = await schedules.list()
        assert fleet.times() == [HOUR, 2 * HOUR]
        assert (listed.status, listed.last_tick, listed.next_tick) == (
            "active",
            START + 2 * HOUR,
            START + 3 * HOUR,
        )
        assert [(it.action, it.actor) for it in listed.actions] == [("pause", "ada"), ("resume", "bo")]
        assert "schedulesPaused" not in await new.health()


async def test_an_endpoint_with_no_schedules_rests_after_one_read_and_writes_nothing(fleet, monkeypatch):
    reads, find = [], fleet.store.find_by_correlation_id
    monkeypatch.setattr(fleet.store, "find_by_correlation_id", lambda *key: reads.append(key) or find(*key))
    await fleet.start(worker(fleet, None))

    await fleet.advance(10 * SECOND, times=12)

    assert len([key for key in reads if key[1] == "schedules"]) == 1
    assert await fleet.store.list_sagas() == []

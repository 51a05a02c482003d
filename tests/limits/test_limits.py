import asyncio
from datetime import timedelta
from itertools import pairwise

import pytest

from servicebus import (
    Bus,
    ConfigurationError,
    Limit,
    Postpone,
    Process,
    RetryPolicy,
    StoreUnavailableError,
    UsageError,
)
from servicebus.formats.waiting import limit_type
from servicebus.stores import InMemorySagaStore, SqliteSagaStore
from servicebus.testing import Harness
from servicebus.workflows import Participant, StepDefinition, StepHandler, Succeeded, WorkflowDefinition
from tests.core.counting import FourMethodStore, Tally, bus_with
from tests.limits.provider import Call, Other, Provider, send_all

SECOND, MINUTE, HOUR = timedelta(seconds=1), timedelta(minutes=1), timedelta(hours=1)


@pytest.fixture
def provider():
    return Provider()


async def deliver_all(harness, bus, messages):
    await send_all(bus, messages)
    await harness.settle()


def nothing_is_left(harness):
    return list(harness.store.timeouts._timeouts) == []


async def test_a_rate_spaces_a_backlog_evenly_in_order_and_holds_up_no_other_handler(provider):
    bus = provider.on(Bus("billing", retry=RetryPolicy(attempts=1)), limit=Limit("provider", rate=20))
    async with Harness(bus) as harness:
        start = harness.now
        await deliver_all(harness, bus, [*map(Call, range(100)), Other()])
        assert (provider.done, provider.others) == ([0], [0])

        await harness.advance(2 * MINUTE)

        assert provider.seconds(start) == [n / 20 for n in range(100)]
        assert (provider.done, harness.poisoned) == ([*range(100)], [])
        assert nothing_is_left(harness)


@pytest.mark.parametrize(("rate", "per"), [(3, SECOND), (5000, SECOND), (2, 24 * HOUR)])
async def test_any_rate_is_kept_with_no_drift(provider, rate, per):
    bus, count = provider.on(limit=Limit("provider", rate=rate, per=per)), 31
    async with Harness(bus) as harness:
        start = harness.now
        await deliver_all(harness, bus, map(Call, range(count)))
        await harness.advance(per * count / rate + SECOND)

        expected = [n * per.total_seconds() / rate for n in range(count)]
        assert provider.seconds(start) == pytest.approx(expected, abs=0.001)


async def test_a_newcomer_goes_behind_those_that_wait(provider):
    bus = provider.on(limit=Limit("provider", rate=1))
    async with Harness(bus) as harness:
        await deliver_all(harness, bus, map(Call, range(3)))
        harness._clock.time += SECOND

        await harness.deliver(Call(3))
        await harness.advance(MINUTE)

        assert provider.done == [0, 1, 2, 3]


async def test_endpoints_share_a_limit_by_its_name(provider):
    buses = [provider.on(Bus(name), limit=Limit("provider", rate=2)) for name in ("one", "two")]
    async with Harness(*buses) as harness:
        start = harness.now
        for number in range(5):
            await harness.deliver(Call(number))
        await harness.advance(MINUTE)

        assert provider.seconds(start) == [n / 2 for n in range(10)]


async def test_each_key_has_its_own_limit_and_its_row_goes_after_use(provider):
    bus = provider.on(limit=Limit("provider", rate=1, key=lambda call: call.tenant))
    async with Harness(bus) as harness:
        start = harness.now
        await deliver_all(harness, bus, [*map(Call, range(50)), Call(50, "zeta"), Call(51, "zeta")])
        await harness.advance(MINUTE)

        assert (provider.seconds(start, "acme"), provider.seconds(start, "zeta")) == ([*range(50)], [0, 1])
        assert len(await harness.store.list_sagas(data_type=limit_type("provider"))) == 2
        await harness.advance(2 * HOUR)
        assert await harness.store.list_sagas() == []


@pytest.mark.parametrize("tenant", ["", "\0", "x" * 600])
async def test_a_message_with_no_usable_key_is_parked_with_the_reason(provider, tenant):
    bus = provider.on(limit=Limit("provider", rate=1, key=lambda call: call.tenant))
    async with Harness(bus, raise_errors=False) as harness:
        await harness.deliver(Call(0, tenant))

        assert ["The key of the limit 'provider'" in it.reason for it in harness.poisoned] == [True]


async def test_a_concurrency_is_kept_and_needs_no_time(provider):
    bus = provider.on(limit=Limit("provider", concurrency=3))
    async with Harness(bus) as harness:
        await deliver_all(harness, bus, map(Call, range(40)))

        assert (sorted(provider.done), provider.most_running) == ([*range(40)], 3)


async def test_the_share_of_a_dead_worker_comes_back(provider):
    bus = provider.on(limit=Limit("provider", concurrency=1))
    async with Harness(bus) as harness:
        lapses = int(harness.now.timestamp() * 1000) + 2000
        await harness.store.insert(
            limit_type("provider"), {"correlationId": "*", "running": {"dead": [1, lapses]}}
        )
        start = harness.now

        await harness.deliver(Call(0))
        await harness.advance(MINUTE)

        assert provider.seconds(start) == [2]


async def test_a_provider_that_is_down_for_an_hour_parks_nothing_and_gets_only_probes(provider):
    bus = provider.on(limit=Limit("provider", rate=20, concurrency=5, trip_after=10))
    async with Harness(bus, raise_errors=False) as harness:
        provider.down, start = True, harness.now
        for minute in range(60):
            await deliver_all(harness, bus, map(Call, range(20 * minute, 20 * minute + 20)))
            await harness.advance(MINUTE)
        probes = provider.seconds(start)[9:]
        gaps = [round(after - before) for before, after in pairwise(probes)]
        assert gaps == [1, 2, 4, 8, 16, 32, *[60] * 58]
        tripped = (await bus.health())["limitTripped"]
        assert (tripped.status, "ConnectionError: The provider is down" in tripped.description) == (
            "degraded",
            True,
        )

        provider.down = False
        await harness.advance(3 * MINUTE)

        assert (sorted(provider.done), harness.poisoned) == ([*range(1200)], [])
        assert max(attempt for *_, attempt in provider.calls) == 2
        assert "limitTripped" not in await bus.health()


async def test_failures_in_hand_when_it_trips_spend_no_attempt(provider):
    bus = provider.on(Bus("billing", retry=RetryPolicy(attempts=1)), limit=Limit("provider", trip_after=3))
    async with Harness(bus, raise_errors=False) as harness:
        provider.down = True
        await deliver_all(harness, bus, map(Call, range(30)))
        provider.down = False
        await harness.advance(MINUTE)

        assert (sorted(provider.done), harness.poisoned) == ([*range(30)], [])


async def test_one_bad_message_among_good_ones_trips_nothing_and_is_parked(provider):
    bus = provider.on(limit=Limit("provider", trip_after=2))
    async with Harness(bus, raise_errors=False) as harness:
        provider.bad = {1}
        for number in range(3):
            await harness.deliver(Call(number))
        for _ in range(10):
            await harness.advance(MINUTE)
            assert "limitTripped" not in await bus.health()

        assert [(entry.error_type, entry.attempts) for entry in harness.poisoned] == [("ValueError", 10)]


async def test_a_run_of_bad_messages_trips_it_once_and_they_are_all_parked(provider):
    bus = provider.on(limit=Limit("provider", trip_after=3))
    async with Harness(bus, raise_errors=False) as harness:
        provider.bad = range(8)
        for number in range(9):
            await harness.deliver(Call(number))
        assert "limitTripped" in await bus.health()

        await harness.advance(HOUR)

        assert (provider.done, len(harness.poisoned)) == ([8], 8)
        assert "limitTripped" not in await bus.health()


async def test_terminal_errors_trip_nothing_and_are_parked_even_as_probes(provider):
    bus = provider.on(limit=Limit("provider", trip_after=2))
    async with Harness(bus, raise_errors=False) as harness:
        provider.refused = range(10)
        await deliver_all(harness, bus, map(Call, range(5)))
        assert (len(harness.poisoned), "limitTripped" in await bus.health()) == (5, False)

        provider.bad = {20, 21}
        await deliver_all(harness, bus, [Call(20), Call(21)])
        await harness.deliver(Call(5))
        await harness.advance(MINUTE)

        assert (len(harness.poisoned), "limitTripped" in await bus.health()) == (6, True)


async def test_one_tenants_outage_stops_only_that_tenant(provider):
    bus = provider.on(limit=Limit("provider", trip_after=2, key=lambda call: call.tenant))
    async with Harness(bus, raise_errors=False) as harness:
        provider.down = "acme"
        for call in (Call(0), Call(1), Call(2), Call(3, "zeta")):
            await harness.deliver(call)

        assert [message.number for _, message, _ in provider.calls] == [0, 1, 3]
        assert "for the key 'acme'" in (await bus.health())["limitTripped"].description


async def test_postpone_spends_no_attempt_and_trips_nothing(provider):
    bus = provider.on(Bus("billing", retry=RetryPolicy(attempts=1)), limit=Limit("provider", trip_after=1))
    async with Harness(bus) as harness:
        provider.postponed, start = {0: HOUR}, harness.now
        await harness.deliver(Call(0))
        await harness.advance(20 * HOUR)
        provider.postponed = {}
        await harness.advance(HOUR)

        assert provider.seconds(start) == [3600 * n for n in range(22)]
        assert ({attempt for *_, attempt in provider.calls}, provider.done) == ({1}, [0])


@pytest.mark.parametrize("after", [60, timedelta(0), timedelta(days=400)])
def test_postpone_needs_a_time(after):
    with pytest.raises(UsageError, match="needs a timedelta above zero"):
        Postpone(after)


async def test_while_the_store_is_down_a_limit_admits_nothing(provider):
    class Store(InMemorySagaStore):
        down = True

        async def insert(self, *arguments):
            if self.down:
                raise StoreUnavailableError("It is down.")
            return await super().insert(*arguments)

    bus = provider.on(Bus("billing", retry=RetryPolicy(attempts=1)), limit=Limit("provider", rate=100))
    async with Harness(bus, store=(store := Store())) as harness:
        await deliver_all(harness, bus, [Call(0), Other()])
        await harness.advance(MINUTE)
        assert (provider.calls, provider.others) == ([], [0])

        store.down = False
        await harness.advance(MINUTE)

        assert (provider.done, harness.poisoned) == ([0], [])


@pytest.mark.parametrize("transactional", [False, True])
async def test_a_process_takes_a_limit_and_a_repeat_takes_no_permit(tmp_path, transactional):
    process, times = Process("Tally", Tally, correlate_by="tenant"), []

    @process.starts_with(limit=Limit("provider", rate=1, concurrency=1), transactional=transactional)
    async def charge(message: Call, data, context):
        times.append(context.now)
        data.count += 1

    async with Harness(bus := bus_with(process), store=SqliteSagaStore(tmp_path / "sagas.db")) as harness:
        await harness.deliver(Call(0), message_id="first")
        await harness.deliver(Call(0), message_id="first")
        await deliver_all(harness, bus, map(Call, range(1, 20)))
        await harness.advance(MINUTE)

        assert times == [times[0] + n * SECOND for n in range(20)]
        assert len(await bus.history(process, "acme")) == (await harness.find(process, "acme")).count == 20


async def test_a_def_handler_and_a_participant_take_a_limit():
    limit, times = Limit("provider", rate=1, key=lambda it: getattr(it, "tenant", None) or it.key[:4]), []
    checkout = WorkflowDefinition("checkout", 1, [StepDefinition("charge", "billing")])

    class Charge(StepHandler):
        async def execute(self, context):
            times.append(context.now)
            return Succeeded()

        async def compensate(self, context):
            return Succeeded()

    bus = Bus("billing")
    bus.include(checkout, Participant(checkout, "charge", Charge(), limit=limit))

    @bus.handler(limit=limit)
    def call(message: Call, context):
        times.append(context.now)

    async with Harness(bus) as harness:
        await harness.deliver(Call(0))
        for key in ("acme-1", "acme-2"):
            await bus.workflow(checkout).start(key)
        await harness.advance(5 * SECOND)

        assert times == [times[0] + n * SECOND for n in range(3)]


@pytest.mark.parametrize(("new", "seconds"), [(Limit("provider", rate=100), 0.04), (None, 180)])
async def test_a_backlog_follows_a_deploy_that_changes_or_removes_its_limit(provider, new, seconds):
    old = provider.on(limit=Limit("provider", rate=1, per=SECOND * 5))
    async with Harness(old) as before:
        await deliver_all(before, old, map(Call, range(5)))
    start = before.now + 5 * SECOND
    async with Harness(provider.on(limit=new), store=before.store, start=start) as harness:
        await harness.advance(HOUR)

        assert provider.done == [*range(5)]
        assert provider.seconds(start)[-1] == pytest.approx(seconds, abs=0.011)


async def test_a_list_whose_timer_was_never_set_is_found_by_a_last_look(provider):
    bus = provider.on(limit=Limit("provider", rate=1))
    async with Harness(bus) as harness:
        await deliver_all(harness, bus, [Call(0), Call(1)])
        await harness.advance(2 * SECOND)
        await harness.deliver(Call(2))
        lists = harness._workers[0].runtime.admission.lists

        async def die(_):
            del lists.set_timer

        lists.set_timer = die
        await harness.deliver(Call(3))
        await harness.advance(30 * SECOND)
        assert provider.done == [0, 1, 2]

        await harness.advance(MINUTE)
        assert provider.done == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "limits nothing"),
        ({"rate": 0}, "rate of the limit 'provider' must be a whole number"),
        ({"rate": 0.5}, "rate of the limit"),
        ({"concurrency": True}, "concurrency of the limit"),
        ({"trip_after": "3"}, "trip_after of the limit"),
        ({"rate": 1, "per": 1}, "must be a timedelta"),
        ({"rate": 1, "per": timedelta(0)}, "is zero"),
        ({"concurrency": 1, "per": MINUTE}, "a per and no rate"),
        ({"rate": 1, "key": "tenant"}, "a plain function of the message"),
        ({"rate": 1, "key": asyncio.sleep}, "a plain function of the message"),
    ],
)
def test_a_wrong_limit_is_refused_with_the_cause(options, text):
    with pytest.raises(ConfigurationError, match=text):
        Limit("provider", **options)


def test_a_wrong_use_of_a_limit_is_refused_at_start_up(provider, monkeypatch):
    monkeypatch.delenv("SERVICEBUS_STORE", raising=False)
    limit, broker = Limit("provider", rate=1), "amqp://127.0.0.1"
    with pytest.raises(ConfigurationError, match="The limit of call is 20"):
        provider.on(limit=20)
    for store, text in ((None, "Pass store="), ("memory://", "memory store"), (FourMethodStore(), "lacks")):
        with pytest.raises(
            ConfigurationError, match=f"limit 'provider' needs a store that all workers share.*{text}"
        ):
            provider.on(Bus("billing", transport=broker, store=store), limit=limit).check()
    bus = provider.on(Bus("billing", transport="memory://", store="memory://"), limit=limit)
    bus.handler(provider.other, name="again", limit=Limit("provider", rate=2))
    with pytest.raises(ConfigurationError, match="Two limits are called 'provider'"):
        bus.check()

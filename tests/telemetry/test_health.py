import asyncio
from contextlib import nullcontext, suppress
from datetime import timedelta

import pytest

from servicebus import Bus, ConfigurationError, Health, UsageError
from servicebus.telemetry import health
from tests.core.counting import Open, bus_with, counter
from tests.waiting import eventually


def new_bus():
    return bus_with(counter(), transport="memory://", store="memory://")


async def statuses(bus, **options):
    return {name: found.status for name, found in (await bus.health(**options)).items()}


async def test_the_built_in_checks_follow_the_bus():
    bus = new_bus()
    assert await statuses(bus) == {"producerConnectivity": "unhealthy"}

    async with bus:
        assert await statuses(bus) == {"producerConnectivity": "healthy"}
        async with bus.consuming():
            assert list((await statuses(bus)).values()) == ["healthy"] * 3
            await bus.send(Open("a"))

            async def idle():
                return (await statuses(bus, idle_after=timedelta(milliseconds=1)))[
                    "consumerBusy"
                ] == "degraded"

            await eventually(idle)
            assert (await statuses(bus, idle_after=timedelta(hours=1)))["consumerBusy"] == "healthy"
        assert (await statuses(bus))["consumerConnectivity"] == "unhealthy"


async def test_a_check_that_fails_in_any_way_is_unhealthy_and_spares_the_others(monkeypatch):
    monkeypatch.setattr(health, "CHECK_SECONDS", 0.2)
    bus = new_bus()
    pool = bus.resource(lambda: nullcontext("the pool"))

    @bus.health_check
    async def fine():
        return Health("degraded", pool.get())

    @bus.health_check
    async def raises():
        raise OSError("postgresql://shop:hunter2@localhost is away")

    @bus.health_check
    async def hangs():
        await asyncio.Event().wait()

    @bus.health_check
    async def cancelled():
        raise asyncio.CancelledError

    @bus.health_check
    async def vague():
        return True

    async with bus.consuming():
        found = await bus.health()

    assert found["fine"] == Health("degraded", "the pool")
    assert found["raises"] == Health("unhealthy", "OSError: postgresql://shop:***@localhost is away")
    assert found["hangs"] == Health("unhealthy", "The check took more than 0.2 s.")
    assert found["cancelled"].status == found["vague"].status == "unhealthy"


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit


@pytest.mark.parametrize(
    "error",
    [
        SystemExit(1),
        GeneratorExit(),
        KeyboardInterrupt(),
        BaseExceptionGroup("", [SystemExit()]),
        Unprintable(),
    ],
    ids=lambda error: type(error).__name__,
)
async def test_whatever_a_check_raises_fails_it_alone(error):
    bus = new_bus()

    @bus.health_check
    async def raises():
        await asyncio.sleep(0)
        raise error

    async with bus:
        found = await bus.health()

    assert (found["raises"].status, found["producerConnectivity"].status) == ("unhealthy", "healthy")
    assert found["raises"].description.startswith(type(error).__name__)


async def test_a_check_that_ignores_its_cancellation_holds_up_nothing_and_does_not_pile_up(monkeypatch):
    monkeypatch.setattr(health, "CHECK_SECONDS", 0.2)
    bus, released, runs = new_bus(), asyncio.Event(), []

    @bus.health_check
    async def stubborn():
        runs.append(asyncio.current_task())
        while not released.is_set():
            with suppress(asyncio.CancelledError):
                await released.wait()
        return Health("healthy")

    async with bus:
        found = [(await statuses(bus))["stubborn"] for _ in range(3)]
        released.set()
        assert (found, len(runs)) == (["unhealthy"] * 3, 1)
        await runs[0]
        assert (await statuses(bus))["stubborn"] == "healthy"


def test_a_wrong_check_is_refused():
    bus = Bus("checked")

    @bus.health_check
    async def database(): ...

    async def needy(pool): ...

    def blocking(): ...

    for check, words in ((database, "already"), (blocking, "async def"), (needy, "needy")):
        with pytest.raises(ConfigurationError, match=words):
            bus.health_check(check)
    with pytest.raises(UsageError, match="not a status"):
        Health("fine")

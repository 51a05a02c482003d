import asyncio
import re
import shutil
from pathlib import Path

import pytest

from servicebus.cli.exits import Exit
from servicebus.dashboard.serving import serving
from servicebus.stores import InMemorySagaStore
from servicebus.transports import InMemoryTransport
from tests.dashboard.api_client import at, at_url
from tests.dashboard.api_shop import Add, Bill, shop
from tests.hosting.project import COMMAND, assert_one_line, project_in
from tests.waiting import eventually

CHANGED = ["message_received", "state_changed"]


class Watched(InMemorySagaStore):
    """Its searches wait while `open` is clear."""

    def __init__(self):
        super().__init__()
        self.open, self.pollers = asyncio.Event(), set()
        self.open.set()

    async def newest_sagas(self, data_type, **query):
        if query["limit"] != 51:
            self.pollers.add(asyncio.current_task())
            await self.open.wait()
        return await super().newest_sagas(data_type, **query)


@pytest.fixture
def bus():
    return shop(transport=InMemoryTransport(), store=Watched())


@pytest.fixture
async def api(bus, monkeypatch):
    monkeypatch.setattr("servicebus.operations.events.POLL_SECONDS", 0.01)
    monkeypatch.setattr("servicebus.operations.events.WINDOW", 4)
    async with bus.consuming(), serving(bus) as url, at_url(url) as client:
        yield client


def names(events, key):
    return [it["event"].removeprefix("saga:") for it in events if it["key"] == key]


async def test_each_transition_is_told_once_even_between_two_looks(bus, api):
    await api.add("before")
    before = await api.reached("Order", "before")
    await eventually(lambda: bus._wiring.clock.now().isoformat()[:23] > before["updated_at"][:23])
    async with api.listening() as events:
        bus.store.open.clear()
        for key, then in (("a", ""), ("a", "complete"), ("b", "fail"), ("c", "undo")):
            await api.add(key, then=then)
        await api.reached("Order", "c", open=False)
        bus.store.open.set()
        await eventually(lambda: "failed" in names(events, "c"))
        await api.add("before")
        await eventually(lambda: len(names(events, "before")) == 2)

    assert names(events, "a") == ["started", *CHANGED, *CHANGED, "completed"]
    assert names(events, "b") == ["started", *CHANGED, "failed"]
    assert names(events, "c") == ["started", *CHANGED, "compensating", *CHANGED, "failed"]
    assert names(events, "before") == CHANGED
    assert [it["id"] for it in events] == sorted({it["id"] for it in events})


async def test_a_filter_holds_and_a_saga_with_no_history_is_told_too(bus, api):
    async with api.listening(saga="Invoice") as invoices, api.listening() as everything:
        await api.add("order")
        await bus.send(Bill(), headers={"CorrelationKey": "bill"})
        await eventually(lambda: names(everything, "order") and len(invoices) == 4)

    assert (names(invoices, "bill"), names(invoices, "order")) == (["started", *CHANGED], [])
    await api.get("/subscribe", 404, saga="Nope")


async def test_too_many_at_once_make_a_gap_and_a_named_key_is_watched_however_old(bus, api):
    async with api.listening(saga="Order", key="0") as events:
        bus.store.open.clear()
        for n in range(10):
            await bus.send(Add(), headers={"CorrelationKey": str(n)})
        await api.reached("Order", "9")
        bus.store.open.set()
        await eventually(lambda: names(events, "0"))
        await api.add("0", then="complete")
        await eventually(lambda: "completed" in names(events, "0"))

    assert {it["key"] for it in events} == {None, "0"}
    assert "gap" in names(events, None)


async def test_subscribers_share_a_poll_which_ends_with_the_last(bus, api, monkeypatch):
    monkeypatch.setattr("servicebus.dashboard.routes.search.HEARTBEAT_SECONDS", 0.01)
    async with api.listening() as first, api.listening():
        await eventually(lambda: names(first, None).count("heartbeat") > 5)
        assert len(bus.store.pollers) == len(bus.saga_stores)

    await eventually(lambda: all(task.done() for task in bus.store.pollers))


async def test_scenario_21_a_publish_from_the_command_line_shows_everywhere(tmp_path):
    with project_in(tmp_path) as project:
        shutil.copy(Path(__file__).with_name("api_shop.py"), tmp_path / "app.py")
        assert_one_line(project.cli("dashboard", "app:bus"), Exit.CONFIGURATION, "no database")
        project.start()
        server = project.launch([*COMMAND, "dashboard", "app:bus", "--port", "0", "--actor", "on-call"])
        url = (await eventually(lambda: re.search(r"http://127.0.0.1:\d+/", server.log.read_text())))[0]
        async with at_url(url) as api, api.listening() as first, api.listening(saga="Order") as second:
            for once, body in (("x", "{}"), ("x", "{}"), ("y", '{"then": "complete"}')):
                keys = ("--correlation-key", "A/17", "--idempotency-key", once)
                await asyncio.to_thread(project.json, "send", "Add", body, "--publish", *keys)
            await eventually(lambda: all("completed" in names(it, "A/17") for it in (first, second)))

            assert (
                names(first, "A/17") == names(second, "A/17") == ["started", *CHANGED, *CHANGED, "completed"]
            )
            assert [it["key"] for it in (await api.get("/instances"))["items"]] == ["A/17"]
            assert (await api.get(at("Order", "A/17")))["state"] == {"total": "2"}
            assert len((await api.get(at("Order", "A/17", "/history")))["entries"]) == 2
            assert (await api.get(at("Order", "A/18"), 404))["code"] == "NOT_FOUND"
            assert (await api.get("/instances", 400, limit=1001))["code"] == "VALIDATION_ERROR"
            assert (await api.get("/describe"))["user"] == "on-call"
            proxied = await api.http.get("api/v1/sagas/describe", headers={"x-real-ip": "192.0.2.1"})
            assert proxied.status_code == 403
            assert await asyncio.to_thread(server.stop) == 0
        assert len(server.log.read_text().splitlines()) == 1

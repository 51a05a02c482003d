"""What the overview knows of workers, trouble, limits, pauses and schedules."""

import asyncio
import logging
import os
import socket
from datetime import UTC, datetime, timedelta

import pytest

from servicebus import Bus
from servicebus.errors import StoreUnavailableError
from servicebus.formats.heartbeats import HEARTBEATS
from servicebus.operations import readings
from servicebus.operations.doctor import examine_bus
from servicebus.stores import InMemorySagaStore
from servicebus.stores.sqlite import SqliteSagaStore
from servicebus.testing.store_contract.documents import record
from servicebus.transports import InMemoryTransport
from tests.dashboard.api_client import client_of
from tests.dashboard.troubled_shop import HOUR, Mail, Shop, Step, Tick, hurry
from tests.field.site import ClockAhead
from tests.waiting import eventually


@pytest.fixture(autouse=True)
def _hurried(monkeypatch):
    hurry(monkeypatch)
    monkeypatch.setattr(readings, "_LONGEST_REST_SECONDS", 0)


@pytest.fixture
def file(tmp_path):
    return [f"sqlite:///{tmp_path}/bus.db"] * 2


@pytest.fixture(params=["sqlite", "postgresql", "rabbitmq+mongodb"])
def urls(request, file):
    names = {"postgresql": ["postgres_url"] * 2, "rabbitmq+mongodb": ["amqp_url", "mongo_url"]}
    return [request.getfixturevalue(it) for it in names.get(request.param, ())] or file


async def endpoint(api, condition=lambda _: True, path="/workers"):
    return (await api.until(path, lambda it: condition(it["endpoints"][0])))["endpoints"][0]


def totals(it):
    return [sum(minute[name] for minute in it["minutes"]) for name in ("handled", "retried", "parked")]


async def test_counts_are_exact_and_outlive_their_worker_and_each_trouble_names_its_saga(urls):
    shop = Shop(*urls)
    async with client_of(Shop(*urls).bus) as api:
        async with shop.bus.consuming():
            for key, then in (("a", "park"), ("b", "fail"), ("c", "remind")):
                await shop.start(key, then)
            await shop.bus.send(Step("a", "park"))
            await shop.bus.send(Step("never", "park"))
            for tenant in ("acme", "acme", "acme", "zenith", "zenith"):
                await shop.bus.send(Mail(tenant))
            [limit] = (await endpoint(api, lambda it: it["limits"][0]["waiting"] == 3, "/controls"))["limits"]
            assert (limit["state"], limit["more_waiting"]) == ("limiting", False)
            # The three that wait for the limit have been delivered, and not handled.
            [worker] = (await endpoint(api, lambda it: totals(it) == [6, 1, 3]))["workers"]
            assert (worker["state"], worker["pid"]) == ("live", os.getpid())
            [retried] = (await api.until("/trouble/retrying", lambda it: it["count"]))["items"]
        assert (retried["key"], retried["status"], retried["what"]) == (
            "b",
            "running",
            "Step failed on attempt 1",
        )
        assert retried["detail"] == "ValueError: The depot is busy"

        stuck = await api.until("/trouble/stuck", lambda it: sum(row["messages"] for row in it["items"]) == 3)
        rows = {(it["saga"], it["key"], it["status"], it["messages"]) for it in stuck["items"]}
        assert rows == {("shop.Order", "a", "running", 2), ("shop.Order", "never", None, 1)}
        second = await api.get("/trouble/stuck", limit=1, offset=1)
        assert (second["count"], second["items"]) == (2, stuck["items"][1:])

        stopped = await endpoint(api)
        assert (stopped["live"], stopped["silent"], stopped["workers"][0]["state"]) == (None, 0, "stopped")
        assert "not known whether any runs" in stopped["unknown"]
        async with (again := Shop(*urls)).bus.consuming():
            await again.start("d")
            both = await endpoint(api, lambda it: totals(it)[0] > 6)
        assert (totals(both), [it["state"] for it in both["workers"]]) == ([7, 1, 3], ["live", "stopped"])
        assert (await api.get("/trouble"))["late"]["count"] == 0

    async with client_of(Shop(*urls, clock=ClockAhead(2 * HOUR)).bus) as later:
        [late] = (await later.get("/trouble/late"))["items"]
        assert (late["key"], late["what"], late["status"]) == ("c", "The timeout Remind", "running")
        assert (await endpoint(later))["workers"] == []


async def test_each_saga_that_hangs_is_named_until_it_moves(file):
    shop = Shop(*file)
    async with shop.bus.consuming(), client_of(shop.bus) as api:
        try:
            await asyncio.gather(shop.start("a", "hang"), shop.start("b", "hang"))
            await api.until(
                "/trouble/stalled",
                lambda page: {it["key"] for it in page["items"] if it["status"] == "running"} == {"a", "b"},
            )
            warnings = [it.text for it in await examine_bus(Shop(*file).bus) if it.level == "warning"]
            assert any(it.startswith("shop.Order has stalled.") for it in warnings), warnings
        finally:
            shop.unhung.set()
        await api.until(
            "/trouble", lambda it: it["stalled"] == {"count": 0, "more": False, "problems": [], "unknown": []}
        )


async def test_old_rows_of_any_endpoint_go_and_a_live_worker_writes_its_own_again(file):
    async def rows():
        return [it.data["endpoint"] for it in await bus.store.list_sagas(data_type=HEARTBEATS)]

    async def are(*names):
        return await rows() == list(names)

    async with Bus("gone", transport=file[0], store=file[1], clock=ClockAhead(-2 * HOUR)).consuming():
        pass
    async with (bus := Bus("shop", transport=file[0], store=file[1])), bus.store:
        assert await rows() == ["gone"]
        async with bus.consuming():
            await eventually(lambda: are("shop"))
            [own] = await bus.store.list_sagas(data_type=HEARTBEATS)
            await bus.store.delete(*own.key)
            await eventually(lambda: are("shop"))


@pytest.mark.parametrize("hangs", [False, True])
async def test_a_worker_that_cannot_save_its_heartbeat_works_on_and_catches_up(tmp_path, monkeypatch, hangs):
    class Refusing(SqliteSagaStore):
        refused = 0
        mended = False

        async def insert(self, data_type, data):
            if data_type == HEARTBEATS and not self.mended:
                self.refused += 1
                await asyncio.sleep(3600 if hangs else 0)
                raise StoreUnavailableError("It is read-only.")
            return await super().insert(data_type, data)

    monkeypatch.setattr("servicebus.endpoint.heartbeat.PATIENCE_SECONDS", 0.3)
    shop = Shop(InMemoryTransport(), store := Refusing(tmp_path / "bus.db"))
    async with shop.bus.consuming(), client_of(shop.bus) as api:
        await shop.start("a")
        await eventually(lambda: store.refused > 2)
        assert shop.bus.ready
        assert not {"serverOutage", "stalled"} & (await shop.bus.health()).keys()
        assert (await endpoint(api))["live"] is None
        store.mended = True
        await endpoint(api, lambda it: (it["live"], totals(it)) == (1, [1, 0, 0]))


async def test_without_a_shared_store_workers_are_not_known():
    on_a_broker = Bus("plain", transport="amqp://127.0.0.1")
    async with client_of(
        on_a_broker, Bus("own", transport=InMemoryTransport(), store=InMemorySagaStore())
    ) as api:
        for it in (await api.get("/workers"))["endpoints"]:
            assert (it["live"], it["problem"], "are not known" in it["unknown"]) == (None, None, True)
        assert len((await api.get("/trouble/stalled"))["unknown"]) == 2
        assert [it["pausable"] for it in (await api.get("/controls"))["endpoints"]] == [False, True]
        assert "share no store" in (await api.post("/endpoints/plain/pause", {}, 400))["message"]


async def test_effects_count_as_unconfirmed_only_after_a_minute_and_the_list_is_bounded(file):
    async with (bus := Shop(*file).bus), bus.store, client_of(bus) as api:

        async def save(key, age):
            row = record(key, effects={f"{key}-1": 0, f"{key}-2": 0})
            for effect in row["_saga"]["effects"]:
                effect["createdAt"] = int((datetime.now(UTC) - timedelta(seconds=age)).timestamp() * 1000)
            await bus.store.insert("shop.Order", row)

        await asyncio.gather(save("just now", 0), save("old", 600))
        [it] = (await api.get("/trouble/unconfirmed"))["items"]
        assert (it["key"], it["messages"], it["detail"], it["what"]) == (
            "old",
            2,
            "Charge",
            "Not recorded as sent",
        )
        await asyncio.gather(*(save(str(n), 120) for n in range(200)))
        counted = (await api.get("/trouble"))["unconfirmed"]
        assert (counted["count"], counted["more"]) == (200, True)


async def test_a_server_that_refuses_or_is_silent_is_named_without_its_password(monkeypatch):
    monkeypatch.setattr(readings, "_PATIENCE_SECONDS", 0.3)
    with socket.socket() as deaf, socket.create_server(("127.0.0.1", 0)) as mute:
        deaf.bind(("127.0.0.1", 0))
        broker, store = (f"127.0.0.1:{it.getsockname()[1]}" for it in (deaf, mute))
        shop = Shop(
            f"amqp://app:hunter2@{broker}", f"postgresql://app:hunter2@{store}/shop?connect_timeout=2"
        )
        async with client_of(shop.bus) as api:
            paths = ("/overview", "/trouble", "/workers", "/controls")
            seen, trouble, *others = await asyncio.gather(*map(api.get, paths))
    assert all(broker in it["problem"] for it in seen["queues"])
    of_the_store = [*seen["sagas"], *seen["timeouts"], *(it["endpoints"][0] for it in others)]
    assert all(store in it["problem"] for it in of_the_store)
    assert all(it["problems"] or it["unknown"] for it in trouble.values())


async def test_actions_name_who_took_them_and_are_refused_when_read_only(file, caplog):
    shop, schedule = Shop(*file), "/endpoints/shop/schedules/new%2Fyear"
    caplog.set_level(logging.WARNING, "servicebus.dashboard.audit")
    async with (
        shop.bus.consuming(),
        client_of(Shop(*file).bus, user=lambda _: "ops") as api,
        client_of(shop.bus, read_only=True) as viewer,
    ):
        await endpoint(api, lambda it: it["schedules"][0]["status"] == "active", "/controls")
        for path in ("/endpoints/shop/pause", f"{schedule}/pause", f"{schedule}/run"):
            await viewer.post(path, {}, 403)
        for changed in (True, False):
            answer = await api.post("/endpoints/shop/pause", {"type": "Tick", "reason": "Audit "})
            assert answer == {"changed": changed}
        await api.post(f"{schedule}/pause", {"reason": "Holiday"})
        await eventually(lambda: _is_paused(shop.bus))
        await api.post(f"{schedule}/run", {}, 202)

        seen = await endpoint(viewer, lambda it: it["pauses"][0]["waiting"] == 1, "/controls")
        assert [(it["name"], it["actor"], it["reason"]) for it in seen["pauses"]] == [
            ("Tick", "ops", "Audit")
        ]
        actions = [(it["action"], it["actor"]) for it in seen["schedules"][0]["actions"]]
        assert (actions, shop.ticks) == ([("pause", "ops"), ("run", "ops")], [])
        await api.post("/endpoints/shop/resume", {"type": "Tick"})
        assert (await api.post(f"{schedule}/resume", {}))["status"] == "active"
        await eventually(lambda: shop.ticks == [Tick()])
        await endpoint(api, lambda it: totals(it) == [1, 0, 0])

        assert "Tick" in (await api.post("/endpoints/shop/pause", {"type": "Tik"}, 400))["message"]
        await api.post("/endpoints/other/pause", {}, 404)
        await api.post("/endpoints/shop/schedules/other/run", {}, 404)
    done = [it.operation for it in caplog.records if getattr(it, "user", "") == "ops" and it.status < 400]
    assert done == ["change_pause"] * 2 + [
        "change_schedule",
        "run_schedule",
        "change_pause",
        "change_schedule",
    ]


async def _is_paused(bus):
    return "paused" in await bus.health()

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from jsonschema import Draft202012Validator, ValidationError

from servicebus import Bus
from servicebus.dsl import define_saga
from servicebus.errors import StoreUnavailableError
from servicebus.messages import headers as h
from servicebus.ports.store import TimeoutRecord
from servicebus.stores import InMemorySagaStore
from servicebus.testing.store_contract.documents import at as second
from servicebus.testing.store_contract.documents import record
from servicebus.transports import InMemoryTransport
from tests.dashboard.api_client import BASE, DESCRIPTION, at, check, client_of
from tests.dashboard.api_shop import Add, Pack, checkout, order, shop
from tests.operations.parking import failed, park, waiting_in
from tests.waiting import eventually


@pytest.fixture
def bus():
    return shop(transport=InMemoryTransport(), store=InMemorySagaStore())


@pytest.fixture
async def api(bus):
    async with bus.consuming(), client_of(bus) as client:
        yield client


def ago(seconds):
    return (datetime.now(UTC) - second(0)).total_seconds() - seconds


async def keys(api, **query):
    """Through all pages."""
    page = await api.get("/instances", **query)
    found = [(it["saga"], it["key"]) for it in page["items"]]
    return found + (await keys(api, **query | {"after": page["next"]}) if page["next"] else [])


async def test_the_description_is_served_and_a_wrong_answer_would_be_noticed(api):
    served = (await api.http.get(f"{BASE}/openapi.json")).json()
    assert served["paths"] == DESCRIPTION["paths"]
    for schema in served["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)
    about = await api.get("/describe")
    assert (about["endpoint"], about["read_only"], about["user"]) == ("shop", False, "local@127.0.0.1")
    for wrong in (about | {"more": 1}, about | {"read_only": "no"}, {}):
        with pytest.raises(ValidationError):
            check("get", "/describe", 200, wrong)


async def test_definitions_are_found_by_either_name(api):
    styles = {it["name"]: it["style"] for it in (await api.get("/sagas"))["items"]}
    assert (styles["Order"], styles["checkout"]) == ("pure", "workflow")
    assert (await api.get("/sagas/Order"))["signals"] == [{"name": "note", "fields": ["text"]}]
    assert [it["name"] for it in (await api.get("/sagas/shop.checkout"))["steps"]] == ["charge"]
    assert "shop.Order" in (await api.get("/sagas/Ordr", 404))["message"]


@pytest.mark.parametrize("key", ["a/history", "100%2F", "..", "é ?#+<b>", "/api/v1/sagas/"])
async def test_any_key_round_trips(api, key):
    await api.add(key)
    assert (await api.reached("Order", key))["key"] == key
    assert (await api.get(at("Order", key, "/history")))["key"] == key


async def test_a_saga_shows_what_it_waits_for_and_whom_it_knows(api):
    await api.add("42", then="fan out")
    await api.reached("Invoice", "42")
    child = await api.reached("Parcel", "Order:42:1:0")
    box = await api.reached("Parcel", "box")
    found = await api.get(at("Order", "42"))

    def related(saga):
        return {(it["relation"], it["saga"], it["key"], it["status"]) for it in saga["related"]}

    assert related(found) == {
        ("same_key", "shop.Invoice", "42", "running"),
        ("child", "shop.Parcel", "Order:42:1:0", "running"),
    }
    assert related(child) == {("parent", "shop.Order", "42", "running")}
    assert related(box) == {("addressed", "shop.Order", "42", "running")}
    assert (found["state"], len(found["timeouts"]), len(found["delayed"])) == ({"total": "1"}, 1, 1)
    assert (await api.get(at("Invoice", "42", "/history")))["entries"] == []


async def test_history_is_paged_newest_first_past_the_record(api):
    for _ in range(40):
        await api.add("42")
    await api.reached("Order", "42", version=40)
    entries, query = [], {}
    while query is not None:
        page = await api.get(at("Order", "42", "/history"), limit=7, **query)
        entries += page["entries"]
        query = page["next"] and {"before": page["next"]}

    assert [it["version"] for it in entries] == list(range(40, 0, -1))
    assert entries[0]["changes"] == [{"path": ["total"], "kind": "changed", "old": "39", "new": "40"}]
    assert entries[-1]["changes"][0]["kind"] == "added"
    for wrong in ({"limit": 101}, {"before": "x"}):
        await api.get(at("Order", "42", "/history"), 400, **wrong)


async def test_pages_merge_types_newest_first_and_leave_side_rows_out(bus, api):
    rows = [(n // 4, f"k{n % 2}-{n // 4}", saga) for n in range(40) for saga in ("shop.Order", "shop.Parcel")]
    for time, key, saga in set(rows):
        await bus.store.insert(saga, record(key, created=time))
    await bus.store.insert("servicebus:history:shop.Order", record("side"))

    expected = [(saga, key) for _, key, saga in sorted(set(rows), reverse=True)]
    assert await keys(api, limit=3) == await keys(api, limit=3, key_prefix="k") == expected


async def test_pages_by_offset_have_a_total_only_where_it_is_exact(bus, api):
    for n in range(12):
        saga, status = ("shop.Order", "shop.Parcel")[n % 2], "failed" if n < 2 else "running"
        await bus.store.insert(saga, record(str(n), created=n, status=status))

    async def page(**query):
        found = await api.get("/instances", **query)
        return [int(it["key"]) for it in found["items"]], found["total"]

    assert await page(limit=2, offset=1) == ([10, 9], None)
    assert await page(limit=2, offset=1, count=True) == ([10, 9], 12)
    assert await page(limit=1, status="open", count=True) == ([11], 10)
    assert await page(limit=5, offset=10) == ([1, 0], 12)
    assert await page(offset=12) == ([], 12)
    after = (await api.get("/instances", limit=2, offset=7))["next"]
    assert await page(after=after) == ([2, 1, 0], None)
    for wrong in ({"offset": -1}, {"offset": 10_001}, {"count": True, "key_prefix": "1"}):
        await api.get("/instances", 400, **wrong)


async def test_search_by_type_status_key_and_age(bus, api):
    for n in range(300):
        status = "failed" if n % 100 == 0 else "running"
        await bus.store.insert(
            "shop.Order", record(f"A-{n}", status=status, created=ago(60 * (300 - n) - 30))
        )
    await bus.store.insert("shop.Parcel", record("A-1", created=ago(10**6)))
    await bus.store.insert("shop.Parcel", {"correlationId": "node", "total": 1})
    await bus.store.insert("shop.Parcel", {"correlationId": "torn", "_saga": {"format": 9}})

    async def found(**query):
        return [key for _, key in await keys(api, **query)]

    assert (
        await found(status="failed")
        == await found(status="failed", key_prefix="A-")
        == ["A-200", "A-100", "A-0"]
    )
    assert len(await found(status="open", saga="Order")) == 297
    assert await keys(api, key="A-1") == [("shop.Order", "A-1"), ("shop.Parcel", "A-1")]
    assert await found(key_prefix="A-29", limit=4) == [*(f"A-{n}" for n in range(299, 289, -1)), "A-29"]
    for narrowed in ({}, {"key_prefix": "A-29"}):
        assert await found(older_than=60, newer_than=180, **narrowed) == ["A-298", "A-297"]
    assert await found(key_prefix="no") == ["node"]
    assert (await api.get(at("Parcel", "node")))["state"] == {"total": 1}
    assert "format 9" in (await api.get(at("Parcel", "torn")))["problem"]


@pytest.mark.parametrize(
    "query",
    [{"limit": 0}, {"limit": "many"}, {"staus": "x"}, {"after": "é"}, {"older_than": "nan"}, {"key": ""}],
)
async def test_a_wrong_search_is_refused(api, query):
    assert (await api.get("/instances", 400, **query))["code"] == "VALIDATION_ERROR"


async def test_signal_and_cancel(api):
    await api.add("42")
    await api.reached("Order", "42")
    signal, cancel = at("Order", "42", "/signal"), at("Order", "42", "/cancel")
    call = {"name": "note", "payload": {"text": "hi"}, "idempotency_key": "once"}

    assert [(await api.post(signal, call))["applied"] for _ in range(2)] == [True, False]
    assert "note" in (await api.post(signal, {"name": "nope"}, 400))["message"]
    await api.post(signal, {"name": "note", "payload": {}}, 400)
    await api.post(at("Order", "43", "/signal"), call, 404)
    await api.post(at("checkout", "42", "/cancel"), {"reason": "x"}, 400)
    assert [(await api.post(cancel, {"reason": "Fraud"}))["applied"] for _ in range(2)] == [True, False]
    found = await api.get(at("Order", "42"))
    assert (found["status"], found["reason"], found["state"]["note"]) == ("cancelled", "Fraud", "hi")
    assert (found["cancellable"], found["signals"]) == (False, [])


async def test_a_waiting_workflow_is_found_and_settled_by_the_caller(bus, api):
    await bus.workflow(checkout).start("42", {"card": "hunter2"})
    found = await api.reached("checkout", "42", status="manual_intervention")
    waiting = (await api.until("/overview", lambda it: it["waiting"]["count"]))["waiting"]
    assert [it["key"] for it in waiting["items"]] == ["42"]
    assert {"pause", "settle", "close"} <= set(found["workflow"]["allowed_actions"])
    actions = at("checkout", "42", "/actions")

    await api.post(f"{actions}/pause", {"reason": "Looking"})
    assert (await api.get(at("checkout", "42")))["workflow"]["allowed_actions"] == ["resume"]
    assert await keys(api, status="paused") == await keys(api, status="manual_intervention") != []
    assert (await api.post(f"{actions}/close", {"reason": "x"}, 409))["code"] == "CONFLICT"
    async with client_of(bus, user=lambda _: "guest") as guest:
        await guest.post(f"{actions}/resume", {"reason": "x"}, 403)
    await api.post(f"{actions}/resume", {"reason": "Seen"})
    await api.post(f"{actions}/settle", {"reason": "x"}, 400)
    await api.post(f"{actions}/start", {"reason": "x"}, 400)
    settled = await api.post(
        f"{actions}/settle", {"reason": "Paid", "verdict": "succeeded", "output": {"id": 1}}
    )

    assert (settled["status"], settled["actions"][-1]["actor"]) == ("completed", "local@127.0.0.1")


async def test_a_published_amount_keeps_its_digits_and_a_wrong_message_is_refused(api):
    body = '{"type": "Add", "correlation_key": "42", "payload": {"amount": 0.10000000000000000001}}'
    await api.http.post(f"{BASE}/publish", content=body, headers={"content-type": "application/json"})

    assert (await api.reached("Order", "42"))["state"] == {"total": "0.10000000000000000001"}
    assert "Did you mean Add" in (await api.post("/publish", {"type": "Ad"}, 400))["message"]
    for wrong in (
        {"type": ""},
        {"type": "Add", "payload": []},
        {"type": "Add", "payload": {"amount": "lots"}},
    ):
        await api.post("/publish", wrong, 400)


async def test_a_publish_that_is_not_confirmed_in_time_may_be_repeated(api, monkeypatch):
    monkeypatch.setattr("servicebus.dashboard.routes.calls.PUBLISH_SECONDS", 0.01)
    monkeypatch.setattr(Bus, "publish", lambda *_, **__: asyncio.Event().wait())

    error = await api.post("/publish", {"type": "Add", "message_id": "m-1"}, 503)

    assert (error["code"], "m-1" in error["message"]) == ("UNAVAILABLE", True)


async def test_the_overview_counts_what_is_there(bus):
    async with bus, client_of(bus) as api:
        await bus.send(Add())
        await bus.store.insert("shop.Order", record("1", status="running", created=ago(5), effects={"e": 0}))
        await bus.store.insert("shop.Order", record("2", status="failed", created=ago(600)))
        due = datetime.now(UTC).replace(microsecond=0) - timedelta(hours=1)
        await bus.store.timeouts.schedule(TimeoutRecord("t", "shop", due, ""))
        seen = await api.get("/overview")

    assert [(it["name"], it["depth"]) for it in seen["queues"]] == [("shop", 1), ("errors", 0)]
    [orders] = (it for it in seen["sagas"] if it["saga"] == "shop.Order")
    assert orders["by_status"] == {"running": 1, "failed": 1}
    figures = ("open", "started_last_minute", "started_last_hour", "unsent_effects")
    assert [orders[name] for name in figures] == [1, 1, 2, 1]
    assert {it["kind"]: it["overdue_seconds"] // 3600 for it in seen["timeouts"]} == {
        "timeout": 1,
        "delayed": 0,
    }


async def test_a_store_that_is_down_says_so_spares_the_rest_and_is_tried_again(bus, api):
    class Down(InMemorySagaStore):
        down = True

        async def __aenter__(self):
            if self.down:
                raise StoreUnavailableError("No answer from mongodb://app:hunter2@db/x")
            return self

    other = Bus("other", transport=bus.transport, store=Down())
    other.include(define_saga("Box").state({}).on(Pack, lambda *_: []).build())
    await api.add("42")
    await api.reached("Order", "42")
    async with client_of(bus, other) as both:
        seen = await both.get("/overview")
        assert [it["saga"] for it in seen["sagas"] if it["problem"]] == ["other.Box"]
        assert [it["name"] for it in seen["queues"]] == ["shop", "other", "errors"]
        assert (await both.get(at("Order", "42")))["status"] == "running"
        await both.get("/instances", 503, saga="Box")
        other.store.down = False
        assert await keys(both) == [("shop.Order", "42")]


async def test_a_poisoned_message_is_found_from_its_saga_edited_and_retried(api):
    await api.add("42")
    await api.add("42", amount=-5)
    found = await api.until(
        at("Order", (await api.reached("Order", "42"))["key"]), lambda it: it["poisoned"]["total"]
    )
    [entry] = found["poisoned"]["entries"]
    path = f"/poison/{entry['entry']}"
    assert entry["saga"] == "shop.Order"
    assert "shop:***@db" in (await api.get(path))["traceback"]

    await api.post(f"{path}/retry", {"body": '{"Amount": "lots"}'}, 400)
    assert (await api.post(f"{path}/retry", {"body": '{"Amount": 5, "Then": "complete"}'}))["done"] == 1

    ended = await api.reached("Order", "42", status="completed")
    assert (ended["state"], ended["result"]) == ({"total": "6"}, {"ok": True})
    await api.get(path, 404)


async def test_an_id_that_several_entries_share_retries_none_of_them(bus):
    async with bus.transport.connect() as connection, client_of(bus) as api:
        await park(connection, failed("m"), failed("m", queue="stock"), failed("single"))

        assert "(stock)" in (await api.post("/poison/m/retry", {}, 400))["message"]
        await api.get("/poison/m", 400)
        assert (await api.post("/poison/single/retry", {}))["done"] == 1
        assert [it.message_id for it in await waiting_in(connection, "errors")] == ["m", "m"]


async def test_a_discard_can_spare_what_failed_since_and_its_end_is_logged(bus, caplog):
    def at_hour(hour):
        return failed(str(hour)).with_headers({h.TIME_FAILED: f"2030-01-02T0{hour}:00:00.000Z"})

    async with bus.transport.connect() as connection, client_of(bus) as api:
        await park(connection, at_hour(2), at_hour(1))
        [group] = (await api.get("/poison/groups"))["groups"]
        await park(connection, at_hour(3))

        job = await api.post("/poison/discard", {"failed_before": group["last_failed_at"]}, 202)
        await api.until(f"/jobs/{job['id']}", lambda it: it["state"] == "done")

        assert [it.message_id for it in await waiting_in(connection, "errors")] == ["3"]
        assert "discard for 'local@127.0.0.1' took 2" in caplog.text
        await api.get("/poison", 400, failed_after="2030-01-02T00:00:00")


async def test_two_poison_queues_are_one_list_and_one_job(bus, api):
    other = Bus("other", transport=InMemoryTransport(), store=InMemorySagaStore())
    other.include(order)
    async with other.consuming(), client_of(bus, other) as both:
        for n in range(6):
            await (bus if n < 3 else other).send(Add(amount=-1), headers={"CorrelationKey": str(n)})
        [group] = (await both.until("/poison/groups", lambda it: it["total"] == 6))["groups"]
        assert (group["count"], group["queues"]) == (6, ["shop", "other"])
        page = await both.get("/poison", limit=2, offset=2)
        assert [it["queue"] for it in page["entries"]] == ["shop", "other"]

        async def ended(action, selection):
            job = await both.post(f"/poison/{action}", selection, 202)
            job = await both.until(f"/jobs/{job['id']}", lambda it: it["state"] != "running")
            return job["state"], job["done"], job["missing"]

        for vague in ({}, {"handlr": "x"}, {"entries": []}):
            await both.post("/poison/discard", vague, 400)
        names = [it["entry"] for it in page["entries"]]
        assert await ended("discard", {"entries": [*names, "gone"]}) == ("done", 2, ["gone"])
        assert await ended("retry", {"error_type": group["error_type"]}) == ("done", 4, [])
        await both.get("/jobs/none", 404)


async def test_connections_close_when_idle_and_open_again(tmp_path, monkeypatch):
    monkeypatch.setattr("servicebus.operations.connections._IDLE_SECONDS", 0.01)
    url, before = f"sqlite:///{tmp_path}/shop.db", asyncio.all_tasks()
    async with client_of(shop(transport=url, store=url)) as api:
        for _ in range(2):
            assert not any(it["problem"] for it in (await api.get("/overview"))["sagas"])
            assert (await api.get("/poison"))["total"] == 0
            await eventually(lambda: asyncio.all_tasks() <= before)

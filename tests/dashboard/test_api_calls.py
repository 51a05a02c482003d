"""What the API and the command line say about signals, cancels and searches that go wrong."""

import asyncio
import socket
from datetime import timedelta

import pytest

from servicebus import Bus
from servicebus.messages.headers import CORRELATION_KEY
from servicebus.stores.memory import InMemorySagaStore
from servicebus.testing import Harness
from tests.cli.conftest import cli  # noqa: F401
from tests.dashboard import api_shop
from tests.dashboard.api_client import BASE, at, client_of
from tests.dashboard.refunds import Asked, Remind, Ship, ask, refund, refund_saga, ship, shipment, shop

SIGNAL = at("Refund", "R", "/signal")


@pytest.fixture
async def bus():
    async with shop().consuming() as bus:
        await ask(bus, "R")
        yield bus


@pytest.fixture
async def api(bus):
    async with client_of(bus) as api:
        yield api


def approval(amount, **more):
    return {"name": "approve", "payload": {"amount": amount}, **more}


async def approved(api):
    return (await api.get(at("Refund", "R")))["state"]["approved"]


async def test_a_repeated_idempotency_key_says_whether_this_payload_was_applied(api):
    first, same, other = [
        await api.post(SIGNAL, approval(it, idempotency_key="k")) for it in (100, "100", 250)
    ]

    assert first == {"applied": True, "repeat": None, "warnings": []}
    assert same == {"applied": False, "repeat": "same_payload", "warnings": []}
    assert (other["applied"], other["repeat"]) == (False, "other_payload")
    assert other["warnings"][0].startswith("This payload was not applied.")
    assert '"Amount":100' in other["warnings"][0]
    assert await approved(api) == ["100"]


async def test_without_a_history_a_repeat_is_not_taken_for_the_same():
    forgetful = refund_saga("Refund", history=False)
    async with shop(forgetful).consuming() as bus, client_of(bus) as api:
        await ask(bus, "R", forgetful)
        answers = [await api.post(SIGNAL, approval(1, idempotency_key="k")) for _ in range(2)]
        assert [it["repeat"] for it in answers] == [None, "unknown_payload"]


async def test_an_ignored_field_is_a_warning_or_with_strict_a_refusal(api):
    call = {"name": "approve", "payload": {"amount": 1, "remrk": "x"}}
    assert (await api.post(SIGNAL, call | {"strict": True}, 400))["code"] == "UNKNOWN_FIELDS"
    assert "did you mean remark?" in (await api.post(SIGNAL, call))["warnings"][0]
    assert await approved(api) == ["1"]

    message = {"type": "Ship", "payload": {"key": "S", "trackng": "T"}}
    assert (await api.post("/publish", message | {"strict": True}, 400))["code"] == "UNKNOWN_FIELDS"
    assert '"trackng"' in (await api.post("/publish", message, 202))["warnings"][0]


@pytest.mark.parametrize("payload", ['{"amount": 1, "amount": 2}', "[]", '"1"', "null"])
async def test_a_payload_that_is_ambiguous_or_no_object_is_refused(api, payload):
    text, headers = f'{{"name": "approve", "payload": {payload}}}', {"content-type": "application/json"}
    assert (await api.http.post(BASE + SIGNAL, content=text, headers=headers)).status_code == 400
    assert await approved(api) == []


async def test_a_handlers_error_is_quoted_and_nothing_is_saved(bus, api):
    await ship(bus, "S")
    for path, body, said in [
        (SIGNAL, approval(600), "ValueError: only 500 was asked for"),
        (SIGNAL, approval(-1), "TerminalError: see postgresql://shop:***@db/shop"),
        (at("Shipment", "S", "/cancel"), {"reason": "Late "}, "RuntimeError: it is on the lorry"),
    ]:
        assert (await api.post(path, body, 409))["message"].endswith(f" raised {said}. Nothing was saved.")
    assert (await approved(api), (await api.get(at("Shipment", "S")))["open"]) == ([], True)


async def test_a_stores_error_is_not_blamed_on_the_handler(api, monkeypatch):
    async def update(*_):
        raise OSError("The answer was lost")

    monkeypatch.setattr(InMemorySagaStore, "update", update)
    assert "Nothing was saved" not in (await api.post(SIGNAL, approval(1), 500))["message"]


def test_the_command_line_says_the_same(cli, tmp_path, monkeypatch):  # noqa: F811
    bus = shop(transport=(url := f"sqlite:///{tmp_path}/shop.db"), store=url)

    async def start():
        async with bus.consuming():
            await ask(bus, "R")
            await ship(bus, "S", "1Z")

    def signal(payload, *more):
        return cli("sagas", "signal", "R", "approve", payload, "--bus", "shop:bus", *more)

    asyncio.run(start())
    monkeypatch.setattr("servicebus.cli.target.load_bus", lambda *_, **__: bus)

    assert "did you mean remark?" in signal('{"amount": 1, "remrk": ""}', "--idempotency-key", "k").stderr
    assert "This payload was not applied" in signal('{"amount": 2}', "--idempotency-key", "k").stderr
    failed = signal('{"amount": 600}')
    assert (failed.returncode, "only 500 was asked for. Nothing was saved." in failed.stderr) == (1, True)
    assert '"trackng"' in cli("send", "Ship", '{"key": "T", "trackng": ""}', "--bus", "shop:bus").stderr
    assert "line 2 column 1" in cli("send", "Ship", '{"key":\n}', "--to", "shop", "--transport", url).stderr
    assert cli.json("sagas", "list", "--bus", "shop:bus", "--key", "1Z")["sagas"] == []
    assert [
        it["key"] for it in cli.json("sagas", "list", "--bus", "shop:bus", "--find", " 1Z ")["sagas"]
    ] == ["S"]


async def test_what_a_cancelled_saga_had_scheduled_still_leaves():
    bus, mail, reminded = shop(), Bus("mail"), []

    @mail.handler
    async def remind(message: Remind, context) -> None:
        reminded.append(message)

    async with Harness(bus, mail) as harness:
        await harness.deliver(Asked(), headers={CORRELATION_KEY: "R"})
        await harness.deliver(Ship("S"))
        assert [await bus.cancel(refund, "R", "No"), await bus.cancel(shipment, "S", "No")] == [True, True]
        await harness.advance(timedelta(hours=2))
        assert len(reminded) == 2


async def test_space_around_the_reason_for_an_action_is_dropped():
    async with (
        api_shop.shop(transport="memory://", store="memory://").consuming() as bus,
        client_of(bus) as api,
    ):
        await bus.workflow(api_shop.checkout).start("W", {})
        await api.reached("checkout", "W")
        paused = await api.post(at("checkout", "W", "/actions/pause"), {"reason": " Ticket 7 "})
        assert paused["actions"][0]["reason"] == "Ticket 7"


async def test_find_puts_whole_and_second_keys_first_and_pages_without_loss(bus, api):
    async def found(text, **more):
        keys, after = [], {}
        while after is not None:
            page = await api.get("/instances", find=text, **more, **after)
            keys += [it["key"] for it in page["items"]]
            after = page["next"] and {"after": page["next"]}
        return keys

    for key, tracking in [("42", ""), ("S", "42"), ("420", ""), ("421", ""), (" 7", ""), ("7", "")]:
        await ship(bus, key, tracking)

    for limit in (1, 2, 3, 50):
        assert await found("\t42 ", limit=limit) == ["42", "S", "421", "420"]
    assert [await found(it) for it in (" 7", "7 ", "42 0")] == [[" 7"], ["7"], []]
    first = await api.get("/instances", find="42", limit=3)
    assert first["total"] == 4
    assert first["second_keys"] == [{"name": "tracking", "saga": "shop.Shipment", "key": "S"}]
    assert await found("42", status="cancelled") == []
    await api.get("/instances", 400, find="4", key="4")

    await bus.store.delete("shop.Shipment", "S")
    await ship(bus, "S")
    assert "S" not in await found("42")


@pytest.fixture(params=["mongodb", "postgresql"])
def store_url(request):
    return request.getfixturevalue({"mongodb": "mongo_url", "postgresql": "postgres_url"}[request.param])


async def test_second_keys_are_found_in_each_store(store_url):
    async with shop(store=store_url).consuming() as bus, client_of(bus) as api:
        await ship(bus, "S", "1Z é")
        await ship(bus, "T", "2Z")
        assert [it["key"] for it in (await api.get("/instances", find=" 1Z é"))["items"]] == ["S"]


async def test_a_dash_stands_for_dots_only_when_asked(bus, api):
    for key in ("-", ".."):
        await ask(bus, key)
    dash = at("Refund", "-")
    assert [(await api.get(dash, **it))["key"] for it in ({}, {"dots": ".."})] == ["-", ".."]
    assert (await api.get(at("Refund", "..")))["key"] == ".."
    assert (await api.get(f"{dash}/history", dots="..", limit=1))["key"] == ".."


async def test_a_silent_broker_is_named_without_its_password(monkeypatch):
    monkeypatch.setattr("servicebus.dashboard.routes.calls.PUBLISH_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        where = f"127.0.0.1:{silent.getsockname()[1]}"
        async with client_of(shop(transport=f"redis://me:hunter2@{where}")) as api:
            lost = await api.post("/publish", {"type": "Ship", "payload": {"key": "S"}}, 503)
    assert f"RedisTransport {where}/0 did not confirm" in lost["message"]

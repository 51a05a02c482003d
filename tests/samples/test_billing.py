"""The billing service: months of it on the harness, and then as its README runs it."""

import asyncio
import json
import os
import sys
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import psutil
import pytest
import uvicorn
from fastapi import Response
from psycopg import AsyncConnection

from samples.billing import provider
from samples.billing.app import app
from samples.billing.gateway import Gateway, signature_of
from samples.billing.invoices import invoice
from samples.billing.messages import (
    Charge,
    ChargeSeen,
    IssueInvoice,
    LookUpCharge,
    PaymentReminder,
    PaymentSettled,
    SignUp,
)
from samples.billing.service import bus, gateway
from samples.billing.subscriptions import subscription
from servicebus.testing import Harness
from tests.servers.programs import free_port
from tests.waiting import eventually

MINUTE, HOUR, DAY = timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)
TRIAL = 14 * DAY
TERMS = {"customer": "C-1", "monthly_cents": 3100, "zone": "Europe/Berlin"}


@pytest.fixture(autouse=True)
def ledger(monkeypatch):
    monkeypatch.setenv("WEBHOOK_SECRET", "for the tests")
    monkeypatch.setattr(provider, "ledger", {})
    return provider.ledger


def cents_in(ledger, status="succeeded"):
    return {key: it.cents for key, it in ledger.items() if it.status == status}


async def post_webhook(web, payment_id, status):
    body = json.dumps({"payment_id": payment_id, "status": status}).encode()
    headers = {"Content-Type": "application/json", "Signature": signature_of(body)}
    assert (await web.post("/webhooks", content=body, headers=headers)).status_code == 204


async def past_due(web):
    return [(it["customer"], it["month"]) for it in (await web.get("/past-due")).json()["invoices"]]


class World(httpx.ASGITransport):
    """The service on a harness, with its web app and its network to the provider."""

    def __init__(self, start):
        super().__init__(provider.app)
        self.web = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://billing")
        http = httpx.AsyncClient(transport=self, base_url="http://provider")
        self.harness = Harness(bus, resources={gateway: Gateway(http)}, raise_errors=False, start=start)
        self.calls = []
        self.fault = None

    async def handle_async_request(self, request):
        self.calls.append((self.harness.now, request.headers.get("Idempotency-Key")))
        if isinstance(self.fault, int):
            return httpx.Response(self.fault)
        response = await super().handle_async_request(request)
        if self.fault == "no answer":
            raise httpx.ReadTimeout("The provider has acted, and its answer is lost.")
        return response

    async def sign_up(self, id="S-1", **terms):
        return await self.harness.wait_for(self.web.put(f"/subscriptions/{id}", json=TERMS | terms))

    async def settle(self):
        for payment in await provider.settle(webhooks=False):
            await post_webhook(self.web, payment.id, payment.status)
        await self.harness.settle()

    async def live(self, days):
        for _ in range(days):
            await self.harness.advance(DAY)
            await self.settle()

    async def status(self, key="S-1:2030-01"):
        return (await self.harness.find(invoice, key, include_completed=True)).status

    async def in_doubt(self):
        return (await bus.search(invoice, where={"in_doubt": True}, include_completed=True)).keys


@asynccontextmanager
async def open_world(start=datetime(2030, 1, 3, 12, tzinfo=UTC)):
    world = World(start)
    async with world.harness, world.web:
        yield world


@pytest.fixture
async def world():
    async with open_world() as world:
        yield world


@pytest.mark.parametrize(
    ("zone", "first", "renewals"),
    [
        ("Europe/Berlin", 1500, ["02-01 08:00", "03-01 08:00", "04-01 07:00", "05-01 07:00"]),
        ("America/New_York", 1500, ["02-01 14:00", "03-01 14:00", "04-01 13:00", "05-01 13:00"]),
        ("Pacific/Auckland", 1400, ["01-31 20:00", "02-28 20:00", "03-31 20:00", "04-30 21:00"]),
    ],
)
async def test_a_trial_is_followed_by_renewals_at_nine_in_the_zone(world, ledger, zone, first, renewals):
    assert (await world.sign_up(zone=zone)).json()["status"] == "trial"
    await world.live(days=120)

    assert [f"{at:%m-%d %H:%M}" for at, key in world.calls if key] == ["01-17 12:00", *renewals]
    assert cents_in(ledger) == {"S-1:2030-01:1": first} | {f"S-1:2030-0{n}:1": 3100 for n in (2, 3, 4, 5)}
    assert (await world.status("S-1:2030-05"), world.harness.poisoned) == ("paid", [])


@pytest.mark.parametrize(("day", "hour", "cents"), [(1, 7, 3100), (1, 8, 3100), (1, 9, 3100), (15, 0, 1550)])
async def test_the_month_in_which_the_trial_ends_is_charged_once(ledger, day, hour, cents):
    async with open_world(datetime(2030, 2, day, hour, tzinfo=UTC) - TRIAL) as world:
        await world.sign_up()
        await world.live(days=20)

    assert cents_in(ledger) == {"S-1:2030-02:1": cents}


async def test_a_month_that_is_issued_again_is_not_charged_again(world):
    for days in (0, 30, 0):  # It is new, then open, and then long paid.
        await world.harness.deliver(IssueInvoice("S-1", "2030-01", "C-1", 3100))
        await world.live(days)

    assert (await world.status(), len(world.harness.sent_of(Charge))) == ("paid", 1)


@pytest.mark.parametrize(
    "wrong",
    [{"zone": it} for it in ("Berlin", "europe/berlin", "+01:00", "", "localtime")] + [{"monthly_cents": 0}],
)
async def test_wrong_terms_are_refused(world, wrong):
    response = await world.sign_up(**wrong)

    assert (response.status_code, world.harness.sent) == (422, [])
    assert response.json()["detail"][0]["loc"] == ["body", *wrong]


async def test_a_sign_up_may_be_repeated_but_not_changed(world):
    first = await world.sign_up()
    await world.live(days=1)

    assert (await world.sign_up()).json() == first.json()
    assert (await world.sign_up(monthly_cents=100)).status_code == 409


async def test_dunning_runs_beside_a_renewal_and_ends_the_subscription(world, ledger):
    await world.sign_up(customer="broke")
    await world.sign_up("S-2")
    await world.live(days=29)
    assert await past_due(world.web) == [("broke", "2030-01"), ("broke", "2030-02")]
    await world.live(days=60)

    january = [f"{at:%m-%d}" for at, key in world.calls if key and key.startswith("S-1:2030-01")]
    assert january == ["01-17", "01-20", "01-25", "02-01"]
    assert Counter(key.rpartition(":")[0] for key in cents_in(ledger, "declined")) == {
        "S-1:2030-01": 4,
        "S-1:2030-02": 4,
    }
    assert len(world.harness.published_of(PaymentReminder)) == 6
    assert (await world.harness.find(subscription, "S-1", include_completed=True)).status == "unpaid"
    assert (await world.status(), len(await past_due(world.web))) == ("written off", 2)
    assert world.harness.poisoned == []


async def test_a_new_card_pays_each_month_that_is_owed_once(world, ledger):
    await world.harness.advance(5 * DAY)
    await world.sign_up(customer="broke")
    await world.live(days=26)
    assert await past_due(world.web) == [("broke", "2030-01"), ("broke", "2030-02")]

    for _ in range(10):
        await world.harness.advance(DAY)
        for payment in ledger.values():
            payment.customer = "C-1"
        await world.settle()

    assert cents_in(ledger) == {"S-1:2030-01:4": 1000, "S-1:2030-02:2": 3100}
    assert await past_due(world.web) == []


@pytest.mark.parametrize(("days", "paid"), [(13, {}), (14, {"S-1:2030-01:1": 1500})])
async def test_cancelling_ends_the_renewals_for_good(world, ledger, days, paid):
    await world.sign_up()
    await world.harness.advance(days * DAY)
    answers = [await world.web.delete(f"/subscriptions/{id}") for id in ("S-1", "S-1", "S-2")]
    await world.live(days=30)

    assert [it.status_code for it in answers] == [204, 204, 404]
    assert (await world.sign_up()).json()["status"] == "cancelled"
    await world.live(days=30)
    assert cents_in(ledger) == paid


async def test_a_repeated_decline_counts_once_even_during_the_next_attempt(world, ledger):
    await world.sign_up(customer="broke")
    await world.live(days=14)
    declined = ledger["S-1:2030-01:1"].id
    for wait, status in [(MINUTE, "declined"), (3 * DAY, "charging")]:
        await world.harness.advance(wait)
        await post_webhook(world.web, declined, "declined")
        await world.harness.deliver(PaymentSettled(declined, "declined"))  # Under a new id, too.
        await world.harness.deliver(ChargeSeen("S-1:2030-01", "S-1:2030-01:1", declined, "declined"))
        assert await world.status() == status

    assert (len(ledger), len(world.harness.published_of(PaymentReminder))) == (2, 1)


async def test_a_webhook_waits_for_the_answer_to_its_charge(world, ledger):
    await world.sign_up()
    world.fault = "no answer"
    await world.harness.advance(TRIAL)
    # The ledger still says "pending", so only the webhook can pay the invoice.
    await post_webhook(world.web, ledger["S-1:2030-01:1"].id, "succeeded")
    await world.harness.advance(MINUTE)
    assert await world.status() == "charging"

    world.fault = None
    await world.harness.advance(5 * MINUTE)

    assert (await world.status(), len(ledger), world.harness.poisoned) == ("paid", 1, [])


async def test_an_unknown_webhook_is_parked_and_an_unsigned_one_refused(world):
    unsigned = await world.web.post("/webhooks", json={"payment_id": "pay_1", "status": "succeeded"})
    await post_webhook(world.web, "pay_2", "succeeded")
    await world.harness.advance(HOUR)

    [parked] = world.harness.poisoned
    assert (unsigned.status_code, parked.error_type) == (401, "SagaNotFoundError")
    assert "pay_2" in parked.reason


async def test_a_crowd_keeps_to_the_limit_and_lost_webhooks_are_reconciled(world, ledger):
    for n in range(120):
        await world.harness.deliver(SignUp(f"S-{n}", "broke" if n % 2 else "C-1", 3100, "UTC"))
    await world.harness.advance(TRIAL + MINUTE)
    await provider.settle(webhooks=False)
    assert await past_due(world.web) == []
    await world.harness.advance(DAY)

    assert list(Counter(at.replace(microsecond=0) for at, _ in world.calls).values()) == [20] * 12
    assert [await world.status(f"S-{n}:2030-01") for n in range(120)] == ["paid", "declined"] * 60
    first = (await world.web.get("/past-due")).json()
    second = (await world.web.get("/past-due", params={"after": first["next"]})).json()
    assert (len(first["invoices"]), len(second["invoices"]), second["next"]) == (50, 10, None)


@pytest.mark.parametrize(("customers", "fault", "most_calls"), [(40, 503, 80), (1, 503, 15), (1, 429, 721)])
async def test_an_hours_outage_parks_nothing(world, ledger, customers, fault, most_calls):
    for n in range(customers):
        await world.harness.deliver(SignUp(f"S-{n}", "C-1", 3100, "UTC"))
    world.fault = fault
    await world.harness.advance(TRIAL + HOUR)
    assert 1 < len(world.calls) <= most_calls
    assert ledger == {}

    world.fault = None
    await world.harness.advance(HOUR)

    assert cents_in(ledger, "pending") == {f"S-{n}:2030-01:1": 1500 for n in range(customers)}
    assert world.harness.poisoned == []


async def test_a_parked_charge_that_took_the_money_is_found_at_night(world, ledger):
    await world.sign_up()
    world.fault = "no answer"
    await world.harness.advance(TRIAL + 10 * HOUR)
    assert (await world.in_doubt(), len(world.harness.poisoned)) == (["S-1:2030-01"], 1)

    world.fault = None
    await provider.settle(webhooks=False)
    await world.harness.advance(5 * HOUR)

    assert (await world.status(), await world.in_doubt(), list(ledger)) == ("paid", [], ["S-1:2030-01:1"])


async def test_a_refused_charge_waits_for_a_person_and_duns_nobody(world):
    await world.sign_up(customer="nobody")
    await world.live(days=20)

    [parked] = world.harness.poisoned
    assert "no such customer" in parked.reason
    assert (await world.in_doubt(), await past_due(world.web)) == (["S-1:2030-01"], [])
    assert (len(world.harness.sent_of(Charge)), len(world.harness.sent_of(LookUpCharge))) == (1, 6)


@pytest.mark.slow
async def test_on_postgresql_alone_with_a_worker_killed_in_a_charge(
    postgres_url, ledger, tmp_path, monkeypatch
):
    web_port, provider_port = free_port(), free_port()
    monkeypatch.setenv("WEBHOOK_URL", f"http://127.0.0.1:{web_port}/webhooks")
    env = {name: value for name, value in os.environ.items() if not name.startswith("SERVICEBUS_")} | {
        "SERVICEBUS_TRANSPORT": postgres_url,
        "PROVIDER_URL": f"http://127.0.0.1:{provider_port}",
        "BILLING_TRIAL_SECONDS": "0.5",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    # The clock is real, so keep away from 09:00 on a 1st.
    terms = TERMS | {"zone": "Asia/Tokyo" if 6 <= datetime.now(UTC).hour <= 9 else "Europe/Berlin"}
    service, killed, charges = "samples.billing.service", asyncio.Event(), Counter()

    async def slow_provider(scope, receive, send):
        async def answer_after_the_kill(event):
            await killed.wait()
            await send(event)

        if key := dict(scope["headers"]).get(b"idempotency-key"):
            charges[key.decode()] += 1
        refused = key and key.startswith(b"S-3") and charges[key.decode()] == 1
        await (Response(status_code=400) if refused else provider.app)(scope, receive, answer_after_the_kill)

    async def start(*arguments, **options):
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", *arguments, cwd=tmp_path, env=env, **options
        )

        @stack.push_async_callback
        async def stop():
            with suppress(ProcessLookupError):
                process.terminate()
            await process.wait()

        return process

    async def run(*arguments):
        process = await start("servicebus", *arguments, stdout=asyncio.subprocess.PIPE)
        output, _ = await process.communicate()
        assert process.returncode == 0
        return output

    async def answers():
        with suppress(httpx.TransportError):
            return await web.get("/past-due")

    async def is_in_doubt():
        return b"S-3" in await run("sagas", "list", "--bus", service, "--where", "in_doubt=true")

    async def statuses_are(expected):
        query = "SELECT document FROM servicebus_sagas WHERE data_type = 'billing.Invoice'"
        rows = await (await database.execute(query)).fetchall()
        return {it["customer"]: it["status"] for (it,) in rows if it["payment_id"]} == expected

    async with AsyncExitStack() as stack:
        server = uvicorn.Server(
            uvicorn.Config(slow_provider, port=provider_port, lifespan="off", log_config=None)
        )
        stack.push_async_callback(asyncio.wait, [asyncio.create_task(server.serve())])
        stack.callback(setattr, server, "should_exit", True)
        stack.callback(killed.set)
        database = await stack.enter_async_context(
            await AsyncConnection.connect(postgres_url, autocommit=True)
        )
        web = await stack.enter_async_context(
            httpx.AsyncClient(base_url=f"http://127.0.0.1:{web_port}", trust_env=False, timeout=30)
        )
        await start("uvicorn", "samples.billing.app:app", "--port", str(web_port))
        await eventually(answers, within=60)
        assert (await web.put("/subscriptions/S-1", json=terms)).status_code == 202

        supervisor = await start("servicebus", "run", service, "--workers", "2")
        await eventually(lambda: ledger, within=60)
        # The provider has acted, and has not answered yet. The supervisor replaces the workers.
        for worker in psutil.Process(supervisor.pid).children():
            worker.kill()
        killed.set()
        await eventually(lambda: statuses_are({"C-1": "charging"}), within=60)
        assert list(charges.values()) == [2]

        assert (await web.put("/subscriptions/S-2", json=terms | {"customer": "broke-1"})).is_success
        await eventually(lambda: statuses_are({"C-1": "charging", "broke-1": "charging"}))
        await provider.settle()
        await eventually(lambda: statuses_are({"C-1": "paid", "broke-1": "declined"}))

        assert (await web.put("/subscriptions/S-3", json=terms | {"customer": "broke-2"})).is_success
        await eventually(is_in_doubt)
        await run("errors", "retry", "--all", "--include-told")
        await eventually(lambda: statuses_are({"C-1": "paid", "broke-1": "declined", "broke-2": "charging"}))
        await provider.settle(webhooks=False)
        assert [customer for customer, _ in await past_due(web)] == ["broke-1"]
        await run("schedules", "run", "reconciliation", "--bus", service)
        await eventually(lambda: statuses_are({"C-1": "paid", "broke-1": "declined", "broke-2": "declined"}))

        assert [customer for customer, _ in await past_due(web)] == ["broke-1", "broke-2"]
        assert (await web.delete("/subscriptions/S-1")).status_code == 204
        assert (await web.put("/subscriptions/S-1", json=terms)).json()["status"] == "cancelled"
        assert [it.customer for it in ledger.values()] == ["C-1", "broke-1", "broke-2"]
        assert json.loads(await run("errors", "list", "--json"))["total"] == 0
        assert list(tmp_path.iterdir()) == []

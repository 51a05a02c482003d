"""The command line, the API and the dashboard search by field."""

import asyncio
from urllib.parse import quote

import pytest
from playwright.async_api import expect

from servicebus.dashboard.serving import serving
from servicebus.dsl import Context, Saga, define_saga
from servicebus.operations.doctor import examine_bus
from tests.cli.conftest import cli  # noqa: F401
from tests.dashboard.api_client import client_of
from tests.dashboard.browser import chromium, visiting
from tests.search.billing import FIELDS, TYPE, Open, billing, build, insert, saved

MARKUP = "<img src=x onerror=alert(1)>&a=b"


def opened(saga: Saga[dict], message: Open, context: Context) -> list:
    return []


async def filled(folder):
    url = f"sqlite:///{folder}/servicebus.db"
    bus, _ = billing(url, FIELDS, transport=url)
    bus.include(define_saga("Trip").state({}).correlate("key").searchable("tenant").on(Open, opened).build())
    async with bus.saga_stores[TYPE] as store:
        await insert(
            store,
            saved("a1", tenant="acme", plan="gold", seats=2, coupon=None, code=1),
            saved("a2", {"status": "completed", "closedAt": 1}, tenant="acme", coupon="null", code="1"),
            saved("b1", tenant="acme", plan="gold", trial=True),
            saved("c1", tenant=MARKUP),
            saved("d1", tenant="null"),
        )
        await store.insert("billing.Trip", saved("a0", tenant="acme"))
        await build(bus)
    return bus


async def test_the_api_searches_by_fields_beside_its_other_filters(tmp_path):
    async with client_of(await filled(tmp_path)) as api:

        async def keys(*where, **query):
            return [it["key"] for it in (await api.get("/instances", where=where, **query))["items"]]

        first = await api.get("/instances", where="tenant=acme", limit=3)
        assert ([it["key"] for it in first["items"]], first["total"]) == (["a1", "a2", "b1"], None)
        assert await keys("tenant=acme", after=first["next"]) == await keys("tenant=acme", offset=3) == ["a0"]
        assert await keys("tenant=acme", "plan=GOLD", "trial=false", "seats=2") == ["a1"]
        assert await keys("tenant=acme", saga="Account", status="open") == ["a1", "b1"]
        assert await keys("tenant=acme", key_prefix="a") == ["a1", "a2", "a0"]
        assert await keys("tenant=acme", key="a2") == await keys("tenant=acme", status="completed") == ["a2"]
        assert await keys("tenant=acme", older_than=10**9) == []
        assert [await keys(it) for it in ("coupon=null", 'coupon="null"')] == [["a1"], ["a2"]]
        assert [await keys(it) for it in ("code=1", 'code="1"')] == [["a1"], ["a2"]]
        assert await keys("tenant=null", saga="Account") == ["d1"]
        assert (await keys(f"tenant={MARKUP}"), await keys('tenant={"$ne":""}')) == (["c1"], [])
        assert (await api.get(f"/sagas/{TYPE}"))["searchable"] == FIELDS

        for query, complaint in [
            ({"where": "tenat=acme"}, "Did you mean 'tenant'?"),
            ({"where": "plan=gold", "saga": "Trip"}, "not a searchable field of Trip"),
            ({"where": "tenant') OR 1--=x"}, "No type of saga can be searched by"),
            ({"where": "tenant"}, "has no value"),
            ({"where": ["tenant=a", "tenant=b"]}, "two values"),
            ({"where": "plan=tin"}, "one of 'free', 'gold'"),
            ({"where": "tenant=acme", "count": True}, "counted by type and status only"),
            ({"where": "tenant=acme", "after": "nonsense"}, "not a page marker"),
        ]:
            assert complaint in (await api.get("/instances", 400, **query))["message"]


def test_the_command_line_pages_through_a_search(cli, tmp_path, monkeypatch):  # noqa: F811
    bus = asyncio.run(filled(tmp_path))
    monkeypatch.setattr("servicebus.cli.target.load_bus", lambda *_, **__: bus)
    search = ("sagas", "list", "--bus", "billing:bus", "--where", "tenant=acme", "--where", "plan=gold")

    first = cli(*search, "--limit", "1").stdout
    second = cli.json(*search, *first.split()[-2:])

    assert " a1 " in first
    assert ([(it["key"], it["state"]["trial"]) for it in second["sagas"]], second["next"]) == (
        [("b1", True)],
        None,
    )
    assert "Add --bus" in cli("sagas", "list", "--where", "tenant=acme").stderr


async def test_the_doctor_says_that_the_indexes_are_built(tmp_path):
    assert "The search indexes are built." in [it.text for it in await examine_bus(await filled(tmp_path))]


@pytest.mark.slow
async def test_the_page_has_a_box_for_each_field_and_keeps_text_as_text(tmp_path):
    async with (
        serving(await filled(tmp_path)) as url,
        chromium() as browser,
        visiting(browser, url, "#/sagas", expected="400") as page,
    ):
        rows = page.locator("a[data-row]")

        async def search(name, value):
            await page.get_by_label(name, exact=True).fill(value)
            await page.keyboard.press("Enter")

        await search("tenant", "acme")
        await expect(rows).to_have_text(["a1", "a2", "b1", "a0"])
        await search("plan", MARKUP)
        await expect(page.locator(".empty")).to_contain_text(MARKUP)
        await search("plan", "gold")
        await expect(rows).to_have_text(["a1", "b1"])

        await page.goto(f"{url}#/sagas?where.tenant={quote(MARKUP)}")
        await expect(rows).to_have_text(["c1"])
        await page.goto(f"{url}#/sagas?where.{quote(MARKUP)}=1")
        await expect(page.get_by_label(MARKUP)).to_have_value("1")
        await expect(page.locator("main img")).to_have_count(0)

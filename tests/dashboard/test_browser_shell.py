"""Dialogs, searches and sign-in, as an operator meets them."""

import asyncio
import socket
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
import pytest_asyncio
import uvicorn
from playwright.async_api import expect
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse

from servicebus.dashboard import Dashboard
from servicebus.dashboard.serving import serving
from tests.dashboard.browser import button, card, chromium, status, visiting
from tests.dashboard.refunds import ask, refund, ship, shipment, shop

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]
shared = pytest_asyncio.fixture(scope="module", loop_scope="module")

NARROW = {"width": 390, "height": 800}


@shared
async def browser():
    async with chromium() as browser:
        yield browser


@shared
async def bus():
    async with shop().consuming() as bus:
        yield bus


@shared
async def url(bus):
    async with serving(bus) as url:
        yield url


@asynccontextmanager
async def signalling(browser, url, bus, key, **options):
    """Gives the page with the signal's dialog open, and a function that sends a payload."""

    async def send(payload):
        await page.get_by_label("Payload").fill(payload)
        await button(page, "Send the signal").click()

    await ask(bus, key)
    async with visiting(browser, url, f"#/sagas/shop.Refund/{key}", **options) as page:
        await button(page, "Signal approve…").click()
        yield page, send


async def approved(bus, key):
    return (await bus.find(refund, key))["approved"]


def said(page):
    return page.get_by_role("dialog").get_by_role("alert")


async def test_a_payload_corrected_after_a_lost_answer_is_not_said_to_be_applied(browser, url, bus):
    async def lose_the_answer(route):
        await route.fetch()
        await route.abort()

    async with signalling(browser, url, bus, "lost", expected="ERR_FAILED") as (page, send):
        await page.route("**/signal", lose_the_answer, times=1)
        await send('{"amount": 100}')
        await expect(said(page)).to_contain_text(f"at {url[7:-1]} does not answer. The change may have been")
        await send('{"amount": 250}')
        await expect(said(page)).to_contain_text("This payload was not applied")
        await expect(said(page)).to_contain_text('"Amount":100')
        assert await approved(bus, "lost") == ["100"]

        await button(page, "Send the signal anyway").click()
        await expect(page.get_by_role("status")).to_contain_text("was applied")
        assert await approved(bus, "lost") == ["100", "250"]


async def test_each_mistake_in_a_payload_is_told_and_its_digits_stay(browser, url, bus):
    async with signalling(browser, url, bus, "typed", expected="status of 40[09]") as (page, send):
        await send('{\n  "amount": 1,\n}')
        await expect(said(page)).to_contain_text("At line 3, column 1, there should be a name")
        await send('{"amount": 600}')
        await expect(said(page)).to_contain_text("only 500 was asked for. Nothing was saved.")
        await send('{"amount": 1, "remrk": ""}')
        await expect(said(page)).to_contain_text("did you mean remark?")
        await send('{"amount": 19.90, "remak": ""}')
        await expect(said(page)).to_contain_text('"remak"')
        await button(page, "Send the signal anyway").click()
        await expect(button(page, "Signal approve…")).to_be_focused()

        await page.keyboard.press("Enter")
        await send('{"amount": 0.12345678901234567890123}')
        await expect(page.get_by_role("dialog")).to_have_count(0)
        assert await approved(bus, "typed") == ["19.90", "0.12345678901234567890123"]


async def test_escape_asks_back_closes_and_the_focus_outlives_its_button(browser, url, bus):
    async with signalling(browser, url, bus, "leaving") as (page, _):
        dialog = page.get_by_role("dialog")
        await page.get_by_label("Payload").fill("half")
        await page.keyboard.press("Escape")
        await expect(said(page)).to_contain_text("What you typed would be lost")
        await page.keyboard.press("Escape")
        await expect(dialog).to_have_count(0)

        await page.get_by_role("link", name="shop.Refund").click()
        await page.get_by_role("link", name="leaving").click()
        await button(page, "Cancel…").click()
        await page.go_back()
        await expect(dialog).to_have_count(0)

        await page.go_forward()
        await button(page, "Cancel…").click()
        await expect(dialog).to_contain_text("scheduled still leave")
        await page.keyboard.type("Asked for twice \n")
        await expect(status(page)).to_have_text("cancelled")
        await expect(page.locator("main")).to_be_focused()


async def test_the_browsers_back_asks_before_it_drops_typed_text(browser, url, bus):
    await ask(bus, "back")
    async with visiting(browser, url, "#/sagas?key=back") as page:
        await page.get_by_role("link", name="back", exact=True).click()
        await button(page, "Cancel…").click()
        await page.get_by_label("Reason").fill("Half a reason")

        await page.evaluate("history.back()")
        await expect(said(page)).to_contain_text("Go back again to drop it")
        await expect(page.get_by_label("Reason")).to_have_value("Half a reason")
        assert page.url.endswith("/shop.Refund/back")

        await page.evaluate("history.back()")
        await expect(page.locator("h1")).to_have_text("Sagas")
        await expect(page.get_by_role("dialog")).to_have_count(0)


async def test_a_pasted_key_a_second_key_and_dots_are_found(browser, url, bus):
    await ship(bus, "..", "1Z-999")
    await ship(bus, ".")
    async with visiting(browser, url, "#/sagas") as page:
        for typed, key, row in [(" 1Z-999 ", "..", ".. found by its tracking"), (". ", ".", ".")]:
            await page.get_by_label("Find a saga by its key").fill(typed)
            await page.keyboard.press("Enter")
            await expect(page.locator("tbody td").first).to_have_text(row)
            await page.get_by_role("link", name=key, exact=True).click()
            await expect(card(page, "Timeline")).to_contain_text("Ship")
            await button(page, "Cancel…").click()
            await page.keyboard.type("No\n")
            await expect(status(page)).to_have_text("cancelled")
            assert await bus.find(shipment, key) is None


async def test_a_search_counts_its_pages_and_leaves_one_that_has_emptied(browser, url, bus):
    await ship(bus, "page-oldest")
    await asyncio.gather(*(ship(bus, f"page-x{n}") for n in range(100)))
    async with visiting(browser, url, "#/sagas?key=page-&status=open") as page:
        footer = page.locator("main footer")
        await expect(page.locator(".heading")).to_contain_text("101 sagas")
        for link, place in [("Older →", 2), ("Older →", 3), ("← Newer", 2), ("Older →", 3)]:
            await page.get_by_role("link", name=link).click()
            await expect(footer).to_contain_text(f"Page {place} of 3")
        await expect(page.locator("a[data-row]")).to_have_text(["page-oldest"])

        await bus.cancel(shipment, "page-oldest", "No")
        await page.keyboard.press("r")
        await expect(footer).to_contain_text("Page 2 of 2")
        await expect(page.locator("tbody tr")).to_have_count(50)
        await expect(page.locator(".heading")).to_contain_text("100 sagas")


async def test_on_a_phone_with_a_wrong_clock_a_search_reads_well(browser, url, bus):
    await ship(bus, key := str(uuid4()))
    async with visiting(browser, url, viewport=NARROW) as page:
        await page.clock.set_system_time(datetime.now(UTC) + timedelta(days=3))
        await expect(page.locator("h1")).to_have_text("Overview")
        await page.keyboard.type(f"/{key[:8]}\n")
        await expect(page.get_by_role("link", name=key)).to_be_visible()
        await expect(page.locator("tbody")).not_to_contain_text("d ago")
        for cell in await page.locator("tbody td").all():
            assert 0 < (await cell.bounding_box())["height"] < 30, await cell.inner_text()


@asynccontextmanager
async def hosted(bus, gate):
    """Serves an application whose `gate["answer"]` takes the dashboard's place, if it is a response."""
    dashboard = Dashboard(bus, user=lambda _: None if gate["answer"] == "no user" else "on-call")

    async def app(scope, receive, send):
        await (gate["answer"] if callable(gate["answer"]) else dashboard)(scope, receive, send)

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = True
            await running
            await dashboard.close()


async def test_a_session_that_ends_is_told_in_each_of_its_forms_and_loses_nothing(browser, bus):
    gate, form = {"answer": None}, "<h1>Sign in</h1>"
    async with (
        hosted(bus, gate) as url,
        signalling(browser, url, bus, "session", expected="status of 40[13]") as (page, send),
    ):
        gate["answer"] = RedirectResponse("/login")
        await send('{"amount": 5}')
        await expect(said(page)).to_contain_text("Your session has ended")
        gate["answer"] = None
        await button(page, "Send the signal").click()
        await expect(card(page, "State")).to_contain_text('"5"')

        for gate["answer"] in [
            "no user",
            RedirectResponse("/login"),
            HTMLResponse(form),
            HTMLResponse(form, 403),
            JSONResponse({"detail": "Not authenticated"}, 401, {"www-authenticate": "Bearer"}),
        ]:
            await page.keyboard.press("r")
            await expect(page.locator("h1")).to_have_text("Your session has ended")
            await expect(page.get_by_role("link", name="Sign in, in a new tab")).to_be_visible()
            gate["answer"] = None
            await page.evaluate("dispatchEvent(new Event('focus'))")
            await expect(page.locator("h1")).to_have_text("shop.Refund session")

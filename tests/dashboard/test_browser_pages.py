"""How the pages behave, whatever they show."""

import asyncio
import re
import socket
from dataclasses import dataclass, field
from datetime import timedelta
from urllib.parse import quote

import pytest
import pytest_asyncio
import uvicorn
from playwright.async_api import expect
from starlette.applications import Starlette

from servicebus import Bus, Process, ProcessContext, ProcessData
from servicebus.dashboard import Dashboard
from servicebus.dashboard.serving import serving
from servicebus.demo.live import open_showcase
from servicebus.dsl import define_saga
from servicebus.errors import TerminalError
from tests.dashboard.browser import button, card, chromium, visiting
from tests.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]
shared = pytest_asyncio.fixture(scope="module", loop_scope="module")

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
ODD_KEY = f"a/b?c#d%20&{MARKUP}{'W' * 80}"
ODD_PAGE = f"#/sagas/notes.Notes/{quote(ODD_KEY, safe='')}"
LARGE = 2**63 - 1
TOKEN = "a-token-for-the-test"


@dataclass
class Note:
    key: str
    text: str = ""
    number: int = 0
    fails: bool = False


@dataclass
class Notes(ProcessData):
    numbers: dict[str, int] = field(default_factory=dict)


notes = Process("Notes", Notes, correlate_by="key")


@notes.starts_with
async def noted(note: Note, data: Notes, context: ProcessContext) -> None:
    if note.fails:
        raise TerminalError(note.text)
    data.numbers[note.text] = note.number


@shared
async def browser():
    async with chromium() as browser:
        yield browser


@shared
async def shop():
    async with open_showcase() as shop:
        yield shop.bus


@shared
async def bus(tmp_path_factory):
    """It has a saga and a poisoned message with markup wherever a sender can put it."""
    file = f"sqlite:///{tmp_path_factory.mktemp('notes')}/notes.db"
    bus = Bus("notes", transport=file, store=file)
    bus.include(notes)
    async with bus.consuming(), bus.transport.connect() as connection:
        for fails in (False, True):
            await bus.send(Note(ODD_KEY, MARKUP, LARGE, fails), headers={"Remark": MARKUP})
        await eventually(lambda: connection.depth(bus.error_queue))
        await eventually(lambda: bus.find(notes, ODD_KEY))
        yield bus


@shared
async def url(shop, bus):
    async with serving(shop, bus) as url:
        yield url


async def unfold(page):
    await page.locator("details").evaluate_all("all => all.forEach(it => { it.open = true })")


async def test_markup_stays_text_and_a_large_number_keeps_its_digits(browser, url):
    async def check(title, *texts):
        for text in texts:
            await expect(card(page, title)).to_contain_text(text)
        await expect(page.locator("main img, main b, dialog img, dialog b")).to_have_count(0)

    async with visiting(browser, url, "#/sagas?key=a/b") as page:
        await page.get_by_role("link", name=ODD_KEY).click()
        await check("State", MARKUP, str(LARGE))
        await check("Timeline", MARKUP, str(LARGE), f"Remark{MARKUP}")
        await check("Stuck on a poisoned message", MARKUP)
        await button(page, "Edit…").click()
        await expect(page.get_by_role("dialog").get_by_role("textbox")).to_have_value(re.compile(str(LARGE)))
        await check("State", MARKUP)
        await page.keyboard.press("Escape")
        await page.get_by_role("link", name="Note", exact=True).click()
        await check("Traceback", MARKUP)
        await check("Body", MARKUP, str(LARGE))
        await page.get_by_role("link", name="Poisoned").click()
        await check("Messages", MARKUP, ODD_KEY)


async def test_the_keyboard_reaches_a_saga_and_back_restores_each_search(browser, url):
    async with visiting(browser, url) as page:
        rows, key = page.locator("tbody tr"), page.get_by_label("Key", exact=True)
        await expect(page.locator("h1")).to_have_text("Overview")
        await page.keyboard.type("gs")
        await expect(key).to_be_visible()
        await page.keyboard.type("/60\n")
        await expect(rows).to_have_count(3)
        await expect(key).to_be_focused()
        await page.get_by_label("Status").select_option("open")
        await page.get_by_role("combobox", name="Age").select_option("newer_than-3600")
        await expect(rows).to_contain_text(["shop.Delivery", "shop.Order"])
        await expect(rows).to_have_count(2)

        await page.keyboard.press("Escape")
        await page.keyboard.type("jjkj\n")
        await expect(page.locator("h1")).to_have_text("shop.Order 60")
        await page.keyboard.press("?")
        await expect(page.get_by_role("dialog")).to_contain_text("Next row")
        await page.keyboard.press("Escape")

        await page.go_back()
        await expect(page.get_by_label("Status")).to_have_value("open")
        await page.go_back()
        await page.go_back()
        await expect(rows).to_have_count(3)
        await expect(page.get_by_label("Status")).to_have_value("")
        await expect(key).to_have_value("60")


async def test_live_updates_keep_focus_typing_and_what_was_unfolded(browser, url, bus):
    async with visiting(browser, url, "#/sagas?key=live") as page:
        await expect(page.get_by_text("No saga matches")).to_be_visible()
        key = page.get_by_label("Key", exact=True)
        await key.fill("half typ")
        await bus.send(Note("live", "first"))
        await expect(page.get_by_role("link", name="live", exact=True)).to_be_visible()
        await expect(key).to_be_focused()
        await expect(key).to_have_value("half typ")

        await page.get_by_role("link", name="live", exact=True).click()
        line = card(page, "Timeline").locator("summary").first
        await line.click()
        await bus.send(Note("live", "second"))
        await expect(card(page, "State")).to_contain_text("second")
        await expect(line).to_be_focused()
        await expect(page.get_by_text("Message id").first).to_be_visible()


async def test_long_lists_and_histories_are_paged(browser, url, bus):
    await asyncio.gather(*(bus.send(Note(f"many-{n}")) for n in range(51)))
    await asyncio.gather(*(bus.send(Note("long", str(n))) for n in range(51)))
    async with visiting(browser, url, "#/sagas?key=many") as page:
        await page.get_by_role("link", name="Older →").click()
        await expect(page.locator("tbody tr")).to_have_count(1)
        await page.goto("#/sagas/notes.Notes/long")
        await page.get_by_role("link", name="← Earlier").click()
        await expect(card(page, "Timeline").locator("h3")).to_have_count(1)


async def test_a_pure_sagas_built_in_inputs_have_plain_names(browser):
    @dataclass
    class Opened: ...

    def lasting(name, time):
        return define_saga(name).state({}).on(Opened, lambda *_: []).timeout(time).build()

    brief, long = lasting("Brief", timedelta(milliseconds=1)), lasting("Long", timedelta(days=1))
    bus = Bus("desk", transport="memory://", store="memory://")
    bus.include(brief, long)
    async with bus.consuming(), serving(bus, port=0) as address:
        await bus.send(Opened(), headers={"CorrelationKey": "a"})
        async with visiting(browser, address, "#/sagas") as page:
            await eventually(lambda: bus.instance(brief, "a"))
            await eventually(lambda: bus.instance(long, "a"))
            await page.goto(address + "#/sagas/desk.Brief/a")
            await expect(card(page, "Timeline").locator("h3")).to_have_text(["Opened", "Deadline"])
            assert "ServiceBus." not in await page.locator("main").inner_text()

            await page.goto(address + "#/sagas/desk.Long/a")
            await expect(card(page, "Pending timeouts")).to_contain_text("Deadline")
            await expect(page.locator(".waiting-for")).to_contain_text("or for its deadline at")
            assert "ServiceBus." not in await page.locator("main").inner_text()

            await bus.cancel(long, "a", "A mistake")
            await expect(card(page, "Timeline").locator("h3")).to_have_text(["Opened", "Cancel"])


async def test_no_page_scrolls_sideways_on_a_narrow_screen(browser, url):
    async def check(title):
        await expect(page.locator("h1")).to_contain_text(title)
        await unfold(page)
        assert await page.evaluate("document.documentElement.scrollWidth") <= 340, page.url

    async with visiting(browser, url, viewport={"width": 340, "height": 700}) as page:
        await check("Overview")
        for fragment, title in {
            "#/sagas?key=a": "Sagas",
            ODD_PAGE: "notes.Notes",
            "#/poison": "Poison queue",
            "#/sagas/shop.Exchange/X-4": "X-4",
            "#/poison?queue=notes": "Poison queue",
        }.items():
            await page.goto(fragment)
            await check(title)
        await page.get_by_role("link", name="Note", exact=True).click()
        await check("Poisoned")


async def test_an_outage_is_told_and_the_page_recovers(browser, url):
    async with visiting(browser, url, "#/sagas/shop.Order/42", expected="ERR_FAILED|status of 404") as page:
        alert = page.get_by_role("alert")
        await expect(card(page, "State")).to_be_visible()
        await page.route("**/api/**", lambda route: route.abort())
        await button(page, "Retry").click()
        await expect(page.get_by_role("status")).to_contain_text("The change may have been made")
        await page.keyboard.press("r")
        await expect(alert).to_contain_text("does not answer. This page is as it was at")
        await expect(card(page, "State")).to_be_visible()

        await page.keyboard.type("go")
        await expect(alert).to_contain_text("This page could not be loaded")
        await expect(button(page, "Trying")).to_be_visible()
        await page.unroute("**/api/**")
        await expect(page.locator("h1")).to_have_text("Overview")
        await expect(alert).to_have_count(0)

        await page.goto("#/sagas/shop.Order/nobody")
        await expect(alert).to_contain_text("No saga of type shop.Order has the key 'nobody'")
        await expect(button(page, "Live")).to_be_visible()


async def test_a_broker_that_is_down_shows_as_unknown_and_not_as_zero(browser, bus):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        cut_off = Bus("notes", transport=f"amqp://127.0.0.1:{deaf.getsockname()[1]}", store=bus.store)
        cut_off.include(notes)
        async with serving(cut_off) as url, visiting(browser, url) as page:
            await expect(card(page, "Some figures could not be read")).to_be_visible()
            await expect(page.get_by_role("link", name="Poisoned").locator("strong")).to_have_text("?")
            await expect(card(page, "Sagas")).to_contain_text("running")


async def test_under_a_prefix_it_asks_for_its_token_and_offers_no_change_when_read_only(browser, shop):
    app, dashboard = Starlette(), Dashboard(shop, token=TOKEN, read_only=True)
    app.mount("/ops/bus", dashboard)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/ops/bus/"
        running = asyncio.create_task(server.serve([listener]))
        try:
            async with visiting(browser, url, "#/sagas/shop.Order/42", expected="status of 401") as page:
                await page.get_by_label("Token").fill("wrong")
                await page.keyboard.press("Enter")
                await expect(page.get_by_role("alert")).to_contain_text("That token was refused")
                await page.get_by_label("Token").fill(TOKEN)
                await page.keyboard.press("Enter")

                await expect(card(page, "Stuck on a poisoned message")).to_be_visible()
                await expect(page.get_by_text("Read-only")).to_be_visible()
                await expect(page.locator("main button")).to_have_count(0)
                await page.goto("#/sagas/shop.Exchange/X-3")
                await expect(card(page, "It needs a person")).to_be_visible()
                await expect(page.locator("main button")).to_have_count(0)

                await button(page, "Sign out").click()
                await expect(page.get_by_label("Token")).to_be_visible()
        finally:
            server.should_exit = True
            await running
            await dashboard.close()

"""The poison queue's pages, over a real worker whose handler the test breaks and mends."""

from decimal import Decimal

import pytest
import pytest_asyncio
from playwright.async_api import expect

from servicebus import TerminalError
from servicebus.dashboard.serving import serving
from servicebus.operations.poison_entries import Selection
from servicebus.operations.poison_queue import PoisonQueue
from tests.dashboard.browser import button, card, chromium, status, visiting
from tests.operations.parking import failed, park
from tests.operations.repairs import Charge, Payments

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

GROUP = "#/poison?error_type=TerminalError&handler=charge"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def site(tmp_path):
    database = f"sqlite:///{tmp_path}/bus.db"
    async with Payments(database, database).running() as payments, serving(payments.bus()) as url:
        yield payments, url


def rows(page):
    return card(page, "Messages").locator("tbody tr")


async def test_an_open_entry_follows_its_message_through_other_peoples_retries(browser, site):
    payments, url = site
    await payments.park("a", Signature="x" * 900 + "END")
    command = PoisonQueue(payments.connection, "errors")
    [first] = (await command.find(Selection())).entries
    async with visiting(browser, url, f"#/poison/{first.entry}") as page:
        await page.get_by_text("Headers", exact=True).click()
        await page.locator("summary", has_text="xxx").click()
        await expect(page.get_by_text("xEND")).to_be_visible()

        payments.error = TerminalError("card expired")
        await command.retry(Selection())
        await expect(status(page)).to_have_text("parked again")
        await expect(card(page, "TerminalError")).to_contain_text("card expired")

        payments.error = TerminalError("card stolen")
        await button(page, "Retry").click()
        await expect(page.locator(".notice.bad")).to_contain_text("parked again. TerminalError: card stolen")

        await expect(card(page, "TerminalError")).to_contain_text("card stolen")
        payments.error = TerminalError("card lost")
        await button(page, "Retry").press("Enter")
        await expect(page.locator(".notice", has_text="card lost")).to_contain_text("As of")
        await expect(page.locator(".notice")).to_have_count(1)

        payments.error = None
        await command.retry(Selection())
        await expect(status(page)).to_have_text("handled")
        await page.reload()
        await expect(card(page, "What became of it")).to_contain_text("It was handled by payments.")


async def test_whoever_watches_a_group_sees_what_came_of_its_retry(browser, site):
    payments, url = site
    await payments.park("a", "b", "c")
    payments.errors = {"a": None, "b": ConnectionError("bank down")}
    async with visiting(browser, url, GROUP) as actor, visiting(browser, url, GROUP) as viewer:
        await button(actor, "Retry group…").click()
        await button(actor, "Retry 3 messages").click()

        outcome = "1 parked again, 1 failing again, 1 handled."
        await expect(actor.locator(".notice.bad")).to_contain_text(outcome)
        await expect(card(viewer, "Recent retries")).to_contain_text(outcome)
        await expect(viewer.get_by_text("1 parked again after a retry")).to_be_visible()
        await card(viewer, "Recent retries").locator("p", has_text="bank down").get_by_role("link").click()
        await expect(status(viewer)).to_have_text("retrying")
        await expect(card(viewer, "What became of it")).to_contain_text("Next tryin 5 min")


async def test_a_slow_double_click_retries_one_row_and_groups_stay_under_the_pointer(browser, site):
    payments, url = site
    await payments.park("a", "b", "c")
    payments.error = None
    async with visiting(browser, url, GROUP) as page:
        asked = []
        page.on("request", lambda it: asked.append(it.url) if it.method == "POST" else None)
        box = await button(rows(page).first, "Retry").bounding_box()
        await page.mouse.click(box["x"] + 20, box["y"] + 10)
        await page.wait_for_function("() => document.querySelectorAll('tbody tr').length === 2")
        await page.mouse.click(box["x"] + 20, box["y"] + 10)
        await expect(page.locator(".notice.good")).to_contain_text("It was handled")
        assert len(asked) == 1
        assert await page.evaluate("document.activeElement !== document.body")

        await page.get_by_role("link", name="Show all groups").click()
        await expect(card(page, "Messages")).to_have_count(0)
        await button(page, "Discard group…").hover()
        await park(payments.connection, *map(failed, "vwxyz"))
        await expect(page.locator("#live")).to_have_text("Held")
        await expect(page.locator("li.group")).to_have_count(1)
        await page.mouse.move(0, 0)
        await expect(page.locator("li.group")).to_have_count(2)


async def test_an_edit_keeps_its_text_and_is_questioned_where_it_would_lose_something(browser, site):
    payments, url = site
    await payments.park("a")
    payments.error = None
    async with visiting(browser, url, "#/poison/a", expected="status of 400") as page:
        await button(page, "Edit…").click()
        editor, alert = page.get_by_role("dialog").get_by_role("textbox"), page.get_by_role("alert")

        await editor.fill('{\n"order_id": "a"\n"amount": 1}')
        await button(page, "Retry with this body").click()
        await expect(alert).to_contain_text("line 3")
        await editor.fill('{"order_id": "a", "amount": 19.900000000000000000010, "ntoe": "x"}')
        await page.keyboard.press("Escape")
        await expect(alert).to_contain_text("would be lost")
        await button(page, "Retry with this body").click()
        await expect(alert).to_contain_text('"ntoe" (did you mean note?)')
        assert payments.runs == {"a": 1}
        await button(page, "Retry with this body anyway").click()

        await expect(status(page)).to_have_text("handled")
        assert repr(payments.charged) == repr([Charge("a", Decimal("19.900000000000000000010"))])


async def test_a_groups_filters_show_in_a_search_and_no_page_is_left_empty(browser, site):
    payments, url = site
    await payments.park("a")
    await park(payments.connection, *(failed(str(number)) for number in range(51)))
    async with visiting(browser, url, GROUP) as page:
        await page.get_by_label("Saga key").fill(" A-17 ")
        await page.keyboard.press("Enter")
        await expect(page.get_by_text("No message matches")).to_be_visible()
        for name in ("Error type: TerminalError", "Handler: charge"):
            await page.get_by_role("group", name="Filters").get_by_role("link", name=name).click()

        await page.get_by_role("link", name="Newer").click()
        await expect(rows(page)).to_have_count(1)
        await button(rows(page), "Retry").click()

        await expect(card(page, "Messages")).to_contain_text("50 of 50")

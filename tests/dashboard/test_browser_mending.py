"""An operator mends the shop of `servicebus demo --dashboard`. Each test has its own sagas."""

import asyncio
import os
import re
import signal
import subprocess
import sys

import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.dashboard.browser import button, card, chromium, status, visiting

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

DEMO = [sys.executable, "-m", "servicebus", "demo"]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Afterwards, Ctrl-C must end the demo and leave no file."""
    folder = tmp_path_factory.mktemp("demo")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    env = {**os.environ, "TMPDIR": str(folder)}
    with subprocess.Popen([*DEMO, "--dashboard"], cwd=folder, env=env, **pipes) as demo:
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+/", demo.stdout.readline())
            assert address, demo.communicate(timeout=30)
            yield address[0]
            demo.send_signal(signal.SIGINT)
            _, errors = demo.communicate(timeout=30)
        finally:
            demo.kill()
    assert (demo.returncode, errors.splitlines()[-1]) == (130, "Stopped, and cleaned up.")
    assert "Traceback" not in errors
    assert list(folder.iterdir()) == []


async def test_a_stuck_order_is_found_read_retried_and_seen_to_complete(browser, url):
    async with visiting(browser, url) as page:
        await page.get_by_label("Find a saga by its key").fill("42")
        await page.keyboard.press("Enter")
        await page.get_by_role("row", name="42 shop.Order running").get_by_role("link").click()

        stuck, timeline = card(page, "Stuck on a poisoned message"), card(page, "Timeline")
        await expect(stuck).to_contain_text("CardCharged failed in Order.paid")
        await expect(stuck).to_contain_text("ConnectionError: The carrier answered 503")
        await expect(timeline.locator("h3")).to_have_text(["OrderPlaced"])
        await expect(timeline).to_contain_text('stage "charging"')
        await expect(timeline).to_contain_text("ChargeCard message to shop")
        await expect(card(page, "Pending timeouts")).to_contain_text("OrderOverdue")

        await button(stuck, "Retry").click()

        await expect(status(page)).to_have_text("completed")
        await expect(timeline.locator("h3")).to_have_text(["OrderPlaced", "CardCharged", "ParcelDelivered"])
        await expect(timeline).to_contain_text('stage "shipping" → "delivered"')
        await expect(stuck).to_have_count(0)
        await card(page, "Related sagas").get_by_role("link", name="shop.Delivery 42").click()
        await expect(card(page, "State")).to_contain_text('"delivered": true')


async def test_an_edit_mends_a_message_and_a_bad_edit_loses_nothing(browser, url):
    async with visiting(browser, url, "#/poison", expected="status of 400") as page:
        await page.get_by_role("link", name="ValueError in Order.paid").click()
        await page.get_by_role("link", name="CardCharged").click()
        await expect(card(page, "Traceback")).to_contain_text("raise ValueError")
        await button(page, "Edit…").click()
        dialog = page.get_by_role("dialog")
        editor = dialog.get_by_role("textbox")
        body = await editor.input_value()

        await editor.fill(body[:-1])
        await button(dialog, "Retry with this body").click()
        await expect(dialog.get_by_role("alert")).to_contain_text("JSON")
        await expect(editor).to_have_value(body[:-1])
        await editor.fill(body.replace("EURO", "EUR"))
        await page.keyboard.press("Control+Enter")

        await expect(status(page)).to_have_text("handled")
        await page.goto("#/sagas/shop.Order/57")
        await expect(card(page, "State")).to_contain_text(re.compile(r'"paid": "[\d.]+ EUR"'))


async def test_a_group_is_retried_with_progress_and_a_discard_asks_first(browser, url):
    async with visiting(browser, url, "#/poison?saga_key=43") as page:
        async with page.expect_request("**/poison/discard") as asked:
            for answer in ("Back", "Discard 1 message"):
                await button(page, "Discard group…").click()
                await expect(button(page, "Back")).to_be_focused()
                await button(page, answer).click()
        assert "failed_before" in (await asked.value).post_data_json
        await expect(page.get_by_role("status")).to_contain_text("1 message discarded.")

        await page.get_by_role("link", name="Show all groups").click()
        group = page.get_by_role("listitem").filter(has_text="ConnectionError")
        seen = asyncio.Event()

        async def once_seen(route):
            await seen.wait()
            await route.continue_()

        await page.route("**/jobs/*", once_seen)
        await button(group, "Retry group…").click()
        await page.get_by_role("button", name=re.compile(r"Retry 1[01] messages")).click()
        await expect(page.get_by_role("progressbar")).to_be_visible()
        seen.set()

        await expect(page.get_by_role("status")).to_contain_text(re.compile(r"1[01] messages sent back\."))
        await expect(group).to_have_count(0)
        await page.goto("#/sagas/shop.Order/53")
        await expect(card(page, "State")).to_contain_text("PKG-53")
        await page.goto("#/sagas/shop.Order/43")
        await expect(card(page, "State")).to_contain_text('"stage": "charging"')


async def test_a_pure_saga_is_signalled_and_cancelled(browser, url):
    async with visiting(browser, url, "#/sagas/shop.Delivery/60") as page:
        await button(page, "Signal redirect…").click()
        payload = page.get_by_label("Payload")
        await payload.fill((await payload.input_value()).replace("null", '"1 New Street"'))
        await button(page, "Send the signal").click()
        await expect(card(page, "State")).to_contain_text("1 New Street")

        await button(page, "Cancel…").click()
        await page.get_by_label("Reason").fill("Moved abroad")
        await button(page, "Cancel the saga").click()

        await expect(status(page)).to_have_text("cancelled")
        await expect(card(page, "Details")).to_contain_text("Moved abroad")
        await expect(button(page, "Cancel…")).to_have_count(0)


async def test_workflows_that_need_a_person_are_settled_and_undone(browser, url):
    async with visiting(browser, url) as page:
        await card(page, "Workflows that need a person").get_by_role("link", name="X-3").click()
        await expect(card(page, "It needs a person")).to_contain_text("bank_wants_a_call")
        await button(page, "Settle…").click()
        await page.get_by_label("What became of charge?").select_option("succeeded")
        await page.get_by_label("Reason").fill("The bank has the charge")
        await button(page, "Settle").click()
        await expect(status(page)).to_have_text("completed")
        await expect(card(page, "Audit trail")).to_contain_text("The bank has the charge")
        await expect(card(page, "Timeline")).to_contain_text("settle, by local@127.0.0.1")

        await page.goto("#/sagas/shop.Exchange/X-4")
        await expect(card(page, "Steps")).to_contain_text("Plan: undo charge, then reserve.")
        await button(page, "Retry compensation…").click()
        await page.get_by_label("Reason").fill("The bank will refund now")
        await page.keyboard.press("Enter")
        await expect(status(page)).to_have_text("compensated")
        await expect(card(page, "Timeline")).to_contain_text("compensate reserve: succeeded")


@pytest.mark.parametrize("arguments", [["--dashboard", "--store", "sqlite:///mine.db"], ["--port", "9000"]])
async def test_options_that_would_be_ignored_are_refused(arguments, tmp_path):
    done = subprocess.run([*DEMO, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=60)

    assert done.returncode == 2
    assert "--dashboard" in done.stderr

"""An operator asks why the README's order is stuck, on real workers."""

import asyncio
import re
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta

import pytest
from playwright.async_api import expect

from servicebus import Bus, RetryPolicy, TerminalError, message
from servicebus.dashboard.serving import serving
from servicebus.demo import showcase
from servicebus.operations import following
from servicebus.operations.poison_index import PoisonIndex
from tests.dashboard.browser import button, card, chromium, status, visiting
from tests.field.site import ClockAhead
from tests.operations.orders import OrderPlaced, Shop
from tests.waiting import eventually

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)>"


@message("OrderPlaced")
@dataclass
class Misspelt:
    order_id: str
    cents: str


@asynccontextmanager
async def watching(tmp_path, retry=None, **settings):
    url = f"sqlite:///{tmp_path}/bus.db"
    shop = Shop(options={"transport": url, "store": url} | ({"retry": retry} if retry else {}), **settings)
    async with AsyncExitStack() as stack:
        for bus in shop.buses:
            await stack.enter_async_context(bus.consuming())
        address = await stack.enter_async_context(serving(*shop.buses, port=0))
        await shop.orders.send(OrderPlaced("42", 100))
        await eventually(lambda: shop.orders.find(shop.order, "42", include_completed=True))
        browser = await stack.enter_async_context(chromium())
        yield shop, await stack.enter_async_context(visiting(browser, address, "#/sagas/orders.Order/42"))


async def test_a_parked_request_is_at_the_top_and_its_retry_leads_on_to_another_saga(tmp_path):
    async with watching(tmp_path, errors={"charge": TerminalError(MARKUP)}, ships=True) as (shop, page):
        stuck = card(page, "Stuck on a poisoned message")
        await expect(page.locator(".waiting-for")).to_have_text(
            f"It is waiting on ChargeCard, which is parked at payments (TerminalError: {MARKUP})."
        )
        await expect(stuck).to_contain_text("ChargeCard failed in charge at payments")

        shop.errors.clear()
        await button(stuck, "Retry").click()
        await expect(card(page, "Timeline")).to_contain_text("It was answered by payments with CardCharged.")
        types = ["OrderPlaced", "ChargeCard", "CardCharged", "Ship", "Shipped"]
        await expect(card(page, "Conversation").locator(".arrows strong")).to_have_text(types)
        await page.set_viewport_size({"width": 390, "height": 800})
        assert await page.evaluate("document.documentElement.scrollWidth") <= 390

        await card(page, "Timeline").get_by_role("link", name="Open that saga").click()
        await expect(page.locator("h1")).to_have_text("shipping.Parcel P-42")
        await card(page, "Related sagas").get_by_role("link", name="orders.Order 42").click()
        await expect(page.locator("h1")).to_have_text("orders.Order 42")


async def test_a_mistyped_queue_and_an_unreadable_field_are_on_the_orders_page(tmp_path):
    async with watching(tmp_path, to="paymnets") as (shop, page):
        await expect(page.locator(".waiting-for")).to_contain_text("Queue 'paymnets' does not exist")

        await shop.shipping.send(Misspelt("42", "many"), to="orders")
        entry = (
            card(page, "Stuck on a poisoned message").get_by_role("listitem").filter(has_text="OrderPlaced")
        )
        await expect(button(entry, "Edit…")).to_be_visible()


async def test_a_failing_reply_shows_its_error_its_attempt_and_its_next_try(tmp_path):
    async with watching(tmp_path, errors={"paid": KeyError("receipt")}) as (_, page):
        held = card(page, "Messages that are held up")
        await expect(held).to_contain_text(
            "failed at orders in Order.paid on attempt 1 (KeyError: 'receipt')"
        )
        await expect(held).to_contain_text("next try in")


async def test_a_timeout_says_that_it_is_parked_and_then_that_it_was_discarded(tmp_path):
    settings = {"errors": {"overdue": TerminalError("no")}, "reply": None, "patience": timedelta(0)}
    async with watching(tmp_path, **settings) as (_, page):
        state = card(page, "Pending timeouts").locator(".badge")
        await expect(state).to_have_text("parked")

        await button(card(page, "Stuck on a poisoned message"), "Discard…").click()
        await page.get_by_role("dialog").get_by_role("button", name="Discard").click()

        await expect(state).to_have_text("discarded")


async def test_a_reused_key_is_told_apart_and_an_erased_saga_says_so(tmp_path):
    errors = {"charge": TerminalError("declined")}
    async with watching(tmp_path, RetryPolicy(attempts=1), errors=errors, reply=None) as (shop, page):
        await expect(card(page, "Stuck on a poisoned message")).to_be_visible()
        await shop.orders.cancel(shop.order, "42", "Given up")
        shop.errors.clear()
        await shop.orders.send(OrderPlaced("42", 200))

        await expect(card(page, "Poisoned before this saga began")).to_contain_text("ChargeCard")
        await expect(card(page, "Stuck on a poisoned message")).to_have_count(0)
        await expect(page.locator(".instance")).to_have_text(
            ["Saga 1 with this key, which has ended", "Saga 2 with this key"]
        )

        await shop.orders.erase(shop.order, "42")
        await expect(status(page)).to_have_text("erased")
        await expect(page.locator(".waiting-for")).to_contain_text("It was erased on")
        await expect(card(page, "Timeline").or_(card(page, "State"))).to_have_count(0)


async def test_a_poison_queue_that_does_not_answer_is_named_with_its_server(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "_PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(PoisonIndex, "find", lambda *_, **__: asyncio.Event().wait())
    async with watching(tmp_path) as (_, page):
        problem = card(page, "The poison queue could not be read")
        await expect(problem).to_contain_text("The poison queue 'errors' on Sqlite", ignore_case=True)
        await expect(problem).to_contain_text(f"{tmp_path}/bus.db")


async def test_a_parked_reply_points_at_its_saga_and_a_delayed_message_stays_listed_when_overdue(tmp_path):
    url, clock = f"sqlite:///{tmp_path}/bus.db", ClockAhead(timedelta(0))
    shop, watched = showcase.Showcase(url), Bus("shop", transport=url, store=url, clock=clock)
    watched.include(shop.orders, showcase.payments, showcase.deliveries)
    async with (
        serving(watched, port=0) as address,
        chromium() as browser,
        visiting(
            browser, address, "#/nowhere", viewport={"width": 390, "height": 800}, expected="404"
        ) as page,
    ):
        async with shop.bus.consuming():
            for key, currency in (("1", "EURO"), ("2", "EUR")):
                await shop.bus.send(showcase.OrderPlaced(key, ["mug"], 900, currency, "York", 3600))
            await eventually(lambda: shop.bus.find(showcase.deliveries, "2"))
            await page.goto(address + "#/sagas/shop.Order/1")
            await expect(card(page, "Conversation").locator("li.bad")).to_have_attribute(
                "title", re.compile("From shop.Payment 1 to shop.Order 1,")
            )
            cut = "all => all.filter(it => it.scrollWidth > it.clientWidth).length"
            assert await page.locator(".peek > summary:has(strong)").evaluate_all(cut) == 0

        await page.goto(address + "#/sagas/shop.Delivery/2")
        await expect(page.locator(".waiting-for")).to_contain_text("its delayed ParcelScanned is due at")
        clock.by = timedelta(hours=2)
        timer = card(page, "Pending timeouts").get_by_role("listitem").filter(has_text="ParcelScanned")
        await expect(timer).to_contain_text("has not been taken by any worker")
        await expect(page.locator(".waiting-for")).to_contain_text("waiting on its delayed ParcelScanned")

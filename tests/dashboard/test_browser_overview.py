"""The overview leads to the trouble."""

import asyncio
import re
import sys
from datetime import timedelta

import pytest
import pytest_asyncio
from playwright.async_api import expect

from servicebus import Bus
from servicebus.dashboard.serving import serving
from servicebus.formats.heartbeats import HEARTBEATS
from servicebus.operations import readings
from tests.dashboard.browser import button, card, chromium, visiting
from tests.dashboard.troubled_shop import HOUR, Mail, Shop, Step, Tick, hurry
from tests.field.site import ClockAhead
from tests.hosting.project import project_in
from tests.waiting import eventually
from tests.workers import app
from tests.workers.stack import Stack

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest.fixture
def file(tmp_path, monkeypatch):
    hurry(monkeypatch)
    monkeypatch.setattr(readings, "_LONGEST_REST_SECONDS", 0)
    return [f"sqlite:///{tmp_path}/bus.db"] * 2


def tile(page, name):
    return page.locator("a.tile").filter(has=page.get_by_text(name, exact=True))


async def follow(page, name, figure):
    await page.goto("#/")
    await expect(tile(page, name).locator("strong")).to_have_text(figure)
    await tile(page, name).click()
    await expect(page.locator("h1")).not_to_have_text("Overview")
    assert await page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


async def test_each_figure_leads_to_its_sagas(browser, file):
    shop, narrow = Shop(*file), {"width": 390, "height": 700}
    async with (
        shop.bus.consuming(),
        serving(shop.bus) as url,
        visiting(browser, url, viewport=narrow) as page,
    ):
        try:
            for key, then in {"<i>/1": "park", "2": "fail", "3": "hang", "4": "remind"}.items():
                await shop.start(key, then)
            await asyncio.gather(*(shop.bus.send(Step(f"new-{n}", "park")) for n in range(50)))
            messages = card(page, "Messages")
            for name in ("Handled: 5 in all", "Retried: 1 in all", "Parked: 51 in all"):
                await expect(messages.get_by_role("img", name=name)).to_be_visible()
            await messages.get_by_text("As a table").click()
            assert sum(map(int, await messages.locator("td:last-child").all_inner_texts())) == 51

            for name, figure, key, words in (
                ("Stuck sagas", "51", "<i>/1", "<b>No</b> stock at amqp://app:***@depot"),
                ("Being retried", "1", "2", "next try in"),
                ("Stalled", "1", "3", "No message has succeeded"),
            ):
                await follow(page, name, figure)
                link = page.get_by_role("link", name=f"shop.Order {key}", exact=True)
                await expect(page.get_by_role("row").filter(has=link)).to_contain_text(words)
                await link.click()
                await expect(page.locator("h1")).to_have_text(f"shop.Order {key}")
            await expect(page.locator(".waiting-for.bad")).to_contain_text("has made no progress with its")
            await expect(card(page, "Stalled")).to_contain_text("Find what its handler waits for")

            await page.goto("#/trouble/stuck?offset=500")
            await expect(card(page, "List")).to_contain_text("51 to 51 of 51")
            await page.get_by_role("link", name="← Previous").click()
            await expect(page.get_by_role("row")).to_have_count(50)

            await shop.bus.cancel(shop.orders, "<i>/1", "Given up")
            await follow(page, "Stuck sagas", "50")
            await expect(page.get_by_role("link", name="shop.Order <i>/1")).to_have_count(0)
        finally:
            shop.unhung.set()

    async with serving(Shop(*file, clock=ClockAhead(2 * HOUR)).bus) as url, visiting(browser, url) as page:
        await expect(tile(page, "Late timeouts")).to_contain_text("the oldest by 1 h")
        await follow(page, "Late timeouts", "1")
        await expect(page.get_by_role("row")).to_contain_text(
            re.compile("shop.Order 4.*No worker has taken it")
        )


async def test_a_killed_worker_goes_silent_and_what_it_sent_is_not_called_unsent(browser, file, tmp_path):
    async def has_reported():
        return await stack.bus.store.list_sagas(data_type=HEARTBEATS)

    clock = ClockAhead(timedelta(0))
    watched = Bus("app", transport=file[0], store=file[1], clock=clock)
    watched.include(app.tally)
    with project_in(tmp_path) as project:
        async with (
            Stack(project, *file, app) as stack,
            stack.bus.store,
            serving(watched) as url,
            visiting(browser, url) as page,
        ):
            await expect(tile(page, "Live workers")).to_have_text("Live workers?not known: none reports")
            code = "import asyncio, app; asyncio.run(app.make_bus().run())"
            worker = await asyncio.create_subprocess_exec(
                sys.executable, "-c", code, cwd=tmp_path, env=project.env
            )
            try:
                await eventually(has_reported)
                await asyncio.gather(*(stack.bus.send(app.Add(str(n))) for n in range(20)))
                await eventually(lambda: _has(stack.connection, "events", 20))
            finally:
                worker.kill()
                await worker.wait()
            await expect(tile(page, "Live workers").locator("strong")).to_have_text("1")
            await expect(tile(page, "Unconfirmed sends").locator("strong")).to_have_text("0")

            clock.by = timedelta(minutes=2)
            await expect(tile(page, "Live workers")).to_contain_text("?1 gone silent")
            await expect(tile(page, "Stalled").locator("strong")).to_have_text("?")
            await follow(page, "Live workers", "?")
            await expect(page.get_by_role("row", name=f"pid {worker.pid}")).to_contain_text("gone silent")
            await follow(page, "Unconfirmed sends", re.compile("[1-9]"))
            await expect(page.locator("main")).to_contain_text("They may have arrived")
            await expect(page.locator("main")).not_to_contain_text("unsent", ignore_case=True)
            await card(page, "List").get_by_role("link").first.click()
            await expect(page.locator(".waiting-for")).to_contain_text("is not known to have been sent")
            await expect(card(page, "Not known to be sent")).to_contain_text("They may have gone already")
            await expect(page.locator("main")).not_to_contain_text("unsent", ignore_case=True)


async def _has(connection, queue, count):
    return await connection.depth(queue) >= count


async def test_pauses_and_schedules_are_changed_and_a_tripped_limit_shows(browser, file):
    async def confirm(within, label, answer, reason=""):
        await button(within, label).click()
        await page.get_by_label("Reason").fill(reason)
        await button(page.get_by_role("dialog"), answer).click()

    shop = Shop(*file)
    async with shop.bus.consuming(), serving(shop.bus) as url, visiting(browser, url) as page:
        pauses, schedules = card(page, "Pauses"), card(page, "Schedules")
        await shop.bus.send(Mail(fails=True))
        await button(pauses, "Pause…").click()
        await page.get_by_label("What to pause").select_option(label="shop: handler tick")
        await page.get_by_label("Reason").fill("<b>Audit</b>")
        await page.keyboard.press("Enter")
        await expect(pauses).to_contain_text(re.compile("Paused by local@127.0.0.1, .*: <b>Audit</b>"))

        await confirm(schedules, "Pause…", "Pause", "Holiday")
        await expect(schedules).to_contain_text("Holiday")
        await confirm(schedules, "Run now…", "Run")
        await expect(pauses).to_contain_text("1 message waiting")
        await expect(card(page, "Limits")).to_contain_text(re.compile("tripped.*'acme'.*on strike"))
        async with serving(shop.bus, read_only=True) as other, visiting(browser, other) as viewer:
            await expect(card(viewer, "Pauses")).to_contain_text("Audit")
            await expect(viewer.locator("main button")).to_have_count(0)

        assert shop.ticks == []
        await confirm(pauses, "Resume…", "Resume")
        await confirm(schedules, "Resume…", "Resume")
        await expect(pauses).to_contain_text("Nothing is paused.")
        await expect(schedules.locator(".badge")).to_have_text("active")
        await eventually(lambda: shop.ticks == [Tick()])

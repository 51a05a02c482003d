"""An operator meets a scatter that waits, and a parked request whose saga was told."""

import pytest
from playwright.async_api import expect

from servicebus.dashboard.serving import serving
from tests.core.counting import bus_with
from tests.dashboard.browser import button, card, chromium, status, visiting
from tests.processes.albums import Upload, albums, images
from tests.waiting import eventually


@pytest.mark.slow
async def test_a_waiting_scatter_is_read_its_request_retried_and_its_saga_cancelled(tmp_path):
    process, url = albums(on_reply={"after_complete": True}), f"sqlite:///{tmp_path}/bus.db"

    @process.on_cancel
    async def tidy(reason: str, data, context): ...

    bus = images(bus_with(process, name="images", transport=url, store=url), fails={1}, silent={0})
    async with bus.consuming(), serving(bus, port=0) as address, chromium() as browser:
        await bus.send(Upload("a", 3))

        async def answered():
            return len(await bus.history(process, "a")) == 3

        await eventually(answered)
        async with visiting(browser, address, "#/sagas/images.Album/a") as page:
            await expect(card(page, "Open scatters")).to_contain_text("resize1 of 3 unanswered")
            await expect(card(page, "Timeline")).to_contain_text("ServiceBus.Failed")

            await page.goto(address + "#/poison")
            await button(page, "Retry group…").click()
            await button(page, "Retry 1 message").click()
            await expect(page.get_by_text("1 stayed, because their sagas were told")).to_be_visible()
            await button(page, "Retry group…").click()
            await page.get_by_label("Also those whose saga was told").check()
            await button(page, "Retry 1 message").click()
            await expect(
                page.get_by_text("1 message sent back. Saga images.Album 'a' was told")
            ).to_be_visible()

            await page.goto(address + "#/sagas/images.Album/a")
            await button(page, "Cancel…").click()
            await expect(page.get_by_role("dialog")).to_contain_text("Album.tidy runs first")
            await page.get_by_label("Reason").fill("A mistake")
            await button(page, "Cancel the saga").click()
            await expect(status(page)).to_have_text("cancelled")
            await expect(card(page, "Open scatters")).to_have_count(0)

        await bus.wait(process, "a", until=lambda data: data.late == [2])


@pytest.mark.slow
async def test_a_scatters_replies_are_folded_in_the_timeline(tmp_path):
    process, url = albums(), f"sqlite:///{tmp_path}/bus.db"
    bus = images(bus_with(process, name="images", transport=url, store=url), silent={0})
    async with bus.consuming(), serving(bus, port=0) as address, chromium() as browser:
        await bus.send(Upload("a", 31))
        await bus.wait(process, "a", until=lambda _: True)
        async with visiting(browser, address, "#/sagas/images.Album/a") as page:
            shown = card(page, "Timeline").locator("h3:visible")
            folded = page.get_by_text("29 more Resized, which changed nothing in its state")
            await expect(folded).to_be_visible()
            await expect(shown).to_have_text(["Upload", "Resized"])
            await folded.click()
            await expect(shown).to_have_count(31)

"""An operator settles and closes workflows, and the page says what is true."""

import pytest
import pytest_asyncio
from playwright.async_api import expect

from servicebus.dashboard.serving import serving
from servicebus.workflows import Succeeded
from tests.dashboard.browser import button, card, chromium, status, visiting
from tests.workflows.checkout import Checkout
from tests.workflows.mending import ended, in_doubt, stopped, until, with_a_failing_refund
from tests.workflows.rig import by

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]
shared = pytest_asyncio.fixture(scope="module", loop_scope="module")


@shared
async def browser():
    async with chromium() as browser:
        yield browser


@shared
async def checkout(tmp_path_factory):
    """Each test runs the payments service when it needs that."""
    folder = tmp_path_factory.mktemp("checkout")
    checkout = Checkout(folder, url := f"sqlite:///{folder}/bus.db", url)
    async with checkout.shop.consuming():
        async with checkout.payments.consuming():
            pass
        yield checkout


@shared
async def url(checkout):
    async with serving(checkout.shop) as url:
        yield url


def step(page, name):
    return card(page, "Steps").get_by_role("listitem").filter(has=page.get_by_role("heading", name=name))


async def begin_settling(page, verdict, output=""):
    await button(page, "Settle…").click()
    await page.get_by_label("What became of charge?").select_option(verdict)
    await page.get_by_label("Output").fill(output)
    await page.get_by_label("Reason").fill("Asked the bank")


async def test_a_settled_charge_keeps_its_digits_and_is_refunded(browser, url, checkout):
    async with checkout.payments.consuming():
        await checkout.patient.start("ok")
        await ended(checkout.patient, "ok", "completed")
        await in_doubt(checkout.patient, "doubt")
        async with visiting(browser, url, "#/sagas/shop.patient/doubt", expected="status of 4") as page:
            typed = '{"amount": [19.90, 0.12345678901234567890123, 1e2], "cupon": "A"}'
            await begin_settling(page, "succeeded", typed)
            await button(page, "Settle").click()
            await expect(page.get_by_role("dialog")).to_contain_text("'cupon' (did you mean coupon?)")
            assert (await checkout.patient.get("doubt")).actions == []
            await button(page, "Settle anyway").click()

            await expect(status(page)).to_have_text("compensated")
            await expect(step(page, "charge")).to_contain_text("as succeeded")
            await expect(card(page, "Steps").get_by_role("list")).not_to_contain_text("pending")
            await expect(card(page, "Audit trail").locator("code")).to_have_text("charge")
            await expect(card(page, "Timeline")).to_contain_text("notice to charge: settled as succeeded")
    assert (await checkout.patient.get("doubt")).outputs["charge"].data == typed.encode()
    assert "compensate charge" in checkout.booked("doubt")


async def test_a_dialog_that_somebody_else_has_overtaken_settles_nothing(browser, url, checkout):
    async with checkout.payments.consuming():
        await in_doubt(checkout.patient, key := "doubt-halt-ok")
        async with visiting(browser, url, f"#/sagas/shop.patient/{key}", expected="status of 4") as page:
            await begin_settling(page, "succeeded")
            await checkout.patient.settle(key, Succeeded(), **by())
            await stopped(checkout.patient, key, "step_halted")
            await expect(card(page, "It needs a person")).to_contain_text("Stopped at invoice")

            await button(page, "Settle").click()

            await expect(page.get_by_role("dialog")).to_contain_text(
                "at step invoice, and this action is for"
            )
    assert (await checkout.patient.get(key)).entry("invoice").forward == "halted"


async def test_a_queued_charge_is_warned_of_and_undone_once_it_has_run(browser, url, checkout):
    await in_doubt(checkout.hasty, "queued")
    async with visiting(browser, url, "#/sagas/shop.hasty/queued") as page:
        await begin_settling(page, "rejected")
        await expect(page.get_by_role("note")).to_contain_text("execute charge has no answer from payments")
        await button(page, "Settle").click()
        await expect(card(page, "It has ended, but a command could still run")).to_be_visible()
        await expect(step(page, "ship")).to_contain_text("not reached")

        async with checkout.payments.consuming():
            await ended(checkout.hasty, "queued", "manual_intervention")
            await stopped(checkout.hasty, "queued", "effect_after_settlement")
            await until(checkout.hasty, "queued", lambda it: all(each.outcome for each in it.attempts))
            await page.reload()
            await expect(card(page, "It needs a person")).to_contain_text(
                "it took effect, after it was settled"
            )
            await button(page, "Undo…").click()
            await expect(page.get_by_role("dialog")).to_contain_text("Undoes charge.")
            await page.get_by_label("Reason").fill("It was charged after all")
            await button(page, "Undo").click()
            await expect(status(page)).to_have_text("compensated")
    assert checkout.booked("queued")[-1] == "compensate charge"


async def test_a_failing_refund_shows_its_error_and_close_says_that_it_could_run(browser, url, checkout):
    """This workflow keeps no history, so the page has only the notes of deliveries to go by."""
    async with checkout.payments.consuming():
        await with_a_failing_refund(checkout.hasty, "refund")
        async with visiting(browser, url, "#/sagas/shop.hasty/refund") as page:
            failing = card(page, "Messages that are held up")
            await expect(failing).to_contain_text("ConnectionError: The refund service answered 503")
            await expect(failing).to_contain_text("next try")
            await button(page, "Close…").click()
            await expect(page.get_by_role("note")).to_contain_text("undo charge has no answer from payments")
            await page.get_by_label("Reason").fill("Refunded by hand")
            await button(page, "Close").click()

            await expect(status(page)).to_have_text("manually closed")
            await expect(step(page, "reserve")).to_contain_text("not done")
            await expect(failing).to_have_count(0)

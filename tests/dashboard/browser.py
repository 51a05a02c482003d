"""Headless Chromium, and a page that fails its test on a console error or a request to another origin."""

import re
import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from tests.servers.programs import check_allowed, skip_or_fail

# Without these, Chromium calls its makers.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE_MS = 30_000

expect.set_options(timeout=PATIENCE_MS)


@asynccontextmanager
async def chromium():
    check_allowed()
    if (program := shutil.which("chromium")) is None:
        skip_or_fail("chromium is not on PATH")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=FLAGS)
        try:
            yield browser
        finally:
            await browser.close()


@asynccontextmanager
async def visiting(browser, url, fragment="", *, expected=None, **options):
    """`expected` matches the console errors that the test causes: Chromium logs each refused request."""
    errors, requested = [], []
    async with await browser.new_context(base_url=url, **options) as context:
        page = await context.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("console", lambda it: errors.append(it.text) if it.type == "error" else None)
        page.on("pageerror", lambda it: errors.append(str(it)))
        page.on("request", lambda it: requested.append(it.url))
        await page.goto(url + fragment)
        yield page
        assert [it for it in errors if not (expected and re.search(expected, it))] == []
        assert [it for it in requested if not it.startswith(url)] == []


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def status(page):
    return page.locator("h1 + .badge")

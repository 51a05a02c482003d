"""Whom an application's `user` function lets in, and under what name."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace as User

import pytest
from fastapi import FastAPI
from starlette.authentication import (
    AuthCredentials,
    AuthenticationBackend,
    BaseUser,
    SimpleUser,
    UnauthenticatedUser,
)
from starlette.middleware.authentication import AuthenticationMiddleware

from servicebus import ConfigurationError
from servicebus.dashboard import Dashboard
from servicebus.dashboard.routing import OPERATIONS
from servicebus.dashboard.serving import serving
from servicebus.stores import InMemorySagaStore
from servicebus.transports import InMemoryTransport
from tests.dashboard.api_client import BASE, at_url, client_of, in_process
from tests.dashboard.api_shop import shop


@pytest.fixture
def bus():
    return shop(transport=InMemoryTransport(), store=InMemorySagaStore())


class Displayed(BaseUser):
    is_authenticated = True
    display_name = "ada"


async def later(value):
    return value


async def forgets_to_await(request):
    return later("ada")


async def statuses(api):
    """Of every route. A stream that is let in never ends, hence the deadline."""
    async with asyncio.timeout(30):
        return {(await api.http.request(it.verb, BASE + it.path, json={})).status_code for it in OPERATIONS}


def advice(caplog):
    return [it.getMessage() for it in caplog.records if it.name == "servicebus.dashboard.users"]


async def test_behind_starlettes_middleware_a_stranger_gets_nothing_and_a_user_is_named(bus, caplog):
    class ByCookie(AuthenticationBackend):
        async def authenticate(self, connection):
            if who := connection.cookies.get("who"):
                return AuthCredentials(), SimpleUser(who)
            return None

    site, dashboard = FastAPI(), Dashboard(bus, user=lambda request: request.scope.get("user"))
    site.add_middleware(AuthenticationMiddleware, backend=ByCookie())
    site.mount("/ops", dashboard)
    async with bus, in_process(site, "http://localhost/ops") as api:
        assert await statuses(api) == {403}
        api.http.cookies.set("who", "ada")
        await api.add("1", amount=1)
        await dashboard.close()

    *refused, done = [it for it in caplog.records if it.name == "servicebus.dashboard.audit"]
    assert ({it.user for it in refused}, done.user, advice(caplog)) == ({None}, "ada", [])


@pytest.mark.parametrize(
    "answer",
    [
        "ada",
        SimpleUser("ada"),
        Displayed(),
        User(is_authenticated=lambda: True, get_id=lambda: "ada"),
        User(is_authenticated=lambda: later(True), username="", email="ada", display_name="root"),
    ],
)
async def test_text_or_an_authenticated_user_gets_in_by_name(bus, answer):
    for user in (lambda _: answer, lambda _: later(answer)):
        async with client_of(bus, user=user) as api:
            assert (await api.get("/describe"))["user"] == "ada"


@pytest.mark.parametrize(
    "answer",
    [
        *(None, False, "", " \n", UnauthenticatedUser()),
        User(is_authenticated=lambda: False, username="ada"),
        User(is_authenticated=lambda: later(False), username="ada"),
    ],
)
async def test_a_plain_no_is_refused_quietly(bus, answer, caplog):
    async with client_of(bus, user=lambda _: answer) as api:
        assert (await statuses(api), advice(caplog)) == ({403}, [])


@pytest.mark.parametrize(
    ("user", "mistake"),
    [
        (lambda _: True, "type bool"),
        (lambda _: 7, "type int"),
        (lambda _: b"hunter2", "type bytes"),
        (lambda _: {"is_authenticated": True, "username": "hunter2"}, "type dict"),
        (lambda _: Displayed, "a value of type"),
        (lambda _: BaseUser(), "type BaseUser"),
        (lambda _: User(is_authenticated="no", username="ada"), "neither True nor False"),
        (lambda _: User(is_authenticated=True), "has no text in any of get_username"),
        (forgets_to_await, "did not await"),
    ],
)
async def test_a_mistake_is_refused_and_the_log_says_once_what_to_return(bus, user, mistake, caplog):
    async with client_of(bus, user=user) as api:
        assert await statuses(api) == {403}
    [line] = advice(caplog)
    assert mistake in line
    assert "Return the caller's name" in line
    assert "hunter2" not in line


async def test_a_function_that_raises_lets_nobody_in(bus):
    async with client_of(bus, user=lambda request: request.user) as api:
        assert await statuses(api) == {500}


def test_a_name_in_place_of_a_function_is_refused(bus):
    with pytest.raises(ConfigurationError, match="Pass a function"):
        Dashboard(bus, user="ada")


async def test_an_open_stream_ends_when_its_caller_may_no_longer_look(bus, monkeypatch):
    monkeypatch.setattr("servicebus.dashboard.app._RECHECK_SECONDS", 0)
    answers = iter(["ada", None])
    async with serving(bus, user=lambda _: next(answers)) as url, at_url(url) as api, asyncio.timeout(30):
        response = await api.http.get(f"{BASE}/subscribe")
    assert (response.status_code, response.text) == (200, "retry: 5000\n\n")


def test_djangos_users():
    # In a process of its own, since Django can be set up only once.
    code = """
import asyncio, django
from django.conf import settings
from django.utils.functional import SimpleLazyObject
from servicebus.dashboard.users import Users

settings.configure(INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"])
django.setup()
from django.contrib.auth.models import AnonymousUser, User

for user in (AnonymousUser(), User(username="ada")):
    print(asyncio.run(Users(lambda _: SimpleLazyObject(lambda: user)).name_of(None)))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (result.stdout, result.stderr) == ("None\nada\n", "")

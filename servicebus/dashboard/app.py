"""The ASGI app: the pages, the API, and the guard in front of both."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection
from contextlib import aclosing, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, Final

import msgspec
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from servicebus.bus import Bus
from servicebus.dashboard import openapi
from servicebus.dashboard.api import Api
from servicebus.dashboard.guard import HEADERS, Guard
from servicebus.dashboard.problems import Refusal, SignedOut, failure_of
from servicebus.dashboard.routing import BASE, OPERATIONS, Operation
from servicebus.dashboard.users import UserOf
from servicebus.operations.connections import Connections
from servicebus.operations.events import Event
from servicebus.operations.parked import audit
from servicebus.operations.views import json_bytes

_STATIC: Final = Path(__file__).parent / "static"
_LIVE: Final = "/health/live"
_UNLOGGED: Final = ("payload", "body", "output")
_ABSENT: Final = msgspec.Raw()
_RECHECK_SECONDS: Final = 15.0


class Dashboard:
    """An ASGI app that shows these buses. Making one does no I/O, and it needs no lifespan.

    With neither `token` nor `user`, it serves only its own machine. `user` is given each request to the API,
    and returns the caller's name or an authenticated user. Anything else refuses them. `allowed_hosts` are
    the names that it answers to, beside localhost.
    """

    def __init__(
        self,
        *buses: Bus,
        token: str | None = None,
        user: UserOf | None = None,
        allowed_hosts: Collection[str] = (),
        read_only: bool = False,
    ) -> None:
        self._guard = Guard(token=token, user=user, allowed_hosts=allowed_hosts, read_only=read_only)
        self._api = Api(Connections(buses), read_only=read_only)
        routes = [Route(BASE + it.path, partial(self._answer, it), methods=[it.verb]) for it in OPERATIONS]
        self._app = Starlette(
            routes=[
                *routes,
                Route(f"{BASE}/openapi.json", _description),
                Route(_LIVE, _live),
                Route("/", _index),
                Mount("/static", StaticFiles(directory=_STATIC)),
            ],
            exception_handlers={HTTPException: _no_route},
            lifespan=self._lifespan,
        )
        self._app.router.redirect_slashes = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        try:
            # A probe names whatever address it was given, and learns nothing.
            if scope["path"].removeprefix(scope.get("root_path", "")) != _LIVE:
                self._guard.check_host(Request(scope))
        except Refusal as refusal:
            await _failed(refusal)(scope, receive, send_guarded)
        else:
            await self._app(_still_encoded(scope), receive, send_guarded)

    async def close(self) -> None:
        """Stop its jobs, and close its connections now. Idle ones also close by themselves."""
        await self._api.close()

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        yield
        await self.close()

    async def _answer(self, operation: Operation, request: Request) -> Response:
        user, given = None, {}
        try:
            user = await self._guard.caller(request)
            if operation.verb == "POST":
                self._guard.check_change(request)
            given = await operation.arguments(request, user)
            answer = await operation.function(self._api, **given)
            if isinstance(answer, AsyncGenerator):
                return _EventStream(answer, partial(self._guard.caller, request))
            response = _json(answer, operation.status)
            # Pages tell how long ago things were by this clock, since a browser's may be far off.
            response.headers["servicebus-now"] = self._api.connections.clock.now().isoformat()
        except Exception as error:
            response = _failed(error)
        if operation.verb == "POST":
            # As a warning, which `logging` shows even where nobody has set it up.
            outcome = "done" if response.status_code < 400 else "refused or failed"
            audit.warning(
                f"{user or 'A stranger'!r} asked for {request.scope['path']!r}: {outcome}",
                user=user,
                client=request.client and request.client.host,
                operation=operation.function.__name__,
                status=response.status_code,
                **_for_the_log(given),
            )
        return response


class _EventStream(StreamingResponse):
    def __init__(
        self, events: AsyncGenerator[Event, None], check_caller: Callable[[], Awaitable[str]]
    ) -> None:
        self._events = events
        self._check_caller = check_caller
        super().__init__(self._lines(), media_type="text/event-stream", headers={"x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            await super().__call__(scope, receive, send)

    async def _lines(self) -> AsyncIterator[bytes]:
        yield b"retry: 5000\n\n"
        id, checked_at = 0, time.monotonic()
        async for event in self._events:
            # A stream can stay open for days after its caller has lost the right to it.
            if time.monotonic() - checked_at >= _RECHECK_SECONDS:
                try:
                    await self._check_caller()
                except Refusal:
                    return
                checked_at = time.monotonic()
            # From the clock, so that ids go on rising after a reconnect.
            id = max(id + 1, time.time_ns() // 1000)
            yield b"id: %d\nevent: %s\ndata: %s\n\n" % (id, event.event.encode(), msgspec.json.encode(event))


def _still_encoded(scope: Scope) -> Scope:
    """Servers decode a path before it is routed, which would turn a key's slashes into the route's."""
    before, found, _ = scope["path"].partition(f"{BASE}/")
    _, also_found, rest = (scope.get("raw_path") or b"").decode(errors="replace").partition(f"{BASE}/")
    return {**scope, "path": before + found + rest, "path_params": {}} if found and also_found else scope


def _for_the_log(given: dict[str, Any]) -> dict[str, Any]:
    """Give what was asked, without messages' contents."""
    asked = {name: it for name, it in given.items() if name not in ("user", "body")}
    if "body" in given:
        fields = msgspec.structs.asdict(given["body"])
        asked["request"] = {
            name: "..." if name in _UNLOGGED else it
            for name, it in fields.items()
            if it is not None and it != _ABSENT
        }
    return asked


def _json(value: object, status: int = 200) -> Response:
    return Response(json_bytes(value), status, media_type="application/json")


def _failed(error: Exception) -> Response:
    status, failure = failure_of(error)
    response = _json(failure, status)
    if status == 401:
        response.headers["www-authenticate"] = "Bearer"
    elif isinstance(error, SignedOut):
        response.headers["servicebus-signed-out"] = "true"
    return response


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    text = f"There is no {request.method} at this path. {BASE}/openapi.json lists the routes."
    return _failed(Refusal(error.status_code, text))


async def _description(request: Request) -> Response:
    return _json(openapi.description(request.scope.get("root_path", "") + BASE))


async def _live(_: Request) -> Response:
    return _json({"status": "live"})


async def _index(_: Request) -> Response:
    return FileResponse(_STATIC / "index.html")

"""A route is a typed function. Its annotations both check a request and describe it."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Final, Literal, TypeVar, get_origin, get_type_hints
from urllib.parse import unquote

import msgspec
from starlette.requests import Request

from servicebus.dashboard.problems import Refusal
from servicebus.messages import limits

BASE: Final = "/api/v1/sagas"
BODY_BYTES: Final = 2 * limits.BODY_BYTES
"""An edited message travels as text inside JSON, where its quotes take twice the room."""

_DOTS: Final = "dots"

Method = TypeVar("Method", bound=Callable[..., Awaitable[Any]])


@dataclass(frozen=True, slots=True)
class Operation:
    """Its function takes the `Api` and the path's parts by name, and may take `query`, `body` and `user`."""

    verb: Literal["GET", "POST"]
    path: str
    status: int
    function: Callable[..., Awaitable[Any]]
    types: dict[str, Any]

    @property
    def summary(self) -> str:
        return " ".join((inspect.getdoc(self.function) or "").split())

    async def arguments(self, request: Request, user: str) -> dict[str, Any]:
        given: dict[str, Any] = {"user": user} if "user" in self.types else {}
        # Browsers and proxies take `.` and `..` out of a path, however encoded. So `-` may stand in for one.
        dots = request.query_params.get(_DOTS)
        for name, part in request.path_params.items():
            text = dots if part == "-" and dots in (".", "..") else unquote(part)
            given[name] = _converted(f"The {name} in the path", text, self.types[name])
        if "query" in self.types:
            given["query"] = _converted(
                "The query", _query(request, self.types["query"]), self.types["query"]
            )
        if "body" in self.types:
            try:
                # As a float, an amount in a payload would lose digits on its way through.
                decoder = msgspec.json.Decoder(self.types["body"], float_hook=Decimal)
                given["body"] = decoder.decode(await _body(request) or b"{}")
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise _invalid("The request's body", error) from None
        return given


OPERATIONS: Final[list[Operation]] = []
"""Importing `routes` fills it."""


def route(verb: Literal["GET", "POST"], path: str, status: int = 200) -> Callable[[Method], Method]:
    def register(function: Method) -> Method:
        OPERATIONS.append(
            Operation(verb, path, status, function, get_type_hints(function, include_extras=True))
        )
        return function

    return register


def _query(request: Request, of: type) -> dict[str, object]:
    """A list is given by repeating its name."""
    given, types = request.query_params, get_type_hints(of)
    return {
        name: given.getlist(name) if get_origin(types.get(name)) is list else given[name]
        for name in given
        if name != _DOTS or not request.path_params
    }


def _converted(what: str, value: object, to: Any) -> Any:
    try:
        return msgspec.convert(value, to, strict=False)
    except msgspec.ValidationError as error:
        raise _invalid(what, error) from None


def _invalid(what: str, error: Exception) -> Refusal:
    return Refusal(400, f"{what} is wrong: {error!s:.300}. See {BASE}/openapi.json for what it takes.")


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > BODY_BYTES:
            raise Refusal(413, f"The request's body is over {BODY_BYTES:,} bytes. Send less at a time.")
    return bytes(body)

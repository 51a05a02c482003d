"""What an application's `user` function may answer. Anything that is not clearly a yes is a no."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Final, Protocol, TypeAlias

from starlette.requests import Request

from servicebus.logs import get_logger

log = get_logger(__name__)

# A login name comes before one for display, which its owner may be free to choose.
_NAMES: Final = ("get_username", "username", "identity", "email", "display_name", "name", "get_id")


class _User(Protocol):
    @property
    def is_authenticated(self) -> object: ...


UserOf: TypeAlias = Callable[[Request], str | _User | Awaitable[str | _User | None] | None]


class Users:
    def __init__(self, user_of: UserOf) -> None:
        self._user_of = user_of
        self._logged: set[str] = set()

    async def name_of(self, request: Request) -> str | None:
        """Give the caller's name, or None if they may not come in."""
        found = await _awaited(self._user_of(request))
        if found is None or found is False:
            return None
        if isinstance(found, str):
            return str(found) if found.strip() else None
        kind = found.__class__.__name__
        if inspect.iscoroutine(found):
            found.close()
            self._advise("a coroutine that it did not await")
        elif isinstance(found, type) or (authenticated := await _read(found, "is_authenticated")) is None:
            self._advise(f"a value of type {kind}")
        elif authenticated is True:
            for attribute in _NAMES:
                if isinstance(name := await _read(found, attribute), str) and name.strip():
                    return str(name)
            self._advise(f"a {kind} that has no text in any of {', '.join(_NAMES)}")
        elif authenticated is not False:
            self._advise(f"a {kind} whose is_authenticated is neither True nor False")
        return None

    def _advise(self, mistake: str) -> None:
        # Once, since an open page asks again every few seconds.
        if mistake not in self._logged:
            self._logged.add(mistake)
            log.error(
                f"The dashboard refused a caller, because its user= function returned {mistake}. Return "
                "the caller's name as text, a named user whose is_authenticated is True, or None to refuse."
            )


async def _read(user: object, attribute: str) -> object:
    """Read a property or a method, plain or `async`. Starlette's base class leaves its own unimplemented."""
    try:
        value = getattr(user, attribute, None)
        return await _awaited(value() if callable(value) else value)
    except NotImplementedError:
        return None


async def _awaited(value: object) -> object:
    return await value if inspect.isawaitable(value) else value

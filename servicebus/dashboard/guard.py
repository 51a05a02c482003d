"""Who may look, and who may change things."""

import hmac
import ipaddress
import re
from collections.abc import Collection
from typing import Final

from starlette.requests import Request

from servicebus.dashboard.problems import Refusal, SignedOut
from servicebus.dashboard.users import UserOf, Users
from servicebus.errors import ConfigurationError

HEADERS: Final = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache, private",
}

_HOST: Final = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?")
_TOKEN: Final = re.compile(r"[!-~]{16,}")
_PROXIED: Final = ("forwarded", "x-forwarded-for", "x-real-ip")


class Guard:
    def __init__(
        self, *, token: str | None, user: UserOf | None, allowed_hosts: Collection[str], read_only: bool
    ) -> None:
        if token is not None and not _TOKEN.fullmatch(token):
            raise ConfigurationError(
                "The dashboard's token must be 16 or more ASCII characters, with no space. "
                "Make one with: openssl rand -hex 16"
            )
        if user is not None and not callable(user):
            raise ConfigurationError(
                f"The dashboard's user is a {type(user).__name__}. "
                "Pass a function that takes the request and returns the caller's name, or None to refuse."
            )
        if isinstance(allowed_hosts, str):
            raise ConfigurationError(f"allowed_hosts is a list of names. Pass [{allowed_hosts!r}].")
        self._hosts = set(map(_allowed, allowed_hosts))
        if token is None and user is None and (others := [it for it in self._hosts if not is_loopback(it)]):
            raise ConfigurationError(
                f"Anyone who can reach {others[0]} could use the dashboard. Pass token= or user=."
            )
        self._token, self.read_only = token, read_only
        self._users = None if user is None else Users(user)

    def check_host(self, request: Request) -> None:
        """A page elsewhere can point its own name at this address, but cannot change the name it sends."""
        host = request.headers.get("host", "")
        name = _name_in(host)
        if not (name and (name in self._hosts or is_loopback(name) or (self._token and _address(name)))):
            raise Refusal(
                403,
                f"The dashboard does not answer to the host {host!r:.100}. "
                "Use localhost, or name this one with --allow-host or allowed_hosts=.",
            )

    async def caller(self, request: Request) -> str:
        client = request.client.host if request.client else "unknown"
        if self._token is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode(), self._token.encode())
            if not matches or scheme.lower() != "bearer":
                raise Refusal(401, "The token is missing or wrong. Send it as `Authorization: Bearer TOKEN`.")
        if self._users is not None:
            if (name := await self._users.name_of(request)) is None:
                raise SignedOut(
                    403, "The application does not let you use the dashboard. Sign in to it first."
                )
            return name
        if self._token is not None:
            return f"token@{client}"
        _check_local(request)
        return f"local@{client}"

    def check_change(self, request: Request) -> None:
        if self.read_only:
            raise Refusal(403, "This dashboard is read-only. Use one that is not, or the command line.")
        headers = request.headers
        origin, own = headers.get("origin"), headers["host"].lower()
        if headers.get("sec-fetch-site", "same-origin") != "same-origin" or (
            origin is not None and origin.lower() not in (f"http://{own}", f"https://{own}")
        ):
            raise Refusal(403, "A page from another origin may not make changes. Use the dashboard's own.")
        # No form can send this type, and no script elsewhere without a consent that is never given.
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal(415, "A change is sent as JSON. Add the header `Content-Type: application/json`.")


def acting_as(name: str, *, local_only: bool) -> UserOf:
    """Give every caller this name. Unlike an application's `user`, this vouches for nobody."""

    def user(request: Request) -> str:
        if local_only:
            _check_local(request)
        return name

    return user


def _check_local(request: Request) -> None:
    client = request.client
    if not (client and is_loopback(client.host)) or any(name in request.headers for name in _PROXIED):
        raise Refusal(403, "The dashboard serves only its own machine. To serve others, give it a token.")


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host == "localhost" if address is None else address.is_loopback


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _name_in(host: str) -> str | None:
    found = _HOST.fullmatch(host.lower())
    return found and (found[1] or found[2])


def _allowed(host: str) -> str:
    if (name := _name_in(host)) is None:
        raise ConfigurationError(f"{host!r} is not a host's name. Write it like ops.example.com.")
    return name

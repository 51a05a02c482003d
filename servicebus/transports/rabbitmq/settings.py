"""The transport's settings come from its URL and keyword arguments."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from servicebus.errors import ConfigurationError
from servicebus.transports.options import DAY, Option, read_options, seconds

_PORTS = {"amqp": 5672, "amqps": 5671}
_TIMEOUT = Option("a number of seconds above 0, up to a day", seconds, lambda it: 0 < it <= DAY)
_OPTIONS = {
    "queue_type": Option("'classic' or 'quorum'", lambda it: it, lambda it: it in ("classic", "quorum")),
    "delivery_limit": Option("'lifted'", lambda it: it, lambda it: it == "lifted"),
    "heartbeat": Option("a number of seconds, or 0 for none", seconds, lambda it: 0 <= it <= 65_535),
    **dict.fromkeys(("confirm_timeout", "connect_timeout"), _TIMEOUT),
    **dict.fromkeys(("ca_file", "cert_file", "key_file"), Option("a path", str, bool)),
    "server_name": Option("a host name", str, bool),
}


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int
    tls: bool
    vhost: str
    user: str
    password: str = field(repr=False)

    @property
    def netloc(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class Settings:
    """Times are in seconds."""

    addresses: tuple[Address, ...]
    queue_type: str = "classic"
    delivery_limit: str | None = None
    heartbeat: float = 8
    confirm_timeout: float = 15
    connect_timeout: float = 5
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    server_name: str | None = None

    @property
    def where(self) -> str:
        return ", ".join(address.netloc for address in self.addresses)

    @property
    def reply_timeout(self) -> float:
        """The broker may take this long to answer a request, such as a declaration."""
        return max(self.confirm_timeout, self.connect_timeout)


def read_settings(url: str, arguments: Mapping[str, object]) -> Settings:
    addresses = []
    given: dict[str, object] = {}
    for part in re.split(r";\s*(?=\w+://)", url.strip().rstrip(";")):
        address, query = _read_url(part)
        addresses.append(address)
        given.update(query)
    options = read_options("RabbitMQ", _OPTIONS, given, arguments)
    if "heartbeat" in options:
        options["heartbeat"] = math.ceil(options["heartbeat"])  # AMQP counts whole seconds.
    settings = Settings(tuple(addresses), **options)
    for name in ("ca_file", "cert_file", "key_file", "server_name"):
        if name in options and not all(address.tls for address in addresses):
            raise ConfigurationError(f"The RabbitMQ option {name} is for TLS. Use amqps:// URLs with it.")
    if settings.key_file and not settings.cert_file:
        raise ConfigurationError("The RabbitMQ option key_file needs its certificate. Set cert_file too.")
    return settings


def _read_url(url: str) -> tuple[Address, list[tuple[str, str]]]:
    try:
        parts = urlsplit(url)
        port = parts.port or _PORTS[parts.scheme]
        # An "@" past the host is the end of a password, which the pieces before it would give away.
        readable = parts.scheme in _PORTS and "@" not in parts.path + parts.query and "#" not in url
        readable = readable and bool((parts.hostname or "localhost").encode("idna"))
    except (ValueError, KeyError):
        readable = False
    if not readable:
        raise ConfigurationError(
            "The RabbitMQ URL cannot be read. Write it as amqp://user:password@host:5672/vhost, "
            "and percent-encode any of / ? # @ [ ] in the password or virtual host."
        )
    address = Address(
        host=parts.hostname or "localhost",
        port=port,
        tls=parts.scheme == "amqps",
        vhost=unquote(parts.path[1:]) or "/",
        user=unquote(parts.username or "guest"),
        password=unquote(parts.password or "guest"),
    )
    return address, parse_qsl(parts.query, keep_blank_values=True)

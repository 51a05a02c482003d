"""The transport's settings, from its URL and keyword arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from kombu.utils.url import url_to_parts

from servicebus.errors import ConfigurationError

_SHORTEST = {"lease": 1.0, "confirm_timeout": 0.1, "connect_timeout": 0.1}
_FILES = ("ca_file", "cert_file", "key_file")
_TEXTS = (*_FILES, "ssl_ca_path")
_SWITCH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# For a client, Python's CERT_OPTIONAL means the same as CERT_REQUIRED.
_CHOICES = {
    "ssl": _SWITCH,
    "ssl_check_hostname": _SWITCH,
    "ssl_cert_reqs": {"required": True, "optional": True, "none": False, "2": True, "1": True, "0": False},
}
_OUR_NAMES = {"ssl_ca_certs": "ca_file", "ssl_certfile": "cert_file", "ssl_keyfile": "key_file"}
"""For those that redis-py and Celery use."""


@dataclass(frozen=True, slots=True)
class Settings:
    """Times are in seconds."""

    host: str
    port: int
    database: int
    tls: bool
    user: str | None
    password: str | None = field(repr=False)
    lease: float = 5
    confirm_timeout: float = 15
    connect_timeout: float = 5
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    ssl_ca_path: str | None = None
    ssl_cert_reqs: bool = True
    ssl_check_hostname: bool = True

    @property
    def where(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def read_settings(url: str, arguments: Mapping[str, object]) -> Settings:
    """An argument that is not None wins over the URL's option of the same name."""
    url = url.strip()
    try:
        parts = url_to_parts(url)
        database = int((parts.path or "").rstrip("/") or 0)
        # An "@" past the host is the end of a password, which the pieces before it would give away.
        readable = parts.scheme in ("redis", "rediss") and "@" not in url.partition("?")[2] and "#" not in url
        readable = readable and url.count("://") == 1 and bool((parts.hostname or "localhost").encode("idna"))
    except ValueError:
        readable = False
    if not readable:
        raise ConfigurationError(
            "The Redis URL cannot be read. Write it as redis://user:password@host:6379/0, where 0 is the "
            "database's number, and percent-encode any of / ? # @ [ ] in the password."
        )
    given = {_OUR_NAMES.get(name, name): value for name, value in parts.query.items()}
    given |= {name: value for name, value in arguments.items() if value is not None}
    options = {name: _option(name, value) for name, value in given.items()}
    tls = options.pop("ssl", parts.scheme == "rediss")
    if parts.scheme == "rediss" and not tls:
        raise ConfigurationError("The Redis URL asks for TLS with rediss://, and has ssl=false. Change one.")
    settings = Settings(
        host=parts.hostname or "localhost",
        port=parts.port or 6379,
        database=database,
        tls=tls,
        user=parts.username,
        password=parts.password,
        **options,
    )
    for name in options:
        if name not in _SHORTEST and not tls:
            raise ConfigurationError(f"The Redis option {name} is for TLS. Use a rediss:// URL with it.")
    if settings.key_file and not settings.cert_file:
        raise ConfigurationError("The Redis option key_file needs its certificate. Set cert_file too.")
    return settings


def _option(name: str, value: Any) -> Any:
    if name in _TEXTS:
        return str(value)
    if name in _CHOICES:
        word = value.lower().removeprefix("ssl.").removeprefix("cert_")
        if word not in _CHOICES[name]:
            words = ", ".join(it for it in _CHOICES[name] if it.isalpha())
            raise ConfigurationError(f"The Redis option {name} must be one of {words}, not {value!r}.")
        return _CHOICES[name][word]
    if name not in _SHORTEST:
        known = ", ".join((*_SHORTEST, *_TEXTS, *_CHOICES, *_OUR_NAMES))
        raise ConfigurationError(f"The Redis URL has an unknown option, {name!r}. The options are {known}.")
    try:
        seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
    except (TypeError, ValueError):
        seconds = 0
    if not _SHORTEST[name] <= seconds <= 86_400:
        raise ConfigurationError(
            f"The Redis option {name} must be a number of seconds from {_SHORTEST[name]:g} up to a day, "
            f"not {value!r}."
        )
    return seconds

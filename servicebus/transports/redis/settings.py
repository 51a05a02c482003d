"""The transport's settings come from its URL and keyword arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kombu.utils.url import url_to_parts

from servicebus.errors import ConfigurationError
from servicebus.transports.options import DAY, Option, read_options, seconds


def _choice(words: Mapping[str, bool]) -> Option:
    expected = f"one of {', '.join(filter(str.isalpha, words))}"
    return Option(expected, lambda word: words.get(word.lower().removeprefix("ssl.").removeprefix("cert_")))


def _time(shortest: float) -> Option:
    return Option(
        f"a number of seconds from {shortest:g} up to a day", seconds, lambda it: shortest <= it <= DAY
    )


_TIMES = {"lease": _time(1), "confirm_timeout": _time(0.1), "connect_timeout": _time(0.1)}
_SWITCH = _choice({"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False})
# For a client, Python's CERT_OPTIONAL means the same as CERT_REQUIRED.
_REQUIRED = _choice({"required": True, "optional": True, "none": False, "2": True, "1": True, "0": False})
_PATH = Option("a path", str)
_OUR_NAMES = {"ssl_ca_certs": "ca_file", "ssl_certfile": "cert_file", "ssl_keyfile": "key_file"}
"""The keys are the names that redis-py and Celery use."""
_OPTIONS = {
    **_TIMES,
    **dict.fromkeys(("ca_file", "cert_file", "key_file", "ssl_ca_path"), _PATH),
    "ssl": _SWITCH,
    "ssl_check_hostname": _SWITCH,
    "ssl_cert_reqs": _REQUIRED,
    **dict.fromkeys(_OUR_NAMES, _PATH),
}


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
    options = read_options("Redis", _OPTIONS, given, arguments)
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
        if name not in _TIMES and not tls:
            raise ConfigurationError(f"The Redis option {name} is for TLS. Use a rediss:// URL with it.")
    if settings.key_file and not settings.cert_file:
        raise ConfigurationError("The Redis option key_file needs its certificate. Set cert_file too.")
    return settings

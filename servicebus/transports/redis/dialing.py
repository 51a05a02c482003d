"""This module gets a Redis client from kombu, and says plainly why a call on it failed."""

import re
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager

from kombu.connection import Connection
from redis import Redis
from redis.exceptions import (
    AuthenticationError,
    NoPermissionError,
    OutOfMemoryError,
    ReadOnlyError,
    ResponseError,
)

from servicebus.drivers.tls import check_tls_files
from servicebus.errors import BrokerUnavailableError, ConfigurationError, ServiceBusError
from servicebus.transports.redis.settings import Settings

_MISTAKES = {
    "DB index is out of range": "has no database of that number. Correct the end of the URL.",
    "Error compiling script": "is too old. Use Redis 7 or later.",
    "cluster": "is in cluster mode, which the transport cannot use. Use a server with cluster-enabled no.",
    "protected mode": "is in protected mode, and serves only its own machine. Give it a password.",
}
_UNKNOWN_COMMAND = re.compile(r"unknown command [`'](\w+)")
_TLS_ALERTS = ("CERTIFICATE_REQUIRED", "ALERT_UNKNOWN_CA", "ALERT_BAD_CERTIFICATE")


@contextmanager
def dial(settings: Settings) -> Iterator[Redis]:
    """Any thread may use the client. It reconnects when next used, and never repeats a command by itself."""
    check_tls_files("Redis", settings.ca_file, settings.cert_file, settings.key_file)
    tls = {
        # Always given, since kombu's default for rediss:// trusts any certificate.
        "ssl_cert_reqs": ssl.CERT_REQUIRED if settings.ssl_cert_reqs else ssl.CERT_NONE,
        "ssl_check_hostname": settings.ssl_cert_reqs and settings.ssl_check_hostname,
        "ssl_ca_path": settings.ssl_ca_path,
        "ssl_ca_certs": settings.ca_file,
        "ssl_certfile": settings.cert_file,
        "ssl_keyfile": settings.key_file,
    }
    transport = Connection(  # type: ignore[no-untyped-call]
        transport="redis",
        hostname=settings.host,
        port=settings.port,
        userid=settings.user,
        password=settings.password,
        virtual_host=str(settings.database),
        ssl=tls if settings.tls else False,
        transport_options={
            "socket_timeout": settings.confirm_timeout,
            "socket_connect_timeout": settings.connect_timeout,
            "socket_keepalive": True,
            "max_connections": 10_000,  # Each consumer needs two.
        },
    ).transport
    with closing(transport.create_channel(transport)) as channel, channel.conn_or_acquire() as client:
        channel.async_pool.disconnect()  # kombu's own, which it only pinged
        yield client


def outage(settings: Settings, error: Exception) -> BrokerUnavailableError:
    """The server has worked before. Whatever it refuses now, no message is to blame."""
    return BrokerUnavailableError(str(explain(settings, error)))


def explain(settings: Settings, error: Exception) -> ServiceBusError:
    """At start-up, an error that waiting will not mend becomes a `ConfigurationError`."""
    server, reason = f"Redis at {settings.where}", " ".join(str(error).split()).rstrip(".")
    # First, and without the rest of the server's words: they repeat the arguments, a password among them.
    if unknown := _UNKNOWN_COMMAND.search(reason):
        return ConfigurationError(
            f"{server} does not know the command {unknown[1].upper()}. If this is a Sentinel's port, "
            "name the primary instead, which `SENTINEL get-master-addr-by-name` gives. Otherwise use Redis 7 "
            "or later, with that command enabled."
        )
    if isinstance(error, AuthenticationError):
        return ConfigurationError(
            f"{server} refused the login. Check the URL, which has the form redis://user:password@host, "
            "or redis://:password@host with no user."
        )
    if isinstance(error, NoPermissionError) or "ACL failure" in reason:
        return ConfigurationError(
            f"{server} refused a command: {reason}. "
            "Give the user ~servicebus:* &servicebus:* +@all -@dangerous."
        )
    if isinstance(cause := error.__context__, ssl.SSLCertVerificationError):
        return ConfigurationError(
            f"{server} has a certificate that is not trusted: {cause.verify_message.rstrip('.')}. "
            "Set ca_file to its authority's certificate, and use the host name that it was issued for."
        )
    if any(alert in reason for alert in _TLS_ALERTS):
        return ConfigurationError(
            f"{server} wants a client certificate that it trusts. Name one with cert_file and key_file."
        )
    if isinstance(error, OutOfMemoryError):
        return BrokerUnavailableError(
            f"{server} is full. Raise its maxmemory, or let workers empty its queues."
        )
    if isinstance(error, ReadOnlyError):
        return BrokerUnavailableError(f"{server} is a replica. Unless it is failing over, use the primary.")
    if isinstance(error, ResponseError):
        for sign, mistake in _MISTAKES.items():
            if sign in reason:
                return ConfigurationError(f"{server} {mistake}")
        return BrokerUnavailableError(f"{server} cannot do its work: {reason}. Look at its log.")
    return BrokerUnavailableError(
        f"{server} cannot be reached: {reason}. Check that it is running, and the URL's scheme and port."
    )

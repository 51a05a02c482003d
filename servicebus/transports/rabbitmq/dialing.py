"""This module opens an AMQP connection with kombu, and says plainly why that failed."""

import os
import re
import socket
import ssl
from typing import Any

from amqp.exceptions import AccessRefused, AMQPError, NotAllowed
from kombu.connection import Connection

from servicebus.drivers.tls import check_tls_files
from servicebus.errors import BrokerUnavailableError, ConfigurationError
from servicebus.transports.rabbitmq.settings import Address, Settings

# py-amqp's default of one second would end a connection that is only waiting out a memory alarm.
_SOCKET_SETTINGS = {socket.TCP_USER_TIMEOUT: 0} if hasattr(socket, "TCP_USER_TIMEOUT") else {}
_AT_CONNECTION_LIMIT = re.compile(r"limit.* reached")


def dial(settings: Settings, purpose: str, first: int) -> tuple[Any, int]:
    """Try each address once, from `first` on. The result is a py-amqp connection and its address's index."""
    check_tls_files("RabbitMQ", settings.ca_file, settings.cert_file, settings.key_file)
    failures: list[tuple[Address, Exception]] = []
    for step in range(len(settings.addresses)):
        index = (first + step) % len(settings.addresses)
        try:
            return _open(settings, settings.addresses[index], purpose), index
        except (OSError, AMQPError) as error:
            failures.append((settings.addresses[index], error))
    for address, failure in failures:
        if mistake := _mistake(address, failure):
            raise ConfigurationError(f"RabbitMQ at {address.netloc} {mistake}")
    reasons = "; ".join(f"{address.netloc} ({reason_of(failure)})" for address, failure in failures)
    raise BrokerUnavailableError(
        f"RabbitMQ cannot be reached at {reasons}. Check that it is running, and the URL's scheme and port."
    )


def reason_of(error: BaseException) -> str:
    text = getattr(error, "reply_text", None) or getattr(error, "strerror", None) or str(error)
    return " ".join(str(text).split()) or type(error).__name__


def _open(settings: Settings, address: Address, purpose: str) -> Any:
    tls = {
        "server_hostname": settings.server_name or address.host,  # without it, any name is accepted
        "cert_reqs": ssl.CERT_REQUIRED,
        "ca_certs": settings.ca_file,
        "certfile": settings.cert_file,
        "keyfile": settings.key_file,
    }
    broker = Connection(  # type: ignore[no-untyped-call]
        transport="pyamqp",
        userid=address.user,
        password=address.password,
        virtual_host=address.vhost,
        ssl=tls if address.tls else False,
        heartbeat=settings.heartbeat,
        connect_timeout=settings.connect_timeout,
        transport_options={
            "host": address.netloc,
            "socket_settings": _SOCKET_SETTINGS,
            "client_properties": {"connection_name": f"servicebus {purpose}, process {os.getpid()}"},
        },
    )
    return broker.transport.establish_connection()


def _mistake(address: Address, error: Exception) -> str | None:
    """Say what is wrong, if it is something that waiting will not mend."""
    if isinstance(error, AccessRefused):
        return f"refused the login of user {address.user!r}. Check the user name and password in the URL."
    if isinstance(error, NotAllowed) and not _AT_CONNECTION_LIMIT.search(reason_of(error)):
        return (
            f"refused virtual host {address.vhost!r}: {reason_of(error)}. "
            f"Check that it exists and that user {address.user!r} has permissions on it."
        )
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"has a certificate that is not trusted: {error.verify_message.rstrip('.')}. "
            "Set ca_file to its authority's certificate, and use the host name that it was issued for."
        )
    return None

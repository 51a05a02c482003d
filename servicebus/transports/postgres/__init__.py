"""This package keeps durable queues in PostgreSQL tables, so that a service needs no broker."""

# This import comes first, since it explains a missing driver.
import servicebus.drivers.postgres  # noqa: F401
from servicebus.transports.postgres.transport import PostgresTransport

__all__ = ["PostgresTransport"]

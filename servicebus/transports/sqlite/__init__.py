"""This package keeps durable queues in a SQLite file, which the processes of one machine may share."""

from servicebus.transports.sqlite.transport import SqliteTransport

__all__ = ["SqliteTransport"]

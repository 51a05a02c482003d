"""This store keeps sagas and timeouts in a SQLite file, which the processes of one machine may share."""

from servicebus.stores.sqlite.store import SqliteSagaStore

__all__ = ["SqliteSagaStore"]

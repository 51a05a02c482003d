"""This store keeps sagas and timeouts in PostgreSQL, beside the application's own tables."""

# This import comes first, since it explains a missing driver.
import servicebus.drivers.postgres  # noqa: F401
from servicebus.stores.postgres.store import PostgresSagaStore

__all__ = ["PostgresSagaStore"]

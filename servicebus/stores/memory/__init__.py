"""These stores are for tests, and live and die with their process.

Every call first yields to the event loop, so callers race as they do on a real store. Nothing here reads a
clock or a random number: the same calls give the same answers.
"""

from servicebus.stores.memory.sagas import InMemorySagaStore
from servicebus.stores.memory.timeouts import InMemoryTimeoutStore

__all__ = ["InMemorySagaStore", "InMemoryTimeoutStore"]

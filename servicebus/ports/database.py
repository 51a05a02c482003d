"""A framework knows where the application's database is."""

from abc import ABC, abstractmethod

from servicebus.ports.store import ISagaStore
from servicebus.ports.transport import ITransport


class AppDatabase(ABC):
    """A bus takes this in place of a URL. It asks at each use, since a test runner changes the answer."""

    @abstractmethod
    def _as_store(self) -> ISagaStore: ...

    @abstractmethod
    def _as_transport(self) -> ITransport: ...

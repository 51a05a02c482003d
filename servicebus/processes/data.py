"""The two classes that users subclass."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Generic, TypeAlias, TypeVar
from uuid import UUID

from servicebus.errors import ConfigurationError
from servicebus.processes.context import ProcessContext

Key: TypeAlias = str | int | UUID


@dataclass
class ProcessData:
    """A saga's state. Subclass it as a dataclass whose fields all have defaults."""

    correlation_id: str = field(default="", kw_only=True)
    """The saga's key. The bus sets it, and handlers may not change it."""


def check_data_class(process: str, data: object) -> None:
    if not (isinstance(data, type) and issubclass(data, ProcessData)):
        raise ConfigurationError(f"The data of {process} must be a subclass of ProcessData, not {data!r}.")
    if "__dataclass_fields__" not in vars(data) and getattr(data, "__annotations__", None):
        raise ConfigurationError(f"The fields of {data.__name__} would not be saved. Put @dataclass on it.")


Data = TypeVar("Data", bound=ProcessData)
Message = TypeVar("Message")


class ProcessHandler(ABC, Generic[Data, Message]):
    """One step of a process. One object serves all its sagas at once, so state belongs in `data`."""

    @abstractmethod
    async def handle(self, message: Message, data: Data, context: ProcessContext) -> None:
        """Change `data` and queue effects on `context`. If this raises, neither is kept."""

    def correlate(self, message: Message) -> Key | None:
        """Override this to work out the saga's key, where `correlate_by` cannot name it."""
        raise NotImplementedError

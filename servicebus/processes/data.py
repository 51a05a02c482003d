"""The two classes that users subclass."""

import inspect
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Generic, NoReturn, TypeAlias, TypeVar
from uuid import UUID

from servicebus.errors import ConfigurationError
from servicebus.logs import get_logger
from servicebus.messages.names import class_of
from servicebus.processes.context import ProcessContext

Key: TypeAlias = str | int | UUID

log = get_logger(__name__)

_WRITTEN_BY_DATACLASS = ("__init__", "__repr__", "__eq__", "__hash__", "__replace__")


class _Hidden:
    """It hides an inherited attribute."""

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"{owner.__name__} is a pydantic model, not a dataclass.")


@dataclass
class ProcessData:
    """A saga's state. Subclass it as a dataclass or a pydantic model, whose fields all have defaults."""

    correlation_id: str = field(default="", kw_only=True)
    """The saga's key. The bus sets it, and handlers may not change it."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not _is_model(cls):
            return
        # Whichever base comes first, a model is built, shown and compared as pydantic has it.
        for name in _WRITTEN_BY_DATACLASS:
            owners = [base for base in cls.__mro__ if name in vars(base)]
            others = [base for base in owners if not _is_decorated(base)]
            if others and others[0] is not owners[0]:
                setattr(cls, name, vars(others[0])[name])
        # An encoder that took it for a dataclass would write correlation_id alone.
        cls.__dataclass_fields__ = _Hidden()  # type: ignore[assignment]


def check_data_class(process: str, data: object) -> None:
    """Refuse a class that has fields which would not be saved. Its codec checks those that would."""
    data = class_of(data)
    if not (isinstance(data, type) and issubclass(data, ProcessData)):
        raise ConfigurationError(
            f"The data of {process} must be a subclass of ProcessData, not {data!r}. "
            "It may be a dataclass or a pydantic model, and may hold a msgspec Struct in a field."
        )
    if inspect.isabstract(data):
        raise ConfigurationError(f"{data.__name__} is abstract. Give {process} a class that can be built.")
    if not _is_model(data):
        _check_dataclass(data)
    elif decorated := [base for base in data.__mro__ if _is_model(base) and _is_decorated(base)]:
        raise ConfigurationError(f"{decorated[0].__name__} is a pydantic model. Take @dataclass off it.")


def _check_dataclass(data: type[ProcessData]) -> None:
    saved = {it.name for it in fields(data)}
    if saved - set(getattr(data, "__pydantic_fields__", saved)):
        raise ConfigurationError(
            f"The fields of {data.__name__} would not be saved, since its base is a pydantic dataclass. "
            "Put @pydantic.dataclasses.dataclass on it too."
        )
    for base in data.__mro__:
        if issubclass(base, ProcessData) and vars(base).get("__attrs_attrs__"):
            raise ConfigurationError(
                f"{base.__name__} is an attrs class, whose fields cannot be saved. Use @dataclass instead."
            )
        if _is_decorated(base):
            continue
        declared = inspect.get_annotations(base)
        lost = [name for name in declared if name not in saved and _is_state(data, name, declared[name])]
        if base is data and declared:
            raise ConfigurationError(
                f"The fields of {base.__name__} would not be saved. "
                "Put @dataclass on it, or derive it from pydantic 2's BaseModel too."
            )
        if lost:
            # A base serves other classes too, and may well mean these as settings.
            log.warning(
                "A base class's attributes are not saved. Put @dataclass on it, or mark them as ClassVar",
                data=data.__name__,
                base=base.__name__,
                attributes=lost,
            )


def _is_state(data: type, name: str, annotation: object) -> bool:
    """Whether an annotated name looks like a field, and not like a constant or a property."""
    constant = name.isupper() or str(annotation).partition("[")[0].endswith(("ClassVar", "Final"))
    computed = isinstance(getattr(data, name, None), property | cached_property)
    return not (constant or computed or name.startswith("_"))


def _is_model(cls: type) -> bool:
    pydantic = sys.modules.get("pydantic")  # Whoever has made a model has imported it.
    return pydantic is not None and issubclass(cls, pydantic.BaseModel)


def _is_decorated(cls: type) -> bool:
    return "__dataclass_params__" in vars(cls)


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

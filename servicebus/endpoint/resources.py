"""Things that handlers share, opened once in each worker."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from servicebus.errors import ConfigurationError, UsageError
from servicebus.pipeline.functions import name_of

T = TypeVar("T", covariant=True)

# Each worker's handlers see that worker's own values, even with several workers in one process.
opened: ContextVar[dict["Resource[Any]", Any]] = ContextVar("servicebus_resources")


class Resource(Generic[T]):
    """The handle that `Bus.resource` gives."""

    def __init__(self, factory: Callable[[], AbstractAsyncContextManager[T]]) -> None:
        if not callable(factory):
            raise ConfigurationError(
                "bus.resource takes a function that makes an async context manager, so that each worker "
                f"has its own, not a {type(factory).__name__}. Pass the class, or a lambda."
            )
        self._factory = factory

    def __repr__(self) -> str:
        return f"Resource({name_of(self._factory)})"

    def get(self) -> T:
        """This worker's value. For use in handlers, and in resources registered after this one."""
        try:
            value: T = opened.get()[self]
        except LookupError:
            raise UsageError(f"{self!r} is not open here. Call get() inside a handler of its bus.") from None
        return value

    # Nothing is kept in the handle, so a covariant parameter does no harm.
    def replaced_by(self, stand_in: T) -> dict["Resource[Any]", object]:  # type: ignore[misc]
        """A harness's `resources`, with a stand-in that a type checker checks. Join several with `|`."""
        return {self: stand_in}


async def open_all(
    resources: Iterable[Resource[Any]], stand_ins: Mapping[Resource[Any], object], stack: AsyncExitStack
) -> dict[Resource[Any], Any]:
    values = dict(stand_ins)
    with seeing(values):
        for resource in resources:
            if resource not in values:
                values[resource] = await _open(resource, stack)
    return values


@contextmanager
def seeing(values: dict[Resource[Any], Any]) -> Iterator[None]:
    token = opened.set(values)
    try:
        yield
    finally:
        opened.reset(token)


async def _open(resource: Resource[T], stack: AsyncExitStack) -> T:
    manager = resource._factory()
    if not isinstance(manager, AbstractAsyncContextManager):
        raise ConfigurationError(
            f"{resource!r} made a {type(manager).__name__}, which is not an async context manager. "
            "Write the factory with @contextlib.asynccontextmanager."
        )
    value = await manager.__aenter__()
    # Cancelling is how a worker is stopped, so the resource is not told of it as an error.
    stack.push_async_callback(manager.__aexit__, None, None, None)
    return value

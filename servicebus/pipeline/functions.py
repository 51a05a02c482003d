"""Users' handler functions: reading their signatures, and running them."""

import asyncio
import contextvars
import inspect
import types
import typing
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from servicebus.errors import ConfigurationError, UsageError
from servicebus.messages.checks import check_duration
from servicebus.pipeline.context import Effects, running
from servicebus.pipeline.groups import representative_error
from servicebus.pipeline.middleware import Filtered, IncomingMiddleware, chain
from servicebus.pipeline.runtime import Runtime


class UserFunction:
    def __init__(self, function: Callable[..., Any], name: str, timeout: timedelta | None = None) -> None:
        self.name = name
        self._function = function
        self._timeout = None if timeout is None else check_duration(f"The timeout of {name}", timeout)
        self._is_async = is_async(function)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigurationError(f"{name} yields, so calling it does nothing. Remove the yield.")

    def check_transactional(self, wanted: object) -> bool:
        if wanted and not self._is_async:
            raise ConfigurationError(
                f"{self.name} has transactional=True, and the store's connection belongs to the event loop. "
                "Make it an `async def`."
            )
        return bool(wanted)

    async def run(self, runtime: Runtime, effects: Effects, *arguments: object, bare: bool = False) -> None:
        """Run the function inside the middleware, which may raise `Filtered`. `bare` leaves that out.

        The message is the first argument, and the context the last.
        """
        threads = runtime.threads
        token = running.set(effects)
        task = asyncio.current_task()
        assert task is not None
        cancellations = task.cancelling()
        try:
            if runtime.middleware and not bare:
                await self._call_within(runtime.middleware, effects, threads, arguments)
            elif self._timeout is None:
                await self._call(threads, arguments)
            else:
                await self._call_in_time(threads, arguments, self._timeout)
        except asyncio.CancelledError as error:
            if being_cancelled():
                cancellations = task.cancelling()
                raise
            raise UsageError(f"{self.name} awaited something that was cancelled.") from error
        except ExceptionGroup as group:
            failure = representative_error(group)
        else:
            return
        finally:
            effects.open = False
            running.reset(token)
            # Before Python 3.13 a failed TaskGroup leaves its count behind, which would pass for a stop.
            while task.cancelling() > cancellations:
                task.uncancel()
        # Out here, so that the error keeps its own context.
        raise failure

    async def _call_within(
        self,
        layers: Sequence[IncomingMiddleware],
        effects: Effects,
        threads: Executor,
        arguments: Sequence[object],
    ) -> None:
        succeeded = False

        async def call() -> None:
            nonlocal succeeded
            effects.check_open()
            before = len(effects.messages)
            try:
                if self._timeout is None:
                    await self._call(threads, arguments)
                else:
                    await self._call_in_time(threads, arguments, self._timeout)
            except BaseException:
                # Middleware may swallow the error, and half of a handler's work must still not be kept.
                del effects.messages[before:]
                raise
            succeeded = True

        await chain(layers, arguments[0], arguments[-1], call)
        if not succeeded:
            raise Filtered([effect for effect in effects.messages if effect.kind == "message"])

    async def _call_in_time(self, threads: Executor, arguments: Sequence[object], limit: timedelta) -> None:
        loop = asyncio.get_running_loop()

        def start_clock() -> None:
            with suppress(RuntimeError):  # The run is already over.
                deadline.reschedule(loop.time() + limit.total_seconds())

        try:
            async with asyncio.timeout(None) as deadline:
                # The wait for a free thread is not the handler's time.
                await self._call(threads, arguments, partial(loop.call_soon_threadsafe, start_clock))
        except (TimeoutError, asyncio.CancelledError) as error:  # The second after a failed TaskGroup.
            if not deadline.expired():
                raise
            raise TimeoutError(f"{self.name} ran past its timeout of {limit}.") from error

    async def _call(
        self, threads: Executor, arguments: Sequence[object], on_start: Callable[[], object] = lambda: None
    ) -> None:
        if self._is_async:
            on_start()
            await self._function(*arguments)
            return
        call = partial(contextvars.copy_context().run, self._in_thread, arguments, on_start)
        result = await asyncio.get_running_loop().run_in_executor(threads, call)
        # An async function under a decorator that hides the fact.
        if inspect.isawaitable(result):
            await result

    def _in_thread(self, arguments: Sequence[object], on_start: Callable[[], object]) -> object:
        on_start()
        try:
            return self._function(*arguments)
        except StopIteration as error:
            # A future cannot hold this one, and the message would wait for ever.
            raise RuntimeError(f"{self.name} raised StopIteration.") from error


def being_cancelled() -> bool:
    """Whether a `CancelledError` here is meant for this task, and did not leak from something it awaited."""
    return (task := asyncio.current_task()) is not None and task.cancelling() > 0


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def annotations_of(function: Callable[..., Any], name: str, parameters: Sequence[str]) -> list[Any]:
    """The annotation of each parameter that the bus will pass, or None where there is none to be had."""
    shape = f"({', '.join(parameters)})"
    try:
        signature = inspect.signature(function)
        signature.bind(*parameters)
    except TypeError:
        raise ConfigurationError(f"The handler {name} must be a function that takes {shape}.") from None
    scope = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", None)
    if scope is None:
        scope = getattr(type(function).__call__, "__globals__", {})
    found = [_resolve(parameter.annotation, scope) for parameter in signature.parameters.values()]
    return [*found, *[None] * len(parameters)][: len(parameters)]


def message_types_of(annotation: Any, name: str) -> Sequence[type[Any]]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    classes = typing.get_args(annotation) if is_union else (annotation,)
    if not all(isinstance(cls, type) and cls is not Any for cls in classes):
        raise ConfigurationError(
            f"The handler {name} does not say which message it takes. Annotate its message parameter "
            "with a class that is defined or imported at the top level of the module, above the handler."
        )
    return classes


def _resolve(annotation: Any, scope: dict[str, Any]) -> Any:
    # One at a time, since the context's class may be imported only for type checkers.
    if annotation is inspect.Parameter.empty:
        return None
    try:
        return typing.get_type_hints(types.SimpleNamespace(__annotations__={"it": annotation}), scope)["it"]
    except NameError:
        return None

"""Users' handler functions: reading their signatures, and running them."""

import asyncio
import contextvars
import inspect
import types
import typing
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from servicebus.errors import ConfigurationError
from servicebus.messages.checks import check_duration
from servicebus.messages.names import class_of
from servicebus.pipeline.admission import Place
from servicebus.pipeline.context import Effects, running
from servicebus.pipeline.groups import as_failure, representative_error
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.limit import Limit, check_limit
from servicebus.pipeline.middleware import Filtered, IncomingMiddleware, chain
from servicebus.pipeline.runtime import Runtime
from servicebus.pipeline.units import UnitHolder
from servicebus.telemetry.contexts import adopt, run_in_thread


class UserFunction:
    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        timeout: timedelta | None = None,
        *,
        plain: bool = False,
        limit: Limit | None = None,
    ) -> None:
        self.name = name
        self.limit = check_limit(name, limit)
        # A saga's handlers are named after it, but plain ones of different types may all be called `handle`.
        self._identity = self if plain else None
        self._function = function
        self._timeout = None if timeout is None else check_duration(f"The timeout of {name}", timeout)
        self.is_async = is_async(function)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigurationError(f"{name} yields, so calling it does nothing. Remove the yield.")

    async def run(
        self, runtime: Runtime, incoming: Incoming, effects: Effects, *arguments: object, bare: bool = False
    ) -> None:
        """Wait for a place, and `call` the function. It may raise `PutOff`, which middleware never sees.

        The run begins once it has its place, so `effects.now` moves on to then.
        """
        if incoming.thread is not None:
            runtime = replace(runtime, threads=incoming.thread)
        if incoming.transaction is not None:
            effects.holder = UnitHolder()
        if (admission := runtime.admission) is None:
            await self.call(runtime, effects, arguments, bare=bare)
        elif self.is_async and self.limit is None:
            async with admission.slot(self.name, incoming, self._identity):
                effects.now = runtime.clock.now()
                await self.call(runtime, effects, arguments, bare=bare)
        else:
            needs_one = not self.is_async and incoming.thread is None
            thread = Place(admission.threads, self.name, incoming, self._identity) if needs_one else None
            permit = admission.permit(self.limit, arguments[0], incoming, thread)
            async with thread or nullcontext(), admission.slot(self.name, incoming, self._identity), permit:
                effects.now = runtime.clock.now()
                await self.call(runtime, effects, arguments, bare=bare, place=thread)

    async def call(
        self,
        runtime: Runtime,
        effects: Effects,
        arguments: Sequence[object],
        *,
        bare: bool = False,
        place: Place | None = None,
    ) -> None:
        """Call the function inside the middleware, which may raise `Filtered`. `bare` leaves that out.

        The message is the first argument, and the context the last.
        """
        call: Callable[[], Awaitable[object]]
        if self.is_async:
            call = partial(self._function, *arguments)
        else:
            call = partial(self._call_in_thread, runtime.threads, place, arguments)
        if effects.holder is not None:
            call = partial(effects.holder.flush_after, call)
        if self._timeout is not None:
            call = partial(self._call_in_time, call, self._timeout)
        if runtime.middleware and not bare:
            call = partial(_call_within, runtime.middleware, effects, arguments, call)
        if effects.holder is not None:
            call = partial(effects.holder.finish_after, call)
        token = running.set(effects)
        task = asyncio.current_task()
        assert task is not None
        cancellations = task.cancelling()
        failure: BaseException
        try:
            await call()
        except ExceptionGroup as group:
            failure = representative_error(group)
        except Exception:
            raise
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError):
                cancellations = task.cancelling()
            failure = as_failure(error, self.name)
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

    async def _call_in_time(self, call: Callable[[], Awaitable[object]], limit: timedelta) -> None:
        try:
            async with asyncio.timeout(limit.total_seconds()) as deadline:
                await call()
        except (TimeoutError, asyncio.CancelledError) as error:  # The second after a failed TaskGroup.
            if not deadline.expired():
                raise
            raise TimeoutError(f"{self.name} ran past its timeout of {limit}.") from error

    async def _call_in_thread(
        self, threads: Executor, place: Place | None, arguments: Sequence[object]
    ) -> None:
        context = contextvars.copy_context()
        thread = run_in_thread(threads, context, partial(self._in_thread, arguments))
        if place is not None:
            place.thread = thread
        # A timeout must not cancel this future, which tells when the thread is free again.
        try:
            await asyncio.wait([thread])
        finally:
            adopt(context)
        # An async function under a decorator that hides the fact.
        if inspect.isawaitable(result := thread.result()):
            await result

    def _in_thread(self, arguments: Sequence[object]) -> object:
        try:
            return self._function(*arguments)
        except StopIteration as error:
            # A future cannot hold this one, and the message would wait for ever.
            raise RuntimeError(f"{self.name} raised StopIteration.") from error


async def _call_within(
    layers: Sequence[IncomingMiddleware],
    effects: Effects,
    arguments: Sequence[object],
    call: Callable[[], Awaitable[object]],
) -> None:
    succeeded = False

    async def innermost() -> None:
        nonlocal succeeded
        effects.check_open()
        before = len(effects.messages)
        try:
            await call()
        except BaseException:
            # Middleware may swallow the error, and half of a handler's work must still not be kept.
            del effects.messages[before:]
            raise
        succeeded = True

    await chain(layers, arguments[0], arguments[-1], innermost)
    if not succeeded:
        raise Filtered([effect for effect in effects.messages if effect.kind == "message"])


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
    if not all(map(_may_be_message, classes)):
        raise ConfigurationError(
            f"The handler {name} does not say which message it takes. Annotate its message parameter "
            "with a class that is defined or imported at the top level of the module, above the handler."
        )
    return classes


def _may_be_message(hint: Any) -> bool:
    # Our own generics, such as Failed[X], have registrars of their own.
    is_generic = class_of(hint) is not hint and not hint.__module__.startswith("servicebus.")
    return is_generic or (isinstance(hint, type) and hint is not Any)


def _resolve(annotation: Any, scope: dict[str, Any]) -> Any:
    # One at a time, since the context's class may be imported only for type checkers.
    if annotation is inspect.Parameter.empty:
        return None
    try:
        return typing.get_type_hints(types.SimpleNamespace(__annotations__={"it": annotation}), scope)["it"]
    except NameError:
        return None

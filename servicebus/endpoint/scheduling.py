"""The bus's call that registers a schedule."""

import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Literal, get_args, overload
from zoneinfo import ZoneInfo

from servicebus.endpoint.registry import Registry
from servicebus.errors import ConfigurationError, ServiceBusError
from servicebus.messages.checks import check_name
from servicebus.messages.codec import message_codec
from servicebus.pipeline.functions import is_async
from servicebus.timers.recurrence import Recurrence
from servicebus.timers.schedules.definition import Schedule
from servicebus.timers.schedules.stored import Missed


class Scheduling:
    _registry: Registry
    _check_unconnected: Callable[[str], None]

    @overload
    def schedule(
        self,
        name: str,
        message: object,
        *,
        cron: str,
        timezone: str | ZoneInfo,
        to: str | None = None,
        missed: Literal["latest", "all", "none"] = "latest",
    ) -> None: ...
    @overload
    def schedule(
        self,
        name: str,
        message: object,
        *,
        every: timedelta,
        to: str | None = None,
        missed: Literal["latest", "all", "none"] = "latest",
    ) -> None: ...
    def schedule(
        self,
        name: str,
        message: object,
        *,
        cron: str | None = None,
        timezone: str | ZoneInfo | None = None,
        every: timedelta | None = None,
        to: str | None = None,
        missed: Literal["latest", "all", "none"] = "latest",
    ) -> None:
        """Send a message at each tick, under one id however many workers there are.

        `message` may be a function that makes it from the tick's time. `missed` says which ticks are still
        sent after downtime or a pause.
        """
        self._check_unconnected("add a schedule")
        owner = f"Schedule {check_name('The name of a schedule', name)!r}"
        if name in self._registry.schedules:
            raise ConfigurationError(f"{owner} is registered twice. Give each a name of its own.")
        if missed not in get_args(Missed):
            raise ConfigurationError(f'{owner} has missed={missed!r}. Use "latest", "all" or "none".')
        queue = None if to is None else check_name(f"The to= of schedule {name!r}", to)
        schedule = Schedule(name, message, Recurrence.checked(owner, cron, timezone, every), queue, missed)
        if schedule.has_function and callable(message):
            _check_function(owner, message)
        else:
            _check_message(owner, message)
        self._registry.schedules[name] = schedule


def _check_function(owner: str, function: Callable[..., object]) -> None:
    if is_async(function):
        raise ConfigurationError(
            f"{owner} has an async function. Make the message in a plain `def`, and leave I/O to its handler."
        )
    try:
        inspect.signature(function).bind("at")
    except (TypeError, ValueError):
        raise ConfigurationError(f"{owner} needs a function of one argument, the tick's time.") from None


def _check_message(owner: str, message: object) -> None:
    if isinstance(message, type):
        raise ConfigurationError(f"{owner} was given a class. Pass an instance: {message.__name__}(...).")
    try:
        message_codec(type(message)).encode(message)
    except ServiceBusError as error:
        raise ConfigurationError(f"{owner} cannot send its message. {error}") from None

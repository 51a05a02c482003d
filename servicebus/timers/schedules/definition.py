"""A schedule as the code registers it."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass

from servicebus.errors import ConfigurationError
from servicebus.messages.codec import message_codec
from servicebus.messages.codec.compiler import is_record
from servicebus.messages.identity import effect_id
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.routing import Router
from servicebus.timers.recurrence import Recurrence
from servicebus.timers.schedules.stored import Missed


@dataclass(frozen=True, slots=True)
class Schedule:
    name: str
    message: object
    """A message, or a function that makes one from the tick's time."""
    recurrence: Recurrence
    to: str | None
    missed: Missed

    @property
    def has_function(self) -> bool:
        message = self.message
        return callable(message) and not inspect.isclass(message) and not is_record(type(message))

    def check_route(self, router: Router) -> None:
        if not self.has_function:
            try:
                router.destinations(self.message, self.to)
            except ConfigurationError as error:
                raise ConfigurationError(f"Schedule {self.name!r} cannot send its message. {error}") from None

    def tick_id(self, endpoint: str, at: int) -> str:
        return effect_id("schedule", endpoint, self.name, at)

    def compose(self, router: Router, at: int, now: int) -> Outgoing:
        """Make the tick's message. This runs the user's function and middleware, and may raise anything."""
        message = self.message
        if self.has_function and callable(message):
            message = message(self.recurrence.local(at))
        (queue,) = router.destinations(message, self.to)
        return router.compose(message, id=self.tick_id(router.endpoint, at), to=queue, headers=None, now=now)


def version_of(schedules: Iterable[Schedule]) -> str:
    """Give a digest that is the same in all workers that have the same schedules."""
    parts: list[str] = []
    for it in sorted(schedules, key=lambda it: it.name):
        if it.has_function:
            content = [str(getattr(it.message, "__qualname__", type(it.message).__qualname__))]
        else:
            codec = message_codec(type(it.message))
            content = [codec.name, codec.encode(it.message)]
        parts.append(effect_id(it.name, it.recurrence.write(), it.to or "", it.missed, *content))
    return effect_id(*parts).replace("-", "")[:12]

"""The bus's call that waits for a saga."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, overload

from servicebus.dsl.definition import Definition
from servicebus.dsl.model import State
from servicebus.endpoint.shared import SharedSession
from servicebus.engine.definition import Includable
from servicebus.engine.draft import erased
from servicebus.engine.storage import Storage
from servicebus.engine.watching import NotYet
from servicebus.errors import SagaNotFoundError, UsageError
from servicebus.formats.record import Loaded
from servicebus.messages.checks import check_duration
from servicebus.messages.identity import key_text
from servicebus.pipeline.context import in_handler_of
from servicebus.pipeline.functions import is_async
from servicebus.processes.data import Data, Key
from servicebus.processes.process import Process

_TIMEOUT = timedelta(minutes=1)
_PLAIN_FUNCTION = "until= takes a plain function of the state that gives True or False, not an async one."


class Waits:
    _shared: SharedSession

    @overload
    async def wait(
        self,
        saga: Process[Data],
        key: Key,
        *,
        until: Callable[[Data], bool] | None = None,
        timeout: timedelta = _TIMEOUT,
    ) -> Data: ...
    @overload
    async def wait(
        self,
        saga: Definition[State],
        key: Key,
        *,
        until: Callable[[State], bool] | None = None,
        timeout: timedelta = _TIMEOUT,
    ) -> State: ...
    async def wait(
        self,
        saga: Includable,
        key: Key,
        *,
        until: Callable[[Any], bool] | None = None,
        timeout: timedelta = _TIMEOUT,
    ) -> Any:
        """A copy of the saga's state, once `until` holds for it, or by default once the saga has ended.

        It waits for the saga to start too. After a `TimeoutError`, the saga goes on. If the saga ends in
        such a way that the wait can never succeed, it raises `SagaNotFoundError`.
        """
        if not isinstance(saga, Includable):
            raise UsageError(
                f"bus.wait takes a Process or a built saga, not a {type(saga).__name__}. "
                "For a workflow, use bus.workflow(definition).wait."
            )
        if until is not None and (not callable(until) or is_async(until)):
            raise UsageError(_PLAIN_FUNCTION)
        sagas, text = self._shared.get().sagas, key_text(key, "The saga key")
        storage = sagas.included(saga._definition)
        _refuse_what_cannot_end(storage, text, until)
        judge = _Judge(storage, text, until)
        return await sagas.watcher(saga._definition).wait(text, judge, check_duration("The timeout", timeout))


def _refuse_what_cannot_end(storage: Storage, key: str, until: object) -> None:
    if until is None and storage.deletes_on_completion:
        raise UsageError(
            f"{storage.definition.name} is deleted as soon as it completes, so its last state cannot be "
            "read. Give it keep_completed=None, or a time if the store can expire records."
        )
    if in_handler_of(storage.data_type, key):
        raise UsageError(
            f"A handler of saga {storage.data_type} {key!r} waits for that very saga, which cannot change "
            "until the handler returns. Do the rest in the handler of the later message."
        )


@dataclass(slots=True)
class _Judge:
    """One caller's view of a key. It follows one instance, and never takes the next for it."""

    storage: Storage
    key: str
    until: Callable[[Any], bool] | None
    first_read: bool = True
    following: str | None = None
    earlier: str | None = None
    """The instance that had ended before the wait began. The caller's message may yet restart its key."""

    def __call__(self, loaded: Loaded | None) -> Any:
        kept = loaded.bookkeeping if loaded else None
        instance, ended = kept.instance if kept else None, kept is not None and kept.closed_at is not None
        if self.following not in (None, instance):
            fate = "was deleted" if loaded is None else "its key was used again"
            advice = "Give it a longer keep_completed" if loaded is None else "Read it with bus.history"
            raise self._over(f"ended, and {fate} before its last state could be read. {advice}")
        definition = self.storage.definition
        if self.first_read and ended and any(step.when_closed == "restart" for step in definition.steps):
            self.earlier = instance
        self.first_read = False
        if loaded is not None and loaded.erased:
            if instance != self.earlier:
                raise erased(self.storage.data_type, self.key)
            return self._not_yet("was erased, and has not started again", "Check the key.")
        if instance != self.earlier:
            self.following = instance
        if loaded is None:
            gone = ", or has ended and been deleted," if self.storage.deletes_on_completion else ""
            return self._not_yet(f"has not started{gone}", "Check the key, the workers and the poison queue.")
        if self._holds(loaded, ended):
            # It is read again, since `until` may have changed its copy.
            return definition.read(loaded.fields, self.key)
        status = kept.status if kept else "running"
        if not ended:
            return self._not_yet(f"is still {status}", "Wait again, or see what it awaits in its history.")
        seen = f"has ended as {status}, and `until` does not hold"
        advice = "Read it with bus.find(..., include_completed=True)"
        if instance == self.earlier or definition.handlers_after_complete:
            return self._not_yet(seen, f"{advice}.")
        raise self._over(f"{seen}. {advice}")

    def _holds(self, loaded: Loaded, ended: bool) -> bool:
        if self.until is None:
            return ended
        answer: object = self.until(self.storage.definition.read(loaded.fields, self.key))
        if inspect.isawaitable(answer):
            if inspect.iscoroutine(answer):
                answer.close()
            raise UsageError(_PLAIN_FUNCTION)
        return bool(answer)

    def _not_yet(self, seen: str, advice: str) -> NotYet:
        return NotYet(f"Saga {self.storage.data_type} {self.key!r} {seen}", advice)

    def _over(self, cause: str) -> SagaNotFoundError:
        return SagaNotFoundError(f"Saga {self.storage.data_type} {self.key!r} {cause}.", may_be_early=False)

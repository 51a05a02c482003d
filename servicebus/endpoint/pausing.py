"""The bus's calls that pause and resume its endpoint, a type of message or a handler."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from servicebus.dsl.effects import short_text
from servicebus.endpoint.registry import Registry
from servicebus.endpoint.shared import SharedSession
from servicebus.endpoint.wiring import Wiring
from servicebus.endpoint.worker import Worker
from servicebus.engine.searchable import did_you_mean
from servicebus.errors import ConfigurationError, UsageError
from servicebus.formats.waiting import PauseChange, WaitingList
from servicebus.logs import get_logger
from servicebus.messages.checks import check_name
from servicebus.messages.names import type_name
from servicebus.pipeline.pauses import apply_change, described, pauses_row
from servicebus.pipeline.waiting import WaitingLists
from servicebus.ports.clock import to_millis

log = get_logger(__name__)


class Pausing:
    _registry: Registry
    _shared: SharedSession
    _wiring: Wiring
    _workers: list[Worker]

    async def pause(
        self,
        message_type: type | str | None = None,
        *,
        handler: str | None = None,
        actor: str,
        reason: str = "",
    ) -> bool:
        """Hold back the messages of a type, those of a handler, or else all. False if it was paused already.

        It holds in every worker within about two seconds, and outlives a restart.
        """
        return await self._change_pause("pause", message_type, handler, actor, reason)

    async def resume(
        self,
        message_type: type | str | None = None,
        *,
        handler: str | None = None,
        actor: str,
        reason: str = "",
    ) -> bool:
        """End the pause that was given the same type or handler, or neither. False if there is none."""
        return await self._change_pause("resume", message_type, handler, actor, reason)

    async def _change_pause(
        self,
        action: Literal["pause", "resume"],
        message_type: type | str | None,
        handler: str | None,
        actor: str,
        reason: str,
    ) -> bool:
        session, name = self._shared.get(), self._registry.name
        if (store := session.adapters.shared) is None:
            advice = self._wiring.why_no_shared_store()
            raise ConfigurationError(
                f"A pause of {name!r} needs a store that all its workers share. {advice}"
            )
        target, clock = _target(name, message_type, handler), session.adapters.clock
        change = PauseChange(
            action, target, check_name("The actor", actor), short_text(reason), to_millis(clock.now())
        )
        await session.open_shared_store()
        row = pauses_row(store, name)
        # What is paused can be resumed even if the code no longer has it.
        if all(it.target != target for it in (await row.read()).pauses):
            self._check_known(target)
        if changed := await row.change(partial(apply_change, change)):
            log.warning(described(change), actor=actor)
        if action == "resume":
            await WaitingLists(store, name, clock).wake(target)
        for worker in self._workers:
            await worker.follow_pauses()
        return changed

    def _check_known(self, target: WaitingList) -> None:
        handlers = self._registry.handlers_and_types()
        known: Sequence[str] = sorted({it[target.kind == "type"] for it in handlers})
        if target.kind != "endpoint" and target.name not in known:
            raise UsageError(
                f"Endpoint {self._registry.name!r} has no {target.describe():.300} to pause or resume."
                f"{did_you_mean(target.name, known)} It has these: {', '.join(known) or 'none'}."
            )


def _target(endpoint: str, message_type: type | str | None, handler: str | None) -> WaitingList:
    if message_type is not None and handler is not None:
        raise UsageError("A pause is for a type or for a handler. Name one of them, or neither.")
    if handler is not None:
        return WaitingList("handler", check_name("A handler's name", handler))
    if message_type is None:
        return WaitingList("endpoint", endpoint)
    name = type_name(message_type) if isinstance(message_type, type) else message_type
    return WaitingList("type", check_name("A type's name", name))

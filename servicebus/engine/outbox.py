"""A saga's outbox: carrying out its saved effects, and remembering which can now leave its record.

An effect is carried out at least once, always under one id. One that can never work is parked.
"""

import asyncio
from collections.abc import Callable, Collection, Sequence
from functools import partial

from servicebus.engine.links import Links
from servicebus.engine.storage import Storage
from servicebus.errors import (
    ConfigurationError,
    LinkTakenError,
    StoredFormatError,
    TerminalError,
    UnavailableError,
)
from servicebus.formats.links import link_of
from servicebus.formats.timers import PREFIXES, read_payload, write_payload
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.poison import reason_of
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import to_millis
from servicebus.timers.kinds import row_of

STRANDED_AFTER_MS = 30_000
"""An effect this old has probably lost the message that would have sent it."""
_REMEMBERED = 16_384


class Outbox:
    def __init__(self, storage: Storage, runtime: Runtime) -> None:
        self.uncleared: dict[str, tuple[int, set[str]]] = {}
        """For each key, oldest first: a time, and the confirmed effects that its record may still hold."""
        self.on_scheduled: set[Callable[[int], None]] = set()
        """Each is told the earliest due time of every set of timers that has reached the store."""
        self.links = Links(storage)
        self._storage = storage
        self._runtime = runtime
        # Another worker's save can write back effects that we had cleared. Knowing them saves a resend.
        self._recent: set[str] = set()
        self._older: set[str] = set()
        self._under_way: dict[str, asyncio.Event | None] = {}
        """The first effect of each send that is under way. Whoever has to wait for it adds the event."""

    def unconfirmed(self, effects: Sequence[Outgoing]) -> list[Outgoing]:
        return [
            effect for effect in effects if effect.id not in self._recent and effect.id not in self._older
        ]

    async def carry_out(self, key: str, effects: Sequence[Outgoing]) -> None:
        """Carry out effects that are saved. After a long outage this raises, and the record keeps them."""
        # Two copies of one message would otherwise both send its effects.
        while effects and (first := effects[0].id) in self._under_way:
            other = self._under_way[first] = self._under_way[first] or asyncio.Event()
            await other.wait()
            effects = self.unconfirmed(effects)
        if not effects:
            return
        self._under_way[first] = None
        try:
            await self._carry_out_together(key, effects)
        except UnavailableError:
            raise
        except Exception:
            await self._carry_out_each(key, self.unconfirmed(effects))
        finally:
            if (done := self._under_way.pop(first)) is not None:
                done.set()

    async def _carry_out_together(self, key: str, effects: Sequence[Outgoing]) -> None:
        messages = [effect for effect in effects if effect.kind == "message"]
        # Messages first, or the saga's next ones could overtake them.
        await self._runtime.sender.deliver(messages)
        if len(messages) < len(effects):
            self._confirm(key, [effect.id for effect in messages])
            if links := [effect for effect in effects if effect.kind in ("link", "unlink")]:
                await self._runtime.outages.retry_during_outage(partial(self._link, key, links))
            if timeouts := [effect for effect in effects if effect.kind in PREFIXES]:
                await self._runtime.outages.retry_during_outage(partial(self._schedule, timeouts))
        self._confirm(key, [effect.id for effect in effects])

    async def _carry_out_each(self, key: str, effects: Sequence[Outgoing]) -> None:
        """Park those that can never work. One that may work later raises, once the others have left."""
        failure = None
        for effect in effects:
            try:
                await self._carry_out_together(key, [effect])
            except UnavailableError:
                raise
            except Exception as error:
                if isinstance(error, TerminalError | ValueError | OverflowError) or _is_damaged(effect):
                    await self._park(key, effect, error)
                else:
                    failure = error
        if failure is not None:
            raise failure

    async def _park(self, key: str, effect: Outgoing, cause: Exception) -> None:
        reason = (
            f"Saga {self._storage.data_type} {key!r} saved the {effect.kind} {effect.type}, which cannot be "
            f"carried out ({reason_of(cause)}). The saga goes on without it."
        )
        if _is_damaged(effect):
            await self._runtime.sender.park_damaged(
                effect.id, write_payload(effect), f"{reason} Send it anew."
            )
        else:
            error = TerminalError(f"{reason} A retry delivers it at once.")
            await self._runtime.sender.park_unsent(effect.envelope(), error, key)
        self._confirm(key, [effect.id])

    def cleared(self, key: str, effect_ids: Collection[str]) -> None:
        if (entry := self.uncleared.get(key)) is not None:
            entry[1].difference_update(effect_ids)
            if not entry[1]:
                del self.uncleared[key]

    async def forget_timeouts(self, timeout_ids: Collection[str]) -> None:
        """Delete the rows of dead timeouts. This only saves work, since one that fires changes nothing."""
        if (timeouts := self._storage.timeouts) is not None:
            await asyncio.gather(*map(timeouts.delete, timeout_ids), return_exceptions=True)

    def _confirm(self, key: str, effect_ids: Collection[str]) -> None:
        if not effect_ids:
            return
        if len(self._recent) >= _REMEMBERED:
            self._older, self._recent = self._recent, set()
        self._recent.update(effect_ids)
        if (entry := self.uncleared.get(key)) is None:
            self.uncleared[key] = (to_millis(self._runtime.clock.now()), set(effect_ids))
        else:
            entry[1].update(effect_ids)

    async def _link(self, key: str, effects: Sequence[Outgoing]) -> None:
        for effect in effects:
            if effect.kind == "unlink":
                await self.links.release([link_of(effect)])
                continue
            try:
                await self.links.claim(link_of(effect))
            except LinkTakenError as error:
                await self._runtime.sender.park_unsent(effect.envelope(), error, key)

    async def _schedule(self, timeouts: Sequence[Outgoing]) -> None:
        if (store := self._storage.timeouts) is None:
            raise ConfigurationError(
                f"A saga of {self._storage.data_type} has a timeout to schedule, and its store cannot keep "
                "one. Pass Bus(timeout_store=...)."
            )
        if len(timeouts) == 1:
            await store.schedule(row_of(timeouts[0]))
        else:
            await asyncio.gather(*(store.schedule(row_of(timeout)) for timeout in timeouts))
        for tell in self.on_scheduled:
            tell(min(timeout.due_at or 0 for timeout in timeouts))


def _is_damaged(effect: Outgoing) -> bool:
    try:
        read_payload(write_payload(effect))
    except StoredFormatError:
        return True
    return False

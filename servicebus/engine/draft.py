"""A saga's record between a load and a save, and the rules for what an input does to it. No I/O is done here.

Marks, unsent effects and history belong to the key, and outlive its instances. All else resets.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from random import Random

from servicebus.engine.definition import SagaState, Step, Transition
from servicebus.engine.inputs import Cancel, Input, InputResult
from servicebus.engine.pages import Pages
from servicebus.engine.storage import Storage
from servicebus.errors import SagaNotFoundError
from servicebus.formats import record
from servicebus.formats.journal import Stage, entries_of
from servicebus.formats.links import link_effect, link_of, links_of
from servicebus.formats.live_timeouts import LiveTimeouts
from servicebus.formats.record import Bookkeeping, Fields, Loaded
from servicebus.messages import headers as h
from servicebus.messages.identity import SagaAddress
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.drops import Drop
from servicebus.ports.clock import to_millis
from servicebus.ports.store import SagaDocument
from servicebus.timers.recurring import after_tick

_MILLISECOND = timedelta(milliseconds=1)


class Draft:
    def __init__(self, storage: Storage, key: str, loaded: Loaded | None, random: Random, now: int) -> None:
        self._storage = storage
        self.key = key
        self.exists = loaded is not None
        self.token = loaded.token if loaded else None
        self.fields: Fields = loaded.fields if loaded else {}
        self.bookkeeping = kept = (loaded and loaded.bookkeeping) or Bookkeeping(
            format=record.FORMAT,
            id=f"{random.getrandbits(96):024x}",
            generation=1,
            state_version=1,
            status="running",
            created_at=now,
            updated_at=now,
        )
        self.applied = set(kept.marks)
        """The marks that are known to have been applied under this key."""
        # A batch changes these two, and `document` lists them once for all its inputs.
        self.timeouts = LiveTimeouts(kept.timeouts)
        self._delayed = {id: due_at for id, due_at in kept.delayed if due_at > now} if kept.delayed else {}
        self.saved_marks = len(kept.marks)
        self.saved_history = len(kept.history) if kept.history_is_full() else 0
        """How many entries are due to move to a page."""
        self.key_reused = False
        self.pages = (
            Pages(storage.store, storage.data_type, key) if storage.definition.style.has_pages else None
        )
        self.changed = False
        self.weight = 0
        """The bytes of the effects that the record holds, and of its new history."""
        self.shed_effects: set[str] = set()
        """The ids of the stored effects that the next save leaves out."""

    @property
    def closed(self) -> bool:
        return self.bookkeeping.closed_at is not None

    def state_for(self, input: Input, now: datetime) -> SagaState | Drop:
        """Give the state that the input's handler runs on, or the reason not to run it. It may raise."""
        step, kept, data_type = input.step, self.bookkeeping, self._storage.data_type
        if (
            step.verify is not None
            and self.exists
            and input.instance == kept.instance
            and kept.status != record.ERASED
        ):
            step.verify(input.incoming, kept.notes)
        tick_of = None
        if step.kind == "timeout":
            tick_of = input.incoming.envelope.text(h.TICK_OF)
            if (tick_of or input.incoming.id) not in self.timeouts:
                return Drop.TIMEOUT_CANCELLED
        elif input.instance is not None and (not self.exists or input.instance != kept.instance):
            return self._instance_is_gone(input, input.instance)
        elif not self.exists and step.when_missing != "start":
            return missing(step, data_type, self.key)
        elif not self.exists or (self.closed and step.when_closed == "restart"):
            address = SagaAddress(f"{kept.id}-{kept.generation + self.exists}", data_type, self.key)
            return SagaState(
                address, {}, None, False, LiveTimeouts(), now, key_reused=self.key_reused, pages=self.pages
            )
        elif self.closed and step.when_closed == "skip":
            return Drop.SAGA_ENDED
        elif kept.status == record.ERASED:
            if step.kind == "call" and step.codec.type is not Cancel:
                raise erased(data_type, self.key)
            return Drop.SAGA_ENDED
        timeouts = LiveTimeouts(over=self.timeouts)
        timeouts.cancel(input.incoming.id)
        if tick_of:
            timeouts.add(after_tick(timeouts[tick_of], input.incoming.envelope))
        return SagaState(
            SagaAddress(kept.instance, data_type, self.key),
            self._storage.upgraded(self.key, self.fields, kept.state_version),
            kept.status,
            self.closed,
            timeouts,
            now,
            kept.links,
            kept.revision,
            kept.notes,
            pages=self.pages,
        )

    def _instance_is_gone(self, input: Input, instance: str) -> Drop:
        """A reply is let go only if its saga is known to have ended. A restore loses open sagas too."""
        step, kept, data_type = input.step, self.bookkeeping, self._storage.data_type
        if kept.status == record.ERASED:
            return Drop.SAGA_ENDED
        if step.linked_by is not None and step.key_of is not None:
            return missing(step, data_type, step.key_of(input.incoming))
        if step.when_closed != "apply":
            id, _, generation = instance.rpartition("-")
            was_earlier = id == kept.id and generation.isdecimal() and int(generation[:18]) < kept.generation
            if was_earlier or self._storage.deletes_on_completion:
                return Drop.SAGA_ENDED
            if step.when_missing == "discard":
                return Drop.NO_SAGA
        raise SagaNotFoundError(
            f"The instance of saga {data_type} {self.key!r} that this reply is for is gone: it has "
            "expired, its key was reused, or the store was restored from before its start. Settle it by "
            "hand. If replies can come this late, raise keep_completed.",
            may_be_early=False,
        )

    def apply(self, input: Input, state: SagaState, transition: Transition | None) -> InputResult:
        """Take in what a handler made of `state`."""
        if transition is None:
            return InputResult(
                ran=True, dropped=Drop.TIMEOUT_CANCELLED if input.step.kind == "timeout" else None
            )
        kept, now, starts = self.bookkeeping, to_millis(state.now), state.status is None
        if starts:
            if kept.links:
                links, endpoint = links_of(self._storage.data_type, self.key, kept), input.runtime.endpoint
                transition.effects += [link_effect(link, endpoint, now, undo=True) for link in links]
            self._begin_instance(now)
        before, version = self.fields, self._storage.definition.version
        if kept.state_version != version and transition.fields is state.fields and not starts:
            # No handler has loaded and saved the state, so it is still in the form of its old version.
            version, transition.fields = kept.state_version, before
            for stage in transition.stages:
                stage.fields = before
        self._take_state(transition, version, now)
        drop_dead_timeouts(transition)
        if input.incoming.id in (dead := self.timeouts.become(transition.timeouts)):
            dead.remove(input.incoming.id)
        self._take_effects(transition, input.mark, now)
        if transition.marked:
            kept.marks.append(input.mark)
            self.applied.add(input.mark)
            if input.second_mark is not None:
                kept.marks.append(input.second_mark)
                self.applied.add(input.second_mark)
        if self._storage.definition.history:
            self._add_to_history(input, stages_of(transition, input.step), before, state.now, starts)
        return InputResult(ran=True, transition=transition, effects=transition.effects, dead_timeouts=dead)

    def _begin_instance(self, now: int) -> None:
        kept = self.bookkeeping
        kept.generation += self.exists
        kept.created_at = now
        kept.closed_at = kept.expires_at = None
        kept.revision, kept.links, kept.notes = 0, [], {}
        self.fields, self.exists = {}, True

    def _take_state(self, transition: Transition, version: int, now: int) -> None:
        kept, keep = self.bookkeeping, self._storage.keep_completed
        self.changed, self.fields = True, transition.fields
        kept.state_version = version
        kept.status = transition.status
        kept.updated_at = now
        kept.revision += len(transition.stages) or 1
        if transition.notes is not None:
            kept.notes = transition.notes
        if transition.closed:
            kept.closed_at = kept.closed_at or now
            # This counts from the latest change, so that every mark is kept for the whole time.
            kept.expires_at = None if keep is None else now + keep // _MILLISECOND
        else:
            kept.closed_at = kept.expires_at = None

    def _take_effects(self, transition: Transition, mark: str, now: int) -> None:
        kept, delayed, effects = self.bookkeeping, self._delayed, []
        for effect in transition.effects:
            # A keyed delayed message that is already waiting has the same id, and stays as it was saved.
            if effect.id in delayed:
                continue
            effect.cause = mark
            effects.append(effect)
            self.weight += effect.size()
            if effect.kind == "link":
                link = link_of(effect)
                kept.links.append((link.name, link.value))
            elif effect.kind == "delayed":
                delayed[effect.id] = effect.due_at or now
        transition.effects = effects
        kept.effects += effects

    def _add_to_history(
        self, input: Input, stages: Sequence[Stage], before: Fields, now: datetime, starts: bool
    ) -> None:
        incoming, key_reused = input.incoming, self.key_reused if starts else None
        name, kept = (incoming.reader or incoming.codec).name, self.bookkeeping
        for text in entries_of(stages, before, incoming.envelope, incoming.id, name, kept, now, key_reused):
            kept.history.append(text.decode())
            self.weight += len(text)

    def keep_effects(self, effects: list[Outgoing]) -> None:
        self.shed_effects.update([effect.id for effect in self.bookkeeping.effects])
        self.bookkeeping.effects, self.weight = effects, 0
        for effect in effects:
            self.shed_effects.discard(effect.id)
            self.weight += effect.size()

    def effects_of(self, mark: str) -> list[Outgoing]:
        return [effect for effect in self.bookkeeping.effects if effect.cause == mark]

    def drop_paged_history(self, count: int) -> None:
        """Drop the entries that are now stored in a page."""
        del self.bookkeeping.history[:count]
        self.bookkeeping.history_pages += bool(count)

    def drop_saved_marks(self) -> None:
        """Drop the marks that are now stored in side rows."""
        del self.bookkeeping.marks[: self.saved_marks]
        self.bookkeeping.spilled = True

    def document(self) -> SagaDocument:
        kept = self.bookkeeping
        kept.timeouts, kept.delayed = list(self.timeouts), list(self._delayed.items())
        return record.join(self.key, self.fields, kept)


def missing(step: Step, data_type: str, key: str) -> Drop:
    """Say what becomes of an input that finds no saga and cannot start one. Most raise."""
    if step.when_missing == "discard":
        return Drop.NO_SAGA
    if step.kind == "call":
        raise SagaNotFoundError.of(data_type, key)
    raise SagaNotFoundError(
        f"There is no saga {data_type} {key!r}, and {step.codec.name} cannot start one. "
        "Check the key, and whether the message that starts the saga was sent."
        if step.linked_by is None
        else f"No saga {data_type} is linked to {step.linked_by} {key!r}. "
        "Check the value, and that a handler gives it to context.link.",
        may_be_early=step.when_missing == "retry",
    )


def erased(data_type: str, key: str) -> SagaNotFoundError:
    return SagaNotFoundError(
        f"Saga {data_type} {key!r} was erased, and nothing of it can be read or changed. Use another key.",
        may_be_early=False,
    )


def stages_of(transition: Transition, step: Step) -> Sequence[Stage]:
    return transition.stages or (Stage(step.name, transition.fields, transition.status, transition.effects),)


def drop_dead_timeouts(transition: Transition) -> None:
    """Take out the timeouts that were asked for and then cancelled, or that the saga's end cancels."""
    if transition.closed:
        transition.timeouts = LiveTimeouts()
    live = transition.timeouts
    transition.effects = [it for it in transition.effects if it.kind != "timeout" or it.id in live]
    for stage in transition.stages:
        stage.effects = [it for it in stage.effects if it.kind != "timeout" or it.id in live]

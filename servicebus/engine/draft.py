"""A saga's record between a load and a save. Nothing here does I/O.

Marks, unsent effects and history belong to the key and outlive its instances. All else resets.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from random import Random

from servicebus.engine.definition import Fields, Stage, Transition
from servicebus.engine.journal import entries_of
from servicebus.engine.links import link_of
from servicebus.engine.storage import Loaded
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.incoming import Incoming
from servicebus.ports import record
from servicebus.ports.record import Bookkeeping
from servicebus.ports.store import SagaDocument

_MILLISECOND = timedelta(milliseconds=1)


class Draft:
    __slots__ = (
        *("books", "changed", "exists", "fields", "key_reused", "may_expire"),
        *("saved_history", "saved_marks", "token", "weight"),
    )

    def __init__(self, loaded: Loaded | None, random: Random, now: int) -> None:
        self.exists = loaded is not None
        self.token = loaded.token if loaded else None
        self.fields: Fields = loaded.fields if loaded else {}
        self.books = (loaded and loaded.bookkeeping) or Bookkeeping(
            format=record.FORMAT,
            id=f"{random.getrandbits(96):024x}",
            generation=1,
            state_version=1,
            status="running",
            created_at=now,
            updated_at=now,
        )
        self.saved_marks = len(self.books.marks)
        self.saved_history = len(self.books.history) if self.books.history_is_full() else 0
        """How many entries are due to move to a page."""
        self.may_expire = self.books.expires_at is not None
        self.key_reused = False
        self.changed = False
        self.weight = 0
        """The bytes of the effects that it holds, and of its new history."""

    @property
    def closed(self) -> bool:
        return self.books.closed_at is not None

    @property
    def next_instance(self) -> str:
        return f"{self.books.id}-{self.books.generation + self.exists}"

    def came_after(self, instance: str) -> bool:
        """Whether this record held that instance before the one that it holds now."""
        id, _, generation = instance.rpartition("-")
        return id == self.books.id and generation.isdecimal() and int(generation[:18]) < self.books.generation

    def keep_effects(self, effects: list[Outgoing]) -> None:
        self.books.effects = effects
        self.weight = sum(effect.size() for effect in effects)

    def effects_of(self, mark: str) -> list[Outgoing]:
        return [effect for effect in self.books.effects if effect.cause == mark]

    def begin_instance(self, now: int) -> None:
        books = self.books
        books.generation += self.exists
        books.created_at = now
        books.closed_at = books.expires_at = None
        books.revision, books.links, books.notes = 0, [], {}
        self.fields = {}
        self.exists = True

    def apply(
        self, mark: str, transition: Transition, version: int, keep: timedelta | None, now: int
    ) -> list[str]:
        """Gives the ids of the timeouts that are no longer live."""
        books = self.books
        self.changed = True
        self.fields = transition.fields
        books.state_version = version
        books.status = transition.status
        books.updated_at = now
        books.revision += len(transition.stages) or 1
        if transition.notes is not None:
            books.notes = transition.notes
        if books.delayed:
            books.delayed = [(id, due_at) for id, due_at in books.delayed if due_at > now]
        if transition.marked:
            books.marks.append(mark)
        if transition.closed:
            books.closed_at = books.closed_at or now
            # Counted from the latest change, so that every mark is kept for the whole time.
            books.expires_at = None if keep is None else now + keep // _MILLISECOND
        else:
            books.closed_at = books.expires_at = None
        transition.drop_dead_timeouts()
        live = {timeout.id for timeout in transition.timeouts}
        dead = [timeout.id for timeout in books.timeouts if timeout.id not in live]
        books.timeouts = list(transition.timeouts)
        delays = False
        for effect in transition.effects:
            effect.cause = mark
            self.weight += effect.size()
            if effect.kind == "link":
                link = link_of(effect)
                books.links.append((link.name, link.value))
            elif effect.kind == "delayed":
                delays = True
        if delays:
            self._note_delayed(transition, now)
        books.effects += transition.effects
        return dead

    def _note_delayed(self, transition: Transition, now: int) -> None:
        """A keyed one that is already waiting has the same id, and stays as it was first saved."""
        waiting, effects = dict(self.books.delayed), []
        for effect in transition.effects:
            if effect.id not in waiting:
                effects.append(effect)
                if effect.kind == "delayed":
                    waiting[effect.id] = effect.due_at or now
        transition.effects, self.books.delayed = effects, list(waiting.items())

    def record(
        self, stages: Sequence[Stage], before: Fields, incoming: Incoming, now: datetime, *, starts: bool
    ) -> None:
        """Add what was just applied to the history, as text, which a store need not look into."""
        for text in entries_of(
            stages, before, incoming, self.books, now, self.key_reused if starts else None
        ):
            self.books.history.append(text.decode())
            self.weight += len(text)

    def drop_paged_history(self, count: int) -> None:
        del self.books.history[:count]
        self.books.history_pages += bool(count)

    def drop_saved_marks(self) -> None:
        """Once side rows hold them."""
        del self.books.marks[: self.saved_marks]
        self.books.spilled = True

    def document(self, key: str) -> SagaDocument:
        return record.join(key, self.fields, self.books)

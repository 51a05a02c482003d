"""The one interface between the engine and a style, which is a way of writing sagas.

A style gives the engine a `SagaDefinition`. Its steps say how (state, message) becomes (state, effects), and
its `Style` supplies the rest: background work, start-up checks, and a description for the tools.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import Enum
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

import msgspec

from servicebus.engine.pages import Pages
from servicebus.engine.searchable import SearchableField
from servicebus.errors import ConfigurationError
from servicebus.formats.journal import Stage
from servicebus.formats.live_timeouts import LiveTimeouts
from servicebus.formats.record import Fields, Loaded
from servicebus.messages.codec import MessageCodec, StateCodec
from servicebus.messages.identity import SagaAddress
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.incoming import HandlerResult, Incoming
from servicebus.pipeline.limit import Limit
from servicebus.pipeline.retry import RetryPolicy
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import IClock
from servicebus.ports.store import ISagaStore, ITimeoutStore
from servicebus.telemetry.recorder import Readings
from servicebus.timers.kinds import TimerKind

Upgrade: TypeAlias = Callable[[Fields, int], Fields]
OnMissing: TypeAlias = Literal["retry", "discard", "poison"]


class Default(Enum):
    BY_STORE = "the store's default"


class SagaState(msgspec.Struct):
    """One instance, as a message finds it. A style must not change any of it in place."""

    address: SagaAddress
    fields: Fields
    status: str | None
    """A new instance has None."""
    closed: bool
    timeouts: LiveTimeouts
    now: datetime
    """When the run began. This alone a style moves on, since its handler may have to wait for a place."""
    links: Sequence[tuple[str, str]] = ()
    revision: int = 0
    """How many transitions the instance has had."""
    notes: Fields = {}
    key_reused: bool = False
    """Whether an expired instance may have had this new one's key. It needs `Style.tracks_key_reuse`."""
    pages: Pages | None = None
    """A style that `has_pages` gets this."""


class Transition(msgspec.Struct):
    """What one input does to one instance."""

    fields: Fields
    status: str
    closed: bool
    effects: list[Outgoing]
    timeouts: LiveTimeouts = msgspec.field(default_factory=LiveTimeouts)
    """All the timeouts that are live afterwards."""
    notes: Fields | None = None
    """None leaves the notes as they are."""
    stages: Sequence[Stage] = ()
    """If one input makes several entries in the history, these are they. They are saved together."""
    saved: Callable[[], None] | None = None
    """This is called once the transition is saved and its effects are out. What it raises fails the input."""
    marked: bool = True
    """If this is False, the input does not count as applied. Such a transition may have no effects."""


Decide: TypeAlias = Callable[[Incoming, SagaState, Runtime], Awaitable[Transition | None]]
"""Runs a handler on the state. None changes nothing, and leaves no mark."""


class SagaHandle(Protocol):
    """All that `Step.around` may do with the saga that its message is for."""

    data_type: str
    key: str
    runtime: Runtime

    def pages(self) -> Pages: ...

    async def notes(self) -> Fields:
        """Load the notes of the instance that the message is addressed to. One that is gone has none."""

    def apply(self) -> Awaitable[HandlerResult]:
        """Take the message through the engine in the usual way. It joins its saga's line at once."""

    async def save(self, decide: Decide) -> Transition | None:
        """Save what `decide` gives, trying again after a conflict. Gives None for a duplicate."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """What a saga does with one type of message."""

    name: str
    codec: MessageCodec[Any]
    kind: Literal["message", "timeout", "reply", "call"]
    key_of: Callable[[Incoming], str] | None
    """Finds the saga's key. Without it, only an address can lead the message to its saga."""
    when_missing: Literal["start"] | OnMissing
    when_closed: Literal["skip", "restart", "apply"]
    retry: RetryPolicy | None
    decide: Decide
    linked_by: str | None = None
    """The name of the second key that `key_of` finds, if it is not the saga's own."""
    transactional: bool = False
    blocks: bool = False
    """Whether its handler is a plain `def`, which runs in a thread."""
    mark_of: Callable[[Incoming, str], str | None] | None = None
    """Computes the deduplication mark from a message and its key. By default it is the id and the type."""
    around: Callable[[Incoming, SagaHandle], Awaitable[HandlerResult | None]] | None = None
    """Handles the message outside its saga's line, to wait or to call another system without holding that."""
    limit: Limit | None = None
    """The limit that its handler runs under."""
    takes_answers: bool = False
    """Whether it takes only the replies whose address names a request. Other steps never take those."""
    second_mark_of: Callable[[Incoming], str] | None = None
    """Computes another mark, by which a repeat is known even under a new id."""
    verify: Callable[[Incoming, Fields], None] | None = None
    """Given the notes of the instance that the message is addressed to, raises if it is not genuine."""
    role: str | None = None
    """What the tools call the step, where its kind does not say. They leave out an "internal" one."""


class StoredSaga(Protocol):
    """What a style's background work may read of one type of saga."""

    @property
    def grace_for_delayed_ms(self) -> int: ...

    async def load(self, key: str) -> Loaded | None: ...


class PlannedStep(NamedTuple):
    name: str
    owner: str
    compensable: bool
    external: bool
    timeout_seconds: float


@dataclass(frozen=True, slots=True)
class StyleDescription:
    """What the tools know of a saga beyond its steps."""

    name: str
    """The tools show this, and never branch on it."""
    internal: bool = False
    """Whether the bus made this saga, to keep the marks of something that is no saga to its user."""
    signals: Mapping[str, Step] = field(default_factory=dict)
    cancel: Step | None = None
    undoable: Collection[type] = ()
    """The types of message that have an undo handler."""
    any_message_may_be_a_reply: bool = False
    has_children: bool = False
    """Whether such sagas spawn each other."""
    plans: Mapping[int, Sequence[PlannedStep]] = field(default_factory=dict)
    """For a saga that follows a fixed list of steps, the list of each version. Operators can act on these."""


class Style:
    """What a style supplies beside its steps. The defaults suit one that needs nothing more."""

    open_statuses: Sequence[str] = ("running",)
    """The statuses that an instance can have before it closes."""
    does_io = True
    """If the handlers do no I/O, replaying them is harmless."""
    tracks_key_reuse = False
    has_pages = False
    timer_effects: Collection[str] = ()
    """The kinds of effect, other than timeouts, that it keeps in the timeout store."""

    def __init__(self, description: StyleDescription) -> None:
        self.description = description

    def pages_in(self, notes: Fields) -> Collection[str]:
        """Give the ids of the pages that an instance still uses."""
        return ()

    def check_timeout_store(self, store: ITimeoutStore) -> None:
        """Raise `ConfigurationError` if the store cannot keep this saga's timers."""

    async def check_stored_sagas(self, store: ISagaStore, data_type: str) -> None:
        """Raise if a worker must not start on what is stored."""

    async def read_gauges(self, store: ISagaStore, data_type: str, clock: IClock) -> Readings:
        return ()

    def timers(
        self, store: ITimeoutStore, sagas: Mapping[str, StoredSaga], runtime: Runtime
    ) -> Iterable[TimerKind]:
        """Give the style's background work, given all sagas by data type. A store's queue gets one pump."""
        return ()


@dataclass(slots=True, kw_only=True)
class SagaDefinition:
    name: str
    style: Style
    read: Callable[[Fields, str], Any]
    """Makes the user's typed data from the stored fields and the key."""
    state: StateCodec[Any] | None = None
    """The codec of that data, if its class is the user's."""
    data_type: str | None = None
    store: ISagaStore | str | None = None
    keep_completed: timedelta | Default | None = Default.BY_STORE
    version: int = 1
    upgrade: Upgrade | None = None
    history: bool = False
    archive: ISagaStore | str | None = None
    searchable: Mapping[str, SearchableField] = field(default_factory=dict)
    """The fields of the state that the store indexes, by their names."""
    steps: list[Step] = field(default_factory=list)
    calls: dict[str, Step] = field(default_factory=dict)
    """The steps that are called directly, by their names."""

    def add(self, step: Step) -> None:
        # A message has one mark per saga, so a second handler would always find it applied.
        for other in self.steps:
            if other.codec.name == step.codec.name and not other.takes_answers:
                raise ConfigurationError(
                    f"{other.name} and {step.name} both handle {step.codec.name}. "
                    "A saga has one handler for each type: merge them, or give the types their own names."
                )
        self.steps.append(step)

    def data_type_in(self, endpoint: str) -> str:
        return self.data_type or f"{endpoint}.{self.name}"

    @property
    def handlers_after_complete(self) -> list[Step]:
        """The user's steps that run on an ended instance."""
        users = (step for step in self.steps if not step.takes_answers and step.role != "internal")
        return [step for step in users if step.when_closed == "apply"]

    @property
    def timer_effects(self) -> set[str]:
        return {*self.style.timer_effects, *(step.kind for step in self.steps if step.kind == "timeout")}


@runtime_checkable
class Includable(Protocol):
    """What `Bus.include` takes, whichever way it was written."""

    @property
    def _definition(self) -> SagaDefinition: ...

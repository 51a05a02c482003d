"""All that is known of one saga, and the sagas that it has to do with."""

from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import datetime
from typing import Any, Final, Literal, TypeAlias

import msgspec

from servicebus.drivers.urls import redact
from servicebus.errors import ConfigurationError, StoredFormatError, UnavailableError
from servicebus.formats import record
from servicebus.messages import headers as h
from servicebus.messages.identity import SagaAddress
from servicebus.operations.connections import Connections
from servicebus.operations.definitions import RegisteredSaga, SignalDescription, StepDescription, StyleName
from servicebus.operations.following import Messages, follow
from servicebus.operations.history import no_saga, read_timeline
from servicebus.operations.keys import row_of, with_prefix
from servicebus.operations.parked import PoisonPage, PoisonQueues
from servicebus.operations.sagas import Delayed, OpenScatter, PendingTimeout, UnsentEffect, saga_in_row
from servicebus.operations.search import Summary, summary_of
from servicebus.operations.workflows import InstanceView, Workflow
from servicebus.ports.store import SagaKey
from servicebus.workflows.core.instance import ActionName

Relation: TypeAlias = Literal["parent", "child", "same_key", "addressed", "receiver", "sender"]

_RELATED: Final = 100
_ENTRIES_READ: Final = 100


class Related(msgspec.Struct, frozen=True):
    """`status` is null if the saga is gone, or belongs to a bus that is not shown here."""

    relation: Relation
    saga: str
    key: str
    status: str | None


class Link(msgspec.Struct, frozen=True):
    name: str
    value: str


class WorkflowDetail(InstanceView, frozen=True):
    steps: list[StepDescription]
    allowed_actions: list[ActionName]


class Detail(Summary, frozen=True):
    """A workflow's `state` is empty, as it holds payloads: see `workflow`."""

    endpoint: str
    style: StyleName
    state: dict[str, Any]
    reason: str | None
    result: Any
    compensation_error: str | None
    expires_at: datetime | None
    timeouts: list[PendingTimeout]
    delayed: list[Delayed]
    scatters: list[OpenScatter]
    unsent_effects: list[UnsentEffect]
    links: list[Link]
    related: list[Related]
    signals: list[SignalDescription]
    cancellable: bool
    cancel_handler: str | None
    workflow: WorkflowDetail | None
    internal_messages: bool
    """Whether the messages in its history are the bus's own, and its changes the bus's bookkeeping."""


class Instance(Detail, frozen=True):
    """`poisoned` has what it sent and what has its key, unless `poison_problem` says why not."""

    waiting_for: str | None
    """One sentence, while the saga is open."""
    poisoned: PoisonPage | None
    poison_problem: str | None
    messages: Messages


async def instance(
    connections: Connections, parked: PoisonQueues | None, saga: RegisteredSaga, key: str
) -> Instance:
    found = await detail(connections, saga, key)
    likely = [SagaKey(it.saga, it.key) for it in found.related if it.status]
    name, words = SagaKey(saga.data_type, key), found.workflow.waiting_for if found.workflow else None
    commands = [it.delivery for it in found.workflow.failing] if found.workflow else []
    course = await follow(
        connections, parked, saga.store, name, likely=likely, own_words=words, commands=commands
    )
    related = {(it.saga, it.key): it for it in found.related}
    for took, it in course.parties.neighbours(course.parties.focus) if course.parties else ():
        related.setdefault(
            (it.saga, it.key), Related("receiver" if took else "sender", it.saga, it.key, it.kept.status)
        )
    overdue = [it for it in course.messages.timers if it.kind == "delayed" and it.state != "scheduled"]
    delayed = [Delayed(it.id, it.due_at) for it in overdue] + found.delayed
    return Instance(
        **msgspec.structs.asdict(
            msgspec.structs.replace(found, related=list(related.values()), delayed=delayed)
        ),
        waiting_for=course.waiting_for,
        poisoned=course.poisoned,
        poison_problem=course.poison_problem,
        messages=course.messages,
    )


async def detail(connections: Connections, saga: RegisteredSaga, key: str) -> Detail:
    async with connections.opened(saga.store):
        if (row := await row_of(saga, key)) is None:
            raise no_saga(saga.data_type, key)
        summary, view, described = summary_of(row), saga_in_row(row.key, row.data), saga.describe()
        bookkeeping = None if summary.problem else record.split(saga.data_type, row.data)[1]
        has_steps = bookkeeping and bookkeeping.status != record.ERASED and saga.style.plans
        workflow = await _workflow(connections, saga, key) if has_steps else None
        related: dict[tuple[str, str], Related] = {}
        async for it in _related(connections, saga, key, bookkeeping):
            if (it.saga, it.key) != row.key and len(related) < _RELATED:
                related.setdefault((it.saga, it.key), it)
    reason, error = view.reason, view.compensation_error
    return Detail(
        **msgspec.structs.asdict(summary),
        endpoint=saga.bus.name,
        style=described.style,
        state={} if workflow else view.state,
        reason=workflow.failure_code if workflow else reason and redact(reason),
        result=view.result,
        compensation_error=error and redact(error),
        expires_at=view.expires_at,
        timeouts=view.timeouts,
        delayed=[it for it in view.delayed if it.due_at > connections.clock.now()],
        scatters=view.scatters,
        unsent_effects=view.unsent_effects,
        links=[Link(*it) for it in view.links],
        related=list(related.values()),
        signals=described.signals if summary.open else [],
        cancellable=described.cancellable and bool(summary.open),
        cancel_handler=None if saga.style.cancel is None else saga.style.cancel.role,
        workflow=workflow,
        internal_messages=saga.style.internal or bool(saga.style.plans),
    )


async def _workflow(connections: Connections, saga: RegisteredSaga, key: str) -> WorkflowDetail:
    workflow = Workflow(saga.bus, saga.definition.name)
    view = await workflow.show(key, connections)
    return WorkflowDetail(
        **msgspec.structs.asdict(view),
        steps=saga.steps(view.version),
        allowed_actions=await workflow.allowed_actions(key),
    )


async def _related(
    connections: Connections, saga: RegisteredSaga, key: str, bookkeeping: record.Bookkeeping | None
) -> AsyncIterator[Related]:
    catalog = connections.catalog
    notes = bookkeeping.notes if bookkeeping else {}
    # A child's key is its parent's id, then the version and the place of the effect that spawned it.
    if parent := notes.get("parent"):
        for other in catalog:
            name = f"{other.definition.name}:"
            if other.bus.name == parent["endpoint"] and parent["id"].startswith(name):
                yield await _parent(connections, other, parent["id"].removeprefix(name))
    own_id = f"{saga.definition.name}:{key}{notes.get('suffix', '')}"
    for other in catalog:
        # Another store's outage must not hide this saga.
        with suppress(UnavailableError, ConfigurationError, StoredFormatError):
            async with connections.opened(other.store):
                if (row := await row_of(other, key)) is not None:
                    yield Related("same_key", *row.key, summary_of(row).status)
                if saga.style.has_children and other.style.has_children:
                    for row in await with_prefix(other, f"{own_id}:", _RELATED):
                        if (
                            record.bookkeeping_of(row.data).get("notes", {}).get("parent", {}).get("id")
                            == own_id
                        ):
                            yield Related("child", *row.key, summary_of(row).status)
    for data_type, other_key in await _addressed(saga, key):
        known = next((it for it in catalog if it.data_type == data_type), None)
        status = None if known is None else await _status(connections, known, other_key)
        yield Related("addressed", data_type, other_key, status)


async def _parent(connections: Connections, saga: RegisteredSaga, rest_of_id: str) -> Related:
    # The id of an instance whose key was used before ends in a suffix.
    for key in filter(None, (rest_of_id, rest_of_id.rpartition("~")[0])):
        if (status := await _status(connections, saga, key)) is not None:
            return Related("parent", saga.data_type, key, status)
    return Related("parent", saga.data_type, rest_of_id, None)


async def _addressed(saga: RegisteredSaga, key: str) -> list[tuple[str, str]]:
    with suppress(StoredFormatError):  # The history's own page says so.
        timeline = await read_timeline(saga.store, saga.data_type, key, limit=_ENTRIES_READ)
        texts = (it.headers.get(name) for it in timeline.entries for name in (h.REQUEST_ID, h.RESPONSE_ID))
        return list(dict.fromkeys((it.data_type, it.key) for it in map(SagaAddress.parse, texts) if it))
    return []


async def _status(connections: Connections, saga: RegisteredSaga, key: str) -> str | None:
    with suppress(UnavailableError, ConfigurationError, StoredFormatError):
        async with connections.opened(saga.store):
            return None if (row := await row_of(saga, key)) is None else summary_of(row).status
    return None

"""What requests hold, and the answers that only the API gives."""

from datetime import datetime
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta

from servicebus.operations.definitions import Description
from servicebus.operations.instances import Detail
from servicebus.operations.parked import PoisonPage

Text: TypeAlias = Annotated[str, Meta(min_length=1, max_length=1024)]
Limit: TypeAlias = Annotated[int, Meta(ge=1, le=1000)]
Moment: TypeAlias = Annotated[datetime, Meta(tz=True, description="The moment itself is included.")]
Seconds: TypeAlias = Annotated[float, Meta(ge=0, le=10**10, description="Seconds since it started.")]


class _Asked(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A misspelt filter must not widen a selection."""


class InstanceQuery(_Asked, frozen=True):
    saga: Text | None = None
    status: Annotated[Text, Meta(description="A status, or `open`, or `paused`.")] | None = None
    key: Annotated[Text, Meta(description="The whole key.")] | None = None
    key_prefix: Annotated[str, Meta(max_length=1024)] = ""
    where: Annotated[list[str], Meta(description="A searchable field and its value: `tenant=acme`.")] = []
    older_than: Seconds | None = None
    newer_than: Seconds | None = None
    limit: Limit = 50
    offset: Annotated[int, Meta(ge=0, le=10_000, description="To go further, use `after`.")] = 0
    after: Annotated[str, Meta(description="The `next` of the page before.")] | None = None
    count: Annotated[bool, Meta(description="Count for `total`, by `saga` and `status` only.")] = False


class HistoryQuery(_Asked, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=100)] = 50
    before: Annotated[str, Meta(description="The `next` of the page before.")] | None = None


class FeedQuery(_Asked, frozen=True):
    saga: Text | None = None
    key: Annotated[Text, Meta(description="Only this key, which is then watched however old.")] | None = None


class PoisonFilter(_Asked, frozen=True):
    """Every condition must hold. An empty one selects the entries that have no such name."""

    error_type: str | None = None
    handler: str | None = None
    queue: str | None = None
    type: str | None = None
    saga_key: str | None = None
    error: Annotated[Text, Meta(description="Part of the error's type or reason.")] | None = None
    failed_before: Moment | None = None
    failed_after: Moment | None = None


class PoisonQuery(PoisonFilter, frozen=True):
    limit: Limit = 50
    offset: Annotated[int, Meta(ge=0)] = 0


class PoisonSelection(PoisonFilter, frozen=True):
    """Entries by name, or by conditions. With neither, `all` must be true."""

    entries: Annotated[list[Text], Meta(min_length=1, max_length=10_000)] | None = None
    all: bool = False


class PoisonRetry(PoisonSelection, frozen=True):
    include_told: Annotated[bool, Meta(description="Also those whose saga was told of the failure.")] = False


class Edit(_Asked, frozen=True):
    body: Annotated[str, Meta(description="The message's new JSON, as text.")] | None = None


class SignalCall(_Asked, frozen=True):
    name: Text
    payload: dict[str, Any] | None = None
    idempotency_key: Text | None = None


class Cancellation(_Asked, frozen=True):
    reason: Text


class ActionCall(_Asked, frozen=True):
    """Only `settle` takes a verdict, and an output if that is `succeeded`."""

    reason: Annotated[str, Meta(min_length=1, max_length=512)]
    operation_id: Annotated[str, Meta(min_length=1, max_length=190)] | None = None
    verdict: Literal["succeeded", "rejected"] | None = None
    output: Any = None


class Publication(_Asked, frozen=True):
    """With `to`, it is sent to that queue and not published."""

    type: Text
    payload: dict[str, Any] = {}
    correlation_key: Text | None = None
    idempotency_key: Text | None = None
    concurrency_key: Text | None = None
    message_id: Text | None = None
    to: Text | None = None
    traceparent: Text | None = None
    tracestate: Text | None = None


class Queued(msgspec.Struct, frozen=True):
    message_id: str


class Applied(msgspec.Struct, frozen=True):
    """`applied` is false for a repeated idempotency key, and for cancelling what has ended."""

    applied: bool


class About(msgspec.Struct, frozen=True):
    """`endpoint` is the first of `endpoints`."""

    endpoint: str
    endpoints: list[str]
    read_only: bool
    user: str
    version: str
    now: datetime


class Descriptions(msgspec.Struct, frozen=True):
    items: list[Description]


class Instance(Detail, frozen=True):
    """`poisoned` has the parked messages with its key, unless `poison_problem` says why not."""

    poisoned: PoisonPage | None
    poison_problem: str | None

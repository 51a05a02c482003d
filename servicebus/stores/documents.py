"""The stores share these ways to index, list and count sagas' documents."""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple, Self

from servicebus.errors import StoredFormatError
from servicebus.formats import record
from servicebus.logs import get_logger
from servicebus.ports.clock import from_millis
from servicebus.ports.store import Backlog, FieldPath, ListedSaga, SagaDocument, SagaKey

log = get_logger(__name__)

# This takes one step down the index for each status, where DISTINCT would read all of it.
STATUSES_SQL: Final = """
    WITH RECURSIVE found (status) AS (
        SELECT min(status) FROM servicebus_sagas
        UNION ALL
        SELECT (SELECT min(status) FROM servicebus_sagas WHERE status > found.status)
        FROM found WHERE status IS NOT NULL
    ) SELECT {} FROM found WHERE status IS NOT NULL"""
MARKS_SQL: Final = (
    "SELECT mark FROM servicebus_marks WHERE record_id = ? AND mark > ? ORDER BY mark LIMIT 1000"
)
TIMER_QUEUES_SQL: Final = """
    WITH RECURSIVE found (name) AS (
        SELECT min(endpoint) FROM servicebus_timeouts
        UNION ALL
        SELECT (SELECT min(endpoint) FROM servicebus_timeouts WHERE endpoint > found.name)
        FROM found WHERE name IS NOT NULL
    ) SELECT name, (SELECT min(available_at) FROM servicebus_timeouts WHERE endpoint = name)
    FROM found WHERE name IS NOT NULL"""


class Columns(NamedTuple):
    """A store copies these values out of a document, in order to index them."""

    record_id: str | None
    status: str | None
    created_at: int | None
    effects: int
    oldest_effect_at: int | None
    expires_at: int | None

    @classmethod
    def of(cls, document: SagaDocument) -> Self:
        kept = record.bookkeeping_of(document)
        created, oldest = record.created_at(document), record.oldest_effect_at(document)
        effects = len(kept.get("effects", ()))
        return cls(kept.get("id"), kept.get("status"), created, effects, oldest, kept.get("expiresAt"))


def page_filter(data_type: str | None, status: str | None, after: SagaKey | None) -> tuple[str, list[str]]:
    """Give the SQL condition for a page of `list_sagas`, and a value for each `?` in it."""
    conditions: dict[str, Sequence[str]] = {"true": ()}
    if status is not None:
        conditions["status = ?"] = [status]
    if data_type is not None:
        conditions["data_type = ?"] = [data_type]
    if after is not None and after[0] == data_type:
        conditions["correlation_id > ?"] = [after[1]]
    elif after is not None:
        conditions["(data_type, correlation_id) > (?, ?)"] = after
    return " AND ".join(conditions), [value for values in conditions.values() for value in values]


class Unreadable(dict[str, Any]):
    """A listing gives this, with the key alone, in place of a document that it cannot read."""


def listed(key: SagaKey, decode: Callable[..., SagaDocument], *texts: Any) -> ListedSaga:
    try:
        return ListedSaga(key, decode(key, *texts))
    except StoredFormatError as error:
        # Raising would hide the rest of the page, and every page behind it.
        log.warning("Listed a saga by its key alone", reason=str(error))
        return ListedSaga(key, Unreadable({record.KEY: key.correlation_id}))


def damaged(key: tuple[str, str], error: Exception) -> StoredFormatError:
    return StoredFormatError(
        f"The document of saga {key[0]} {key[1]!r} is damaged: {error}. "
        "Mend or restore its row in servicebus_sagas; the saga has not been touched."
    )


def backlog_of(count: int, oldest: int | None) -> Backlog:
    return Backlog(count, None if oldest is None else from_millis(oldest))


def index_name(data_type: str, path: FieldPath) -> str:
    """It needs no quotes, and fits PostgreSQL's 63 bytes. The hash tells apart what the words do not."""
    words = re.sub("[^a-z0-9]+", "_", f"{data_type} {path[-1]}".lower())[-32:].strip("_")
    digest = hashlib.sha256("\0".join((data_type, *path)).encode()).hexdigest()
    return f"servicebus_search_{words}_{digest[:12]}"

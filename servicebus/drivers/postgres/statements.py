"""Statements get any text past PostgreSQL, which cannot hold NUL.

NUL is stored as U+0001 U+0001, and U+0001 as U+0001 U+0002. That keeps the order of keys.
"""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from typing import Any, Final

import msgspec
from psycopg import AsyncConnection, AsyncCursor
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from servicebus.errors import InvalidMessageError

Row = tuple[Any, ...]

# An escaped backslash is matched too, so that the text behind it is not taken for an escape.
_ESCAPES: Final = {r"\\": r"\\", r"\u0000": r"\u0001\u0001", r"\u0001": r"\u0001\u0002"}
_UNESCAPES: Final = {stored: plain for plain, stored in _ESCAPES.items()}
_PLAIN: Final = re.compile("|".join(map(re.escape, _ESCAPES)))
_STORED: Final = re.compile("|".join(map(re.escape, _UNESCAPES)))


def escape(text: str) -> str:
    return text.replace("\1", "\1\2").replace("\0", "\1\1")


def unescape(text: str) -> str:
    return re.sub("\1([\1\2])", lambda pair: chr(ord(pair[1]) - 1), text) if "\1" in text else text


def to_json(value: object) -> str:
    try:
        text = msgspec.json.encode(value).decode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidMessageError(
            f"PostgreSQL cannot be given this: {error!s:.200}. Keep keys and state to valid text and JSON."
        ) from None
    return _PLAIN.sub(lambda match: _ESCAPES[match[0]], text) if r"\u000" in text else text


def from_json(text: str) -> Any:
    if r"\u0001" in text:
        text = _STORED.sub(lambda match: _UNESCAPES[match[0]], text)
    return msgspec.json.decode(text)


@asynccontextmanager
async def _at_read_committed(connection: AsyncConnection[Any]) -> AsyncIterator[None]:
    """Make the block one transaction. It is sent as a pipeline, so no lock is held for a round trip."""
    try:
        async with connection.pipeline() as pipeline:
            await AsyncCursor(connection).execute("BEGIN ISOLATION LEVEL READ COMMITTED", prepare=False)
            yield
            # If the commit were implicit and failed, psycopg would lose its place among the results.
            await AsyncCursor(connection).execute("COMMIT", prepare=False)
            # Leaving the pipeline could report the skipped COMMIT in place of the statement's own error.
            await pipeline.sync()
    finally:
        if connection.pgconn.transaction_status == TransactionStatus.INERROR:
            await connection.rollback()


async def fetch(
    connection: AsyncConnection[Any],
    sql: str,
    parameters: Sequence[object] = (),
    *,
    binary: bool = False,
    read_committed: bool = False,
) -> list[Row]:
    # A cursor of our own, since the caller's pool may make other kinds. Nothing is prepared: a plan made
    # for an empty table would be kept as it fills.
    cursor = AsyncCursor(connection, row_factory=tuple_row)
    async with _at_read_committed(connection) if read_committed else nullcontext():
        await cursor.execute(sql, parameters or None, prepare=False, binary=binary)
    return [] if cursor.rownumber is None else await cursor.fetchall()

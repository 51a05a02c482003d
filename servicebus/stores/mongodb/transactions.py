"""A handler's own writes share a transaction with its save."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, Final

from pymongo import ReadPreference, WriteConcern, errors

from servicebus.drivers.opening import resolved
from servicebus.errors import ConcurrencyError, ServiceBusError, StoreUnavailableError, UsageError
from servicebus.stores.mongodb.failures import Server, cause_of, code_of, lacks_a_privilege, stops_every_write
from servicebus.stores.mongodb.writes import Write, failed

AT_ONCE: Final = 32
_NO_SUCH_TRANSACTION: Final = 251
_OUTLIVED_ITS_LIMIT: Final = 290
# TransactionTooLarge and TransactionTooLargeForCache.
_TOO_LARGE: Final = {257, 388}
_LOST_TO_ANOTHER: Final = {
    *(112, 24, _NO_SUCH_TRANSACTION),  # WriteConflict and LockTimeout
    *(239, 246, 250, 272),  # its snapshot has gone
    *(150, 249, 13388),  # its rows have moved to another shard
}
# NoSuchTransaction tells its cause only in words. These come from the primary that ran the transaction and
# aborted it. After an election or a restart, the server says that it knows of no such transaction.
_ABORTED_BY_ITS_PRIMARY: Final = ("has been aborted", "found the transaction aborted")
_OF_THE_SERVER: Final = ("TransientTransactionError", "SystemOverloadedError")


class Transactions:
    def __init__(
        self, client: Any, concern: WriteConcern, server: Server, try_saving: Callable[[], Awaitable[object]]
    ) -> None:
        self.sessions: dict[asyncio.Task[Any] | None, Any] = {}
        self._client = client
        self._concern = concern
        self._server = server
        self._try_saving = try_saving
        self._room = asyncio.Semaphore(AT_ONCE)

    @asynccontextmanager
    async def begin(self) -> AsyncIterator[Any]:
        async with self._room, self._session() as session:
            start = session.start_transaction(
                write_concern=self._concern, read_preference=ReadPreference.PRIMARY
            )
            await resolved(start)
            self.sessions[task := asyncio.current_task()] = session
            try:
                yield session
            except errors.PyMongoError as error:
                if ended := _why_it_ended(error):
                    raise ended from None
                if isinstance(_inner(error), errors.NetworkTimeout):
                    # If the server answers, it was the handler's statement that was slow.
                    with self._server.bounded():
                        await self._client.admin.command("ping")
                    raise
                if lacks_a_privilege(error):
                    # If the store may still save, the handler used what it was never granted.
                    with self._server.bounded():
                        await self._try_saving()
                    raise
                if stops_every_write(error) or any(map(_inner(error).has_error_label, _OF_THE_SERVER)):
                    raise self._server.outage(error) from None
                # The rest are the handler's own, such as a duplicate in its collection.
                raise
            finally:
                del self.sessions[task]
            await self._commit(session)

    async def _commit(self, session: Any) -> None:
        with self._server.bounded():
            try:
                await session.commit_transaction()
            except errors.PyMongoError as error:
                if (ended := _why_it_ended(error)) is None:
                    raise
                # If one shard had aborted it, nobody tells the others, and their locks stay for a minute.
                with suppress(errors.PyMongoError):
                    await self._client.admin.command("killSessions", [session.session_id])
                raise ended from None

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[Any]:
        session = await resolved(self._client.start_session())
        try:
            yield session
        finally:
            # This aborts an open transaction. If the server does not hear of it, it does so itself later.
            with suppress(StoreUnavailableError), self._server.bounded():
                await session.end_session()

    async def save(self, session: Any, collection: Any, write: Write) -> int:
        """Say how many rows it hit."""
        if not session.in_transaction:
            raise UsageError("The bus commits context.transaction. Do not commit or abort it in the handler.")
        with self._server.bounded():
            try:
                result = await getattr(collection, write.kind)(*write.arguments, session=session)
            except errors.PyMongoError as error:
                if (ended := _why_it_ended(error)) or not isinstance(error, errors.WriteError):
                    raise ended or error from None
                if isinstance(verdict := failed(self._server, write, error.code, str(error)), Exception):
                    raise verdict from None
                return verdict
        return 1 if write.kind == "insert_one" else int(result.matched_count)


def _why_it_ended(error: errors.PyMongoError) -> ServiceBusError | None:
    """What the handler did spends its message's attempts. A lost race spends none."""
    code, cause = code_of(error), cause_of(error)
    if code in _TOO_LARGE:
        return UsageError(
            f"The handler's transaction is too large for MongoDB: {cause}. Write less for each message."
        )
    if code == _OUTLIVED_ITS_LIMIT or (
        code == _NO_SUCH_TRANSACTION and any(words in cause for words in _ABORTED_BY_ITS_PRIMARY)
    ):
        return UsageError(
            "MongoDB aborted the handler's transaction. It outlasted transactionLifetimeLimitSeconds (60 "
            "unless changed), or the handler carried on after a failed write. Do slow work outside it, and "
            f"let the driver's errors through. The server said: {cause}."
        )
    if code in _LOST_TO_ANOTHER:
        return ConcurrencyError(
            f"MongoDB aborted the handler's transaction: {cause}. Another writer was first, or its rows "
            "have moved to another server."
        )
    return None


def _inner(error: errors.PyMongoError) -> errors.PyMongoError:
    """The client's `bulk_write` wraps a lost connection, and leaves its labels behind."""
    wrapped = error.error if isinstance(error, errors.ClientBulkWriteException) else None
    return wrapped if isinstance(wrapped, errors.PyMongoError) else error

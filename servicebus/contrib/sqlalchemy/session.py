"""One run of a handler has one session, which the bus flushes and closes."""

import sqlite3
from contextlib import suppress
from typing import Any, NoReturn

from sqlalchemy import event
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from servicebus.contrib.sqlalchemy.loan import Loan, offered
from servicebus.contrib.sqlalchemy.sqlite import SqliteLoan
from servicebus.errors import UsageError
from servicebus.pipeline.context import ConsumeContext
from servicebus.pipeline.groups import representative_error


def session_of(context: ConsumeContext) -> AsyncSession:
    """The session on a transactional handler's transaction. It commits with the message, or not at all."""
    transaction, holder = context.transaction, context._effects.holder
    assert holder is not None
    if not isinstance(unit := holder.unit, _Unit):
        is_stand_in = isinstance(transaction, AsyncSession)
        unit = holder.unit = _Unit(transaction) if is_stand_in else _UnitOnLoan(_loan_of(transaction))
    return unit.session


def _loan_of(transaction: Any) -> Loan:
    kind = type(transaction)
    if isinstance(transaction, sqlite3.Connection) and transaction.in_transaction:
        return SqliteLoan(transaction)
    if hasattr(kind, "add_notice_handler") and hasattr(kind, "__aenter__"):
        from servicebus.contrib.sqlalchemy.postgres import PostgresLoan  # It needs the postgres extra.

        return PostgresLoan(transaction)
    raise UsageError(
        "session_of needs an open transaction of a PostgreSQL or SQLite store, and this handler has a "
        f"{kind.__module__}.{kind.__name__}. Use context.transaction itself, or one of those stores. "
        "A Harness also takes an AsyncSession as transaction=."
    )


class _Unit:
    """A test's own session is flushed, and is otherwise left to the test."""

    def __init__(self, session: AsyncSession) -> None:
        self.session = session

    async def flush(self) -> None:
        await self.session.flush()

    async def finish(self, error: BaseException | None) -> None:
        if error is None:
            await self.flush()


class _UnitOnLoan(_Unit):
    def __init__(self, loan: Loan) -> None:
        # An expired attribute cannot load itself in async code.
        super().__init__(_HandlersSession(loan.engine, loan=loan, expire_on_commit=False))
        self._loan = loan

    async def flush(self) -> None:
        self._loan.check_intact()
        await super().flush()

    async def finish(self, error: BaseException | None) -> None:
        try:
            if error is None:
                self._loan.check_intact()
                await self.session.commit()
        except DBAPIError as failure:
            self._unwrap(failure)
            raise
        finally:
            await self._close()
        self._unwrap(representative_error(error) if isinstance(error, ExceptionGroup) else error)

    def _unwrap(self, error: BaseException | None) -> None:
        if isinstance(error, DBAPIError) and error.orig is not None and self._loan.is_the_stores(error.orig):
            raise error.orig from None

    async def _close(self) -> None:
        try:
            # Only a failed run has anything left to undo, and its own error says more.
            with suppress(Exception):
                await self.session.run_sync(Session.close)
        finally:
            await self._loan.end()


def _refuse_to_close() -> NoReturn:
    raise UsageError(
        "The bus flushes and closes a handler's session, and closing it sooner would drop its rows. "
        "Write `session = session_of(context)`, with no `async with` or close()."
    )


class _SyncSession(Session):
    def __init__(self, *, loan: Loan, **options: Any) -> None:
        super().__init__(**options)
        self.loan = loan

    def get_bind(self, *arguments: Any, **options: Any) -> Any:
        self.loan.check_open()
        offered.set(self.loan)
        return super().get_bind(*arguments, **options)

    def close(self) -> None:
        _refuse_to_close()

    reset = invalidate = close


@event.listens_for(_SyncSession, "before_attach")
def _refuse_late_objects(session: _SyncSession, _: object) -> None:
    session.loan.check_open()


class _HandlersSession(AsyncSession):
    sync_session_class = _SyncSession

    async def __aenter__(self) -> NoReturn:
        _refuse_to_close()

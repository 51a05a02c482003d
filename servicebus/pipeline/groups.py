"""Whatever user code raises becomes one error that the retry policy can judge."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from servicebus.errors import Postpone, RetryLater, TerminalError, UnavailableError, UsageError

T = TypeVar("T")


def as_failure(error: BaseException, culprit: str) -> Exception:
    """Make even an exit the failure of one message. What is meant to end this task is raised again.

    Call it in the frame that caught the error. An exit that left its task would end the event loop.
    """
    if isinstance(error, Exception):
        return error
    if isinstance(error, asyncio.CancelledError):
        if being_cancelled():
            raise error
        failure = UsageError(f"{culprit} awaited something that was cancelled.")
    else:
        # Closing a coroutine raises this in each of its frames anew, so it comes from no deeper one.
        if isinstance(error, GeneratorExit) and not (error.__traceback__ and error.__traceback__.tb_next):
            raise error
        failure = UsageError(f"{culprit} raised {error!r}. To fail a message, raise an Exception.")
    failure.__cause__ = error
    return failure


async def contained(work: Awaitable[T], culprit: str) -> T:
    """Await background work that may run user code, such as a store's. It fails only with an `Exception`."""
    try:
        return await work
    except Exception:
        raise
    except BaseException as error:
        raise as_failure(error, culprit) from error


def being_cancelled() -> bool:
    """Whether a `CancelledError` here is meant for this task, and did not leak from something it awaited."""
    return (task := asyncio.current_task()) is not None and task.cancelling() > 0


def leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]


def representative_error(group: ExceptionGroup[Exception]) -> BaseException:
    """The error that the retry policy should judge: one of the group's, if they all ask for the same."""
    errors = leaves(group)
    delays = [error for error in errors if isinstance(error, RetryLater | Postpone)]
    if len(delays) == len(errors):
        # If one of them spends an attempt, so does the group.
        return max(delays, key=lambda error: (isinstance(error, RetryLater), error.after))
    kinds = (TerminalError, UnavailableError)
    if len(errors) == 1 or any(all(isinstance(error, kind) for error in errors) for kind in kinds):
        return errors[0]
    return group

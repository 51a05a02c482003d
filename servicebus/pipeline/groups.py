"""Errors that a `TaskGroup` has wrapped."""

from servicebus.errors import RetryLater, TerminalError, UnavailableError


def leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]


def representative_error(group: ExceptionGroup[Exception]) -> BaseException:
    """The error that the retry policy should judge: one of the group's, if they all ask for the same."""
    errors = leaves(group)
    delays = [error for error in errors if isinstance(error, RetryLater)]
    if len(delays) == len(errors):
        return max(delays, key=lambda error: error.after)
    kinds = (TerminalError, UnavailableError)
    if len(errors) == 1 or any(all(isinstance(error, kind) for error in errors) for kind in kinds):
        return errors[0]
    return group

"""All use of Sentry's SDK. Nothing here does anything unless the application has initialised it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from structlog.contextvars import get_contextvars

SDK = "sentry_sdk"


def in_use() -> bool:
    # The function is missing while another thread is still importing the SDK.
    return SDK in sys.modules and bool(getattr(sys.modules[SDK], "is_initialized", bool)())


def fork_scopes(new_unit: bool) -> None:
    """Scopes are changed in place, so a copy of a context would still share them with the original."""
    scopes = sys.modules[SDK].Scope
    isolation, current = scopes.get_isolation_scope().fork(), scopes.get_current_scope().fork()
    if new_unit:
        isolation.clear_breadcrumbs()
        isolation.set_new_propagation_context()
    scopes.set_isolation_scope(isolation)
    scopes.set_current_scope(current)


def report(error: Exception, /, **details: object) -> None:
    """Make an event of a final failure. Log it `without_events`, or Sentry may make another of the line."""
    if in_use():
        sys.modules[SDK].capture_exception(error, extras={**get_contextvars(), **details})


@contextmanager
def without_events() -> Iterator[None]:
    if not in_use():
        yield
        return
    with sys.modules[SDK].new_scope() as scope:
        scope.add_event_processor(lambda event, hint: None)
        yield

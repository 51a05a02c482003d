"""Instances and gates are named and read in a store through these functions."""

from datetime import timedelta
from typing import Final, TypeVar

import msgspec

from servicebus.errors import ConfigurationError, StoredFormatError
from servicebus.formats.record import Fields
from servicebus.messages.checks import check_duration
from servicebus.workflows.core.definition import WorkflowDefinition
from servicebus.workflows.core.states import Status

T = TypeVar("T")


def stored_status(status: Status, paused: bool) -> str:
    """Stores index this, so that paused instances can be listed and counted."""
    return f"{status}:paused" if paused else status.value


OPEN: Final = tuple(status for status in Status if not status.terminal)
OPEN_STATUSES: Final = tuple(stored_status(status, paused) for status in OPEN for paused in (False, True))


def check_retention(owner: str, keep: timedelta | None) -> timedelta | None:
    if keep is not None and not check_duration(f"The keep_completed of {owner}", keep):
        raise ConfigurationError(
            f"{owner} has a keep_completed of zero, so a late message would find nothing to stop it. "
            "Pass a longer time, or None to keep its records for ever."
        )
    return keep


def gate_name(workflow: WorkflowDefinition, step: str) -> str:
    # No name in a definition has a colon, so no two gates share one.
    return f"{workflow.name}:v{workflow.version}:{step}"


def read(cls: type[T], fields: Fields, key: str) -> T:
    try:
        return msgspec.convert(fields, cls)
    except msgspec.ValidationError as error:
        raise StoredFormatError(
            f"The workflow record {key!r} is damaged, or from a later release: {error}. "
            "Upgrade servicebus, or restore its row; it has not been touched."
        ) from None

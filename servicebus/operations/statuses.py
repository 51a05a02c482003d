"""The statuses of all styles, for tools that meet a saga without its code."""

from typing import Final, get_args

from servicebus.dsl.model import TERMINAL, Status
from servicebus.workflows.core import states
from servicebus.workflows.storing import OPEN_STATUSES

# A process's statuses are among a pure saga's.
CLOSED: Final = frozenset({*TERMINAL, *(it.value for it in states.Status if it.terminal)})
OPEN: Final = frozenset({*get_args(Status), *OPEN_STATUSES}) - CLOSED

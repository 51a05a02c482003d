"""What follows the death of a worker."""

from typing import Final

from servicebus.hosting.channel import Cause

HEALTHY_SECONDS: Final = 30.0
_FIRST_DELAY = 0.1
# Low, because the bus parks a message that kills its worker only after several deaths.
_LONGEST_DELAY = 5.0


def next_delay(last_delay: float, *, ready_for: float) -> float:
    """Give the seconds until the restart. `last_delay` is zero before the first."""
    if not last_delay or ready_for >= HEALTHY_SECONDS:
        return _FIRST_DELAY
    return min(last_delay * 2, _LONGEST_DELAY)


def is_hopeless(cause: Cause, *, ever_ready: bool, others_ready: bool, may_wait: bool) -> bool:
    """Say whether to give up. A server that never answered may be mistyped; one that did will be back."""
    if cause is Cause.UNAVAILABLE:
        return not ever_ready and not may_wait
    if cause is Cause.UNEXPECTED:
        return not ever_ready
    # A half-finished deploy or a rotated password is no reason to stop workers that are doing their job.
    return not others_ready

"""The retry policy: what follows a failure. Nothing here does I/O or reads a clock."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta

import msgspec

from servicebus.errors import (
    ConcurrencyError,
    ConfigurationError,
    DuplicateSagaError,
    NewerStateError,
    Postpone,
    RetryLater,
    SagaNotFoundError,
    TerminalError,
    UnavailableError,
    UnhandledMessageError,
)
from servicebus.messages import headers as h
from servicebus.messages.checks import check_count, check_duration
from servicebus.messages.envelope import Envelope
from servicebus.pipeline.lines import PutOff

_MILLISECOND = timedelta(milliseconds=1)
_LONGEST_PAUSE = timedelta(milliseconds=200)
_TRIES_APART = 8
_WIDEST_SPREAD = timedelta(seconds=1)
_FREE_RETRY_DELAY = timedelta(seconds=5)
_FIRST_WAIT_FOR_SAGA = timedelta(milliseconds=250)
_LONGEST_WAIT_FOR_SAGA = timedelta(seconds=30)
_LONGEST_WAIT_FOR_HANDLER = timedelta(hours=1)


@dataclass(frozen=True, kw_only=True, slots=True)
class RetryPolicy:
    """How often, and how soon, a failed message is tried again before it goes to the poison queue."""

    attempts: int = 10
    """Runs in all, counting the first."""
    first_delay: timedelta = timedelta(seconds=1)
    factor: float = 2
    max_delay: timedelta = timedelta(minutes=5)
    conflict_attempts: int = 100
    """Saves that may lose to another writer. They do not count as `attempts`."""
    wait_for_saga: timedelta = timedelta(minutes=15)
    """How long a message that may only be early waits for its saga to start, and an event for its handler."""

    def __post_init__(self) -> None:
        check_count("RetryPolicy's attempts", self.attempts)
        check_count("RetryPolicy's conflict_attempts", self.conflict_attempts)
        check_duration("RetryPolicy's first_delay", self.first_delay)
        check_duration("RetryPolicy's max_delay", self.max_delay)
        check_duration("RetryPolicy's wait_for_saga", self.wait_for_saga)
        if not isinstance(self.factor, int | float) or not self.factor >= 1:
            raise ConfigurationError(f"RetryPolicy's factor must be 1 or more, not {self.factor!r}.")


def check_policy(owner: str, policy: object) -> RetryPolicy | None:
    if not isinstance(policy, RetryPolicy | None):
        raise ConfigurationError(
            f"The retry of {owner} is {policy!r}. Pass a RetryPolicy, such as RetryPolicy(attempts=3)."
        )
    return policy


def policy_header(policy: RetryPolicy) -> str:
    return msgspec.json.encode(policy).decode()


def _senders_policy(envelope: Envelope) -> RetryPolicy | None:
    try:
        return msgspec.json.decode(envelope.text(h.RETRY_POLICY) or "null", type=RetryPolicy)
    except (msgspec.DecodeError, ConfigurationError):
        return None


@dataclass(frozen=True, slots=True)
class Retry:
    delay: timedelta
    counts: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Park:
    attempts: int
    counts: Mapping[str, int] = field(default_factory=dict)


def decide(
    policy: RetryPolicy, error: Exception, envelope: Envelope, *, lost_saves: int = 0, jitter: float = 0.5
) -> Retry | Park:
    """`lost_saves` counts this delivery's conflicts before `error`. `jitter` is a random number below 1."""
    policy = _senders_policy(envelope) or policy
    attempt = envelope.count(h.RETRY_COUNT) + 1
    match error:
        case TerminalError() | SagaNotFoundError(may_be_early=False):
            return Park(attempt)
        case PutOff() | Postpone():
            return Retry(error.after)
        case UnavailableError() | NewerStateError():
            return Retry(_FREE_RETRY_DELAY)
        case ConcurrencyError() | DuplicateSagaError():
            conflicts = envelope.count(h.CONFLICT_COUNT) + lost_saves + 1
            if conflicts >= policy.conflict_attempts:
                return Park(conflicts, {h.CONFLICT_COUNT: conflicts})
            return Retry(conflict_delay(conflicts, jitter), {h.CONFLICT_COUNT: conflicts})
        case SagaNotFoundError():
            return _wait(envelope, h.WAITED_FOR_SAGA, policy.wait_for_saga, _pause_for_saga) or Park(attempt)
        case UnhandledMessageError():
            # In a deploy each look is a draw between old and new workers, so there are many: about 35.
            limit = policy.wait_for_saga if was_published(envelope) else _time_of_all_attempts(policy)
            again = _wait(envelope, h.WAITED_FOR_HANDLER, limit, lambda waited: max(waited / 4, limit / 4096))
            return again or Park(attempt, {h.WAITED_FOR_HANDLER: 0})
    if attempt >= policy.attempts:
        return Park(attempt, {h.RETRY_COUNT: attempt})
    delay = error.after if isinstance(error, RetryLater) else _backoff(policy, attempt)
    return Retry(delay, {h.RETRY_COUNT: attempt})


def was_published(envelope: Envelope) -> bool:
    """A retry comes by a send, so only its headers still show this."""
    return envelope.text(h.OPERATION) == "Publish" or h.PUBLISHED_AS in envelope.headers


def _pause_for_saga(waited: timedelta) -> timedelta:
    return min(max(waited, _FIRST_WAIT_FOR_SAGA), _LONGEST_WAIT_FOR_SAGA)


def _wait(
    envelope: Envelope, header: str, limit: timedelta, pause: Callable[[timedelta], timedelta]
) -> Retry | None:
    """Look again after a pause, and spend no attempt. Gives None once `limit` is used up."""
    # The sum of the delays, not the time since the send: a backlog must not use up the wait.
    waited = envelope.count(header) * _MILLISECOND
    left = limit - waited
    if left < _MILLISECOND:
        return None
    delay = max(min(pause(waited), left), _MILLISECOND)
    return Retry(delay, {header: (waited + delay) // _MILLISECOND})


def _time_of_all_attempts(policy: RetryPolicy) -> timedelta:
    delays = (_backoff(policy, attempt) for attempt in range(1, min(policy.attempts, 100)))
    return min(sum(delays, timedelta(0)), _LONGEST_WAIT_FOR_HANDLER)


def conflict_delay(conflicts: int, jitter: float) -> timedelta:
    """From a few milliseconds up to half a second, spread out so that the losers do not meet again.

    Fifty in a row are no race. MongoDB keeps a killed worker's transaction, and its locks, for up to 90 s.
    """
    longest = min(4 * 2 ** min(conflicts, 8), 500) if conflicts < 50 else 8000
    return longest * (0.25 + 0.75 * jitter) * _MILLISECOND


def pause_after_lost_save(conflicts: int, jitter: float, wasted: timedelta, waiting: int) -> timedelta:
    """Give the pause before a worker decides again.

    It grows with the `wasted` time, or workers on one busy saga would spend half of theirs losing. Those that
    lost together spread out over many such times, or they would meet again. The more inputs are `waiting`
    for this pause, the less they spread.
    """
    spread = min(_TRIES_APART * wasted / waiting, _WIDEST_SPREAD) * jitter
    earned = min(3 * wasted, _LONGEST_PAUSE) * (0.5 + jitter / 2)
    return max(conflict_delay(min(conflicts, 4), jitter), earned, spread)


def _backoff(policy: RetryPolicy, attempt: int) -> timedelta:
    try:
        return min(policy.first_delay * float(policy.factor) ** (attempt - 1), policy.max_delay)
    except OverflowError:
        return policy.max_delay

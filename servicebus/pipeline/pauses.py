"""What is paused on an endpoint. One row in the shared store says so, and each worker keeps a copy."""

from collections.abc import Sequence
from typing import Final

from servicebus.formats.waiting import PAUSES, PauseChange, PauseState, WaitingList
from servicebus.logs import get_logger
from servicebus.pipeline.shared_store import SharedRow, SharedStore
from servicebus.pipeline.waiting import MustWait
from servicebus.ports.clock import from_millis

log = get_logger(__name__)

_CHANGES_KEPT: Final = 20


def pauses_row(store: SharedStore, endpoint: str) -> SharedRow[PauseState]:
    return SharedRow(store, PAUSES, endpoint, PauseState)


def apply_change(change: PauseChange, state: PauseState) -> bool:
    """Give False if it changes nothing."""
    others = [it for it in state.pauses if it.target != change.target]
    if (len(others) < len(state.pauses)) == (change.action == "pause"):
        return False
    state.pauses = [*others, change] if change.action == "pause" else others
    state.changes, state.latest = state.changes + 1, [*state.latest, change][-_CHANGES_KEPT:]
    return True


def described(change: PauseChange) -> str:
    why = f": {change.reason.rstrip('.')}" if change.reason else ""
    when = f"{from_millis(change.at):%Y-%m-%d %H:%M:%S} UTC"
    return f"The {change.target.describe()} was {change.action}d by {change.actor} at {when}{why}."


class Pauses:
    """A worker's copy."""

    def __init__(self, endpoint: str) -> None:
        self.current: dict[WaitingList, PauseChange] = {}
        self.whole = WaitingList("endpoint", endpoint)
        self._changes: int | None = None

    def take(self, state: PauseState) -> None:
        """Take in what was read. The log gets each change, or at first the pauses that are in force."""
        if self._changes is None:
            news: Sequence[PauseChange] = state.pauses
        else:
            news = state.latest[-count:] if (count := state.changes - self._changes) > 0 else ()
        for change in news:
            about = {change.target.kind: change.target.name, "actor": change.actor, "reason": change.reason}
            log.warning("Paused" if change.action == "pause" else "Resumed", **about)
        self.current, self._changes = {it.target: it for it in state.pauses}, state.changes

    def of_message(self, type_name: str) -> MustWait | None:
        return self._first(self.whole, WaitingList("type", type_name))

    def of_handler(self, name: str, type_name: str) -> MustWait | None:
        """The handler's type may be a base of the message's."""
        return self._first(WaitingList("handler", name), WaitingList("type", type_name))

    def _first(self, *targets: WaitingList) -> MustWait | None:
        return next((MustWait(target) for target in targets if target in self.current), None)

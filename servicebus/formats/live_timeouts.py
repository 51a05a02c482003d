"""A saga's live timeouts, held so that adding or cancelling one costs the same however many there are."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Literal, TypeAlias

from servicebus.formats.record import LiveTimeout

_Label: TypeAlias = tuple[Literal["name", "type"], str | None]


class LiveTimeouts:
    """One that is made `over` another begins with the same timeouts, and its changes leave that alone."""

    __slots__ = ("_by_label", "_hidden", "_own", "_under")

    def __init__(self, timeouts: Iterable[LiveTimeout] = (), *, over: "LiveTimeouts | None" = None) -> None:
        self._own = {timeout.id: timeout for timeout in timeouts} if timeouts else {}
        self._under = over
        self._hidden: dict[str, None] = {}
        """The ids of those underneath that are cancelled, in order."""
        self._by_label: dict[_Label, list[str]] | None = None
        """It is made on first use, and may list timeouts that have gone."""

    def __len__(self) -> int:
        return len(self._own) + (0 if self._under is None else len(self._under) - len(self._hidden))

    def __iter__(self) -> Iterator[LiveTimeout]:
        if self._under is None:
            return iter(self._own.values())
        under = (timeout for timeout in self._under if timeout.id not in self._hidden)
        return chain(under, self._own.values())

    def __contains__(self, id: str) -> bool:
        return id in self._own or (self._under is not None and id not in self._hidden and id in self._under)

    def __getitem__(self, id: str) -> LiveTimeout:
        if id in self._own or self._under is None or id in self._hidden:
            return self._own[id]
        return self._under[id]

    def copy(self) -> "LiveTimeouts":
        copy = LiveTimeouts(over=self._under)
        copy._own, copy._hidden = self._own.copy(), self._hidden.copy()
        return copy

    def add(self, timeout: LiveTimeout) -> None:
        self.cancel(timeout.id)
        self._own[timeout.id] = timeout
        if self._by_label is not None:
            _file(self._by_label, timeout)

    def cancel(self, id: str) -> None:
        self._own.pop(id, None)
        if self._under is not None and id in self._under:
            self._hidden[id] = None

    def cancel_all(self, label: _Label) -> None:
        """Cancel those with this name, or of this type."""
        for id in self._ids_with(label):
            self.cancel(id)

    def become(self, after: "LiveTimeouts") -> list[str]:
        """Take on what a handler left, and give the ids of the timeouts that have gone."""
        in_doubt = after._hidden if after._under is self else self._own
        gone = [id for id in in_doubt if id not in after] if in_doubt else []
        for id in gone:
            self.cancel(id)
        for timeout in after._own.values() if after._under is self else after:
            self.add(timeout)
        return gone

    def _ids_with(self, label: _Label) -> list[str]:
        if self._by_label is None:
            self._by_label = {}
            for timeout in self._own.values():
                _file(self._by_label, timeout)
        field, value = label
        filed = self._by_label.get(label, ())
        ids = self._by_label[label] = [id for id in filed if getattr(self._own.get(id), field, None) == value]
        return ids if self._under is None else ids + self._under._ids_with(label)


def _file(by_label: dict[_Label, list[str]], timeout: LiveTimeout) -> None:
    by_label.setdefault(("type", timeout.type), []).append(timeout.id)
    if timeout.name is not None:
        by_label.setdefault(("name", timeout.name), []).append(timeout.id)

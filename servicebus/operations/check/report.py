"""What a check has found, and how much it has read."""

from collections.abc import Callable, Hashable
from typing import Literal, TypeAlias

import msgspec

Level: TypeAlias = Literal["break", "warning", "note"]
Kind: TypeAlias = Literal[
    "state", "field", "timeout", "message", "command", "orphan", "subscription", "version", "replay", "unread"
]
Progress: TypeAlias = Callable[[str, int, int], None]


class Finding(msgspec.Struct):
    kind: Kind
    subject: str
    """A data type, a queue or a store."""
    count: int
    example: str | None
    """The key of a saga, or the id of a message."""
    text: str
    remedy: str


class Reading(msgspec.Struct):
    what: str
    count: int = 0
    complete: bool = True


class DeployReport(msgspec.Struct, frozen=True):
    """A break is work that this code would lose or stall. A warning needs a person's judgement."""

    breaks: list[Finding]
    warnings: list[Finding]
    notes: list[Finding]
    read: list[Reading]
    sampled: bool
    """Whether reading everything would have read more."""


class Findings:
    """Like findings are counted as one, so memory does not grow with the data."""

    def __init__(self, everything: bool, progress: Progress) -> None:
        self.everything = everything
        self.progress = progress
        self._found: dict[Level, dict[Hashable, Finding]] = {"break": {}, "warning": {}, "note": {}}
        self._read: list[Reading] = []

    def add(
        self,
        level: Level,
        kind: Kind,
        subject: str,
        example: str | None,
        text: str,
        remedy: str,
        *,
        count: int = 1,
        like: Hashable = None,
    ) -> None:
        """`like` says which are alike, where the text differs with the example."""
        first = Finding(kind, subject, 0, example, text, remedy)
        self._found[level].setdefault((kind, subject, like or text), first).count += count

    def reading(self, what: str) -> Reading:
        self._read.append(reading := Reading(what))
        return reading

    def report(self) -> DeployReport:
        breaks, warnings, notes = (list(it.values()) for it in self._found.values())
        return DeployReport(breaks, warnings, notes, self._read, not all(it.complete for it in self._read))

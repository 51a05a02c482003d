"""The stored form of a saga's history. Times are milliseconds since 1970, UTC."""

from collections.abc import Sequence
from typing import Any, Final, Self

import msgspec
from msgspec import UNSET

from servicebus.messages.outgoing import Outgoing

_SHORT_LIST: Final = 32
"""A list of up to this many items is kept whole when they shift, which every release can read."""
_encode: Final = msgspec.json.Encoder().encode


class Change(msgspec.Struct, frozen=True):
    """One place in the state. `old` is unset if it was added, and `new` if it was removed.

    Changes apply in order, and adding or removing an item of a list moves those behind it.
    """

    path: tuple[str | int, ...]
    old: Any = UNSET
    new: Any = UNSET


class Effect(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    id: str
    type: str
    body: str | None
    """None if the entry was too large to keep it."""
    to: str | None = None
    kind: str = "message"
    due_at: int | None = None

    @classmethod
    def of(cls, effect: Outgoing) -> Self:
        return cls(effect.id, effect.type, effect.body, effect.to, effect.kind, effect.due_at)


class Entry(msgspec.Struct, kw_only=True, rename="camel", omit_defaults=True):
    """One transition. If it was too large, `trimmed` is set, and what did not fit is None or cut short."""

    revision: int
    at: int
    micros: int = 0
    """What the handler's clock had beyond `at`. A replay tells it the very same time."""
    handler: str
    type: str
    id: str
    body: str | None
    status: str
    changes: list[Change] | None
    shifts: list[Change] | None = None
    """Stored in place of `changes` that move a list's items, since the first release would misread those."""
    effects: list[Effect] = []
    headers: dict[str, str] = {}
    generation: int = 1
    state_version: int = 1
    attempt: int = 1
    starts: bool = False
    key_reused: bool = False
    follows: bool = False
    """Whether it is a further transition on the input of the entry before it."""
    error: str | None = None
    trimmed: bool = False


class _Shift(Change, frozen=True):
    """An item that was added to a list or removed from it, at any place."""


def set_changes(entry: Entry, old: Any, new: Any) -> None:
    changes = changes_between(old, new)
    if _Shift in map(type, changes):
        entry.shifts = changes
    else:
        entry.changes = changes


def changes_between(old: Any, new: Any, path: tuple[str | int, ...] = ()) -> list[Change]:
    """Small for a small change, so that a long list is not kept anew each time."""
    if type(old) is dict and type(new) is dict:
        changes = []
        if not old.keys() <= new.keys():
            changes = [Change((*path, name), value) for name, value in old.items() if name not in new]
        for name, value in new.items():
            if name not in old:
                changes.append(Change((*path, name), UNSET, value))
            elif (was := old[name]) != value or type(was) is not type(value):
                changes += changes_between(was, value, (*path, name))
        return changes
    if type(old) is list and type(new) is list:
        edited = [index for index, item in enumerate(old[: len(new)]) if item != new[index]]
        # Many edits in a list that grew mean that its items have shifted.
        in_place = len(old) == len(new) or (len(old) < len(new) and len(edited) <= 1)
        if len(old) > _SHORT_LIST and (len(edited) > 2 or not in_place):
            shifts = _shifts(old, new, path)
            if len(shifts) < (len(edited) if in_place else len(old) // 2):
                return shifts
        if in_place:
            changes = [it for i in edited for it in changes_between(old[i], new[i], (*path, i))]
            return changes + [Change((*path, i), UNSET, new[i]) for i in range(len(old), len(new))]
    return [Change(path, old, new)]


def _shifts(old: list[Any], new: list[Any], path: tuple[str | int, ...]) -> list[Change]:
    """Find removals and additions that turn `old` into `new`, in one pass. They may not be the fewest."""
    was, now = list(map(_encode, old)), list(map(_encode, new))
    start, shortest = 0, min(len(was), len(now))
    while start < shortest and was[start] == now[start]:
        start += 1
    while start < min(len(was), len(now)) and was[-1] == now[-1]:
        del was[-1], now[-1]
    last_in_was = {item: index for index, item in enumerate(was[start:], start)}
    last_in_now = {item: index for index, item in enumerate(now[start:], start)}
    shifts: list[Change] = []
    i = j = start
    while i < len(was) or j < len(now):
        if i < len(was) and j < len(now):
            if was[i] == now[j]:
                i, j = i + 1, j + 1
                continue
            # If both are still to come in the other list, the one that is further off has moved.
            old_is_ahead, new_is_ahead = last_in_now.get(was[i], -1) - j, last_in_was.get(now[j], -1) - i
            removed = old_is_ahead < 0 or 0 <= new_is_ahead <= old_is_ahead
        else:
            removed = i < len(was)
        shifts.append(_Shift((*path, j), old[i]) if removed else _Shift((*path, j), UNSET, new[j]))
        i, j = i + removed, j + (not removed)
    return shifts


def before(state: dict[str, Any], changes: Sequence[Change]) -> dict[str, Any]:
    """The state without these changes. It shares with `state` what they did not touch."""
    for change in reversed(changes):
        state = _with(state, change.path, change.new, change.old)
    return state


def after(state: dict[str, Any], changes: Sequence[Change]) -> dict[str, Any]:
    for change in changes:
        state = _with(state, change.path, change.old, change.new)
    return state


def _with(container: Any, path: Sequence[str | int], was: Any, value: Any) -> Any:
    copy, step = container.copy(), path[0]
    if len(path) > 1:
        copy[step] = _with(container[step], path[1:], was, value)
    elif value is UNSET:
        del copy[step]
    elif type(copy) is list and was is UNSET and type(step) is int and step <= len(copy):
        copy.insert(step, value)
    else:
        copy[step] = value
    return copy

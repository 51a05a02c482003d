"""The stored form of a saga's history. Times are milliseconds since 1970, UTC."""

from collections.abc import Sequence
from typing import Any, Self

import msgspec
from msgspec import UNSET

from servicebus.messages.outgoing import Outgoing


class Change(msgspec.Struct, frozen=True):
    """One place in the state. `old` is unset if it was added, and `new` if it was removed."""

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


def changes_between(old: Any, new: Any, path: tuple[str | int, ...] = ()) -> list[Change]:
    """Small for a small change, so that a growing list is not kept anew each time."""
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
        if len(old) == len(new) or (len(old) < len(new) and len(edited) <= 1):
            changes = [it for i in edited for it in changes_between(old[i], new[i], (*path, i))]
            return changes + [Change((*path, i), UNSET, new[i]) for i in range(len(old), len(new))]
    return [Change(path, old, new)]


def before(state: dict[str, Any], changes: Sequence[Change]) -> dict[str, Any]:
    """The state without these changes. It shares with `state` what they did not touch."""
    for change in reversed(changes):
        state = _with(state, change.path, change.old)
    return state


def after(state: dict[str, Any], changes: Sequence[Change]) -> dict[str, Any]:
    for change in changes:
        state = _with(state, change.path, change.new)
    return state


def _with(container: Any, path: Sequence[str | int], value: Any) -> Any:
    copy, step = container.copy(), path[0]
    if len(path) > 1:
        copy[step] = _with(container[step], path[1:], value)
    elif value is UNSET:
        del copy[step]
    elif type(copy) is list and step == len(copy):
        copy.append(value)
    else:
        copy[step] = value
    return copy

"""A pure saga's state is a dataclass or a JSON object. This turns it into stored fields, and back."""

import json
from copy import deepcopy
from typing import Any, Generic, cast

from servicebus.dsl.model import State
from servicebus.errors import InvalidMessageError
from servicebus.formats.record import BOOKKEEPING, KEY, Fields
from servicebus.messages import limits
from servicebus.messages.codec import StateCodec, details, document


class StateForm(Generic[State]):
    """It keeps no reference to `initial`, and each state or set of fields that it gives is a fresh copy."""

    def __init__(self, saga: str, initial: State) -> None:
        self._what = f"The state of {saga}"
        cls: type[Any] = getattr(initial, "__orig_class__", type(initial))
        self.codec = None if isinstance(initial, dict) else StateCodec(cls, holds_key=False)
        self._initial = self.dump(initial, {})

    def initial(self) -> Fields:
        return deepcopy(self._initial)

    def load(self, fields: Fields) -> State:
        if self.codec is None:
            return cast(State, deepcopy(details.without(fields)))
        # A field that was added since the saga began has its initial value.
        whole = self._initial | fields
        if details.FIELD in self._initial:
            is_added = whole.keys() - fields.keys() - {details.FIELD}
            whole[details.FIELD] = fields.get(details.FIELD, []) + (
                self._initial[details.FIELD] if is_added else []
            )
        return cast(State, self.codec.load(whole))

    def dump(self, state: Any, previous: Fields) -> Fields:
        expected = dict if self.codec is None else self.codec.type
        if not isinstance(state, expected):
            raise InvalidMessageError(
                f"{self._what} was set to a {type(state).__name__}. Keep it a {expected.__name__}."
            )
        fields: Fields = (
            plain_json(state, self._what, limits.STATE_BYTES)
            if self.codec is None
            else self.codec.dump(state, previous)
        )
        if taken := fields.keys() & {KEY, BOOKKEEPING}:
            raise InvalidMessageError(f"{self._what} has {min(taken)}, which its record uses. Rename it.")
        return fields


def plain_json(value: Any, what: str, limit: int, *, exact: bool = True) -> Any:
    """Give a copy. `exact` refuses what JSON would change, such as a tuple or a key that is no text."""
    try:
        copy = json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidMessageError(f"{what} is not plain JSON: {error}. Use a dataclass, or text.") from None
    if exact and copy != value:
        raise InvalidMessageError(f"{what} has a tuple, or a key that is no str. Use lists and str keys.")
    document.render(copy, what, limit)
    return copy

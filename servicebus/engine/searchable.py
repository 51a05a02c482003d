"""The fields of a saga's state that its store indexes, and the forms in which their values are stored."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from difflib import get_close_matches
from typing import Any, Final

import msgspec

from servicebus.errors import ConfigurationError, UsageError
from servicebus.formats.record import BOOKKEEPING, KEY
from servicebus.messages.codec import StateCodec, scalars, times
from servicebus.messages.codec.shape import Mismatch, Shape, unwrap
from servicebus.messages.codec.unions import Lenient, Nullable, OneOf
from servicebus.ports.store import FieldValue

_NAME: Final = re.compile(r"[\w-]{1,100}")
_WHOLE_NUMBER: Final = re.compile(r"0|-?[1-9][0-9]{0,99}")
_DECIMAL_PLACES: Final = 18
_ANY_SCALAR: Final = Nullable(
    OneOf([scalars.Text(), scalars.Integer(), scalars.Boolean()], must_return_equal=False)
)
"""A field of a JSON object has no type, and can be searched for these."""


@dataclass(frozen=True, slots=True)
class SearchableField:
    saga: str
    name: str
    stored_name: str
    shape: Shape

    def wanted(self, value: object) -> object:
        """Give a search's value as the state would hold it. Text may stand for a value of another type."""
        try:
            with suppress(Mismatch):
                return self.shape.read(self.shape.write(value))
            return self.shape.read(value if isinstance(value, str) else self.shape.write(value))
        except Mismatch as error:
            raise UsageError(
                f"{self.saga}.{self.name} cannot have the value that was searched for: {error.cause}."
            ) from None

    def parsed(self, text: str) -> object:
        """Read what an operator typed. Unless the field is plain text, `null`, `1` and `"1"` are JSON."""
        if self.shape.nullable or not isinstance(unwrap(self.shape), scalars.Text):
            with suppress(msgspec.DecodeError, UnicodeError, Mismatch):
                value = msgspec.json.decode(text, type=FieldValue)
                if msgspec.json.encode(value).decode() == text:
                    return self.shape.read(value)
        return self.wanted(text)

    def holds(self, state: Any, wanted: object) -> bool:
        value = state.get(self.name) if isinstance(state, dict) else getattr(state, self.name, None)
        try:
            value = self.shape.read(self.shape.write(value))
        except Mismatch:
            return False
        # In Python, True equals 1.
        return type(value) is type(wanted) and value == wanted

    def stored_forms(self, wanted: object) -> list[FieldValue]:
        """Give each value in a document that may load as `wanted`."""
        stored = self.shape.write(wanted)
        forms = [stored, *(_spellings(wanted) if isinstance(wanted, Decimal) else ())]
        # The field may have been an int and become a str, or the other way round.
        if type(stored) is int:
            forms.append(str(stored))
        return forms + [int(it) for it in forms if type(stored) is str and _WHOLE_NUMBER.fullmatch(it)]


def searchable_fields(
    saga: str, names: Sequence[str], codec: StateCodec[Any] | None
) -> dict[str, SearchableField]:
    """A state that is a JSON object has no codec."""
    if isinstance(names, str) or not isinstance(names, Collection):
        example = names if isinstance(names, str) else "tenant"
        raise ConfigurationError(
            f"The searchable of {saga} is {names!r:.100}. Make it a list of names, such as [{example!r}]."
        )
    for name in names:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ConfigurationError(
                f"{saga} cannot make {name!r:.100} searchable. Give each field's name by itself, as text of "
                "letters, digits, _ and -. A field inside another cannot be searched: copy it to the top."
            )
    if names and codec is not None:
        codec._saves_as_loaded = True
    return {name: _field(saga, name, codec) for name in names}


def field_called(saga: str, fields: Mapping[str, SearchableField], name: object) -> SearchableField:
    if not isinstance(name, str) or name not in fields:
        raise UsageError(
            f"{name!r:.100} is not a searchable field of {saga}.{did_you_mean(name, fields)} "
            f"Its searchable fields are: {', '.join(fields) or 'none'}. Add to them with searchable."
        )
    return fields[name]


def did_you_mean(name: object, names: Collection[str]) -> str:
    return "".join(f" Did you mean {it!r}?" for it in get_close_matches(str(name)[:100], names, n=1))


def _field(saga: str, name: str, codec: StateCodec[Any] | None) -> SearchableField:
    refusal = f"{saga} cannot make {name!r} searchable"
    if name in (KEY, BOOKKEEPING) or (name == "correlation_id" and codec is not None and codec._holds_key):
        raise ConfigurationError(f"{refusal}: it belongs to the record. To look up a key, use bus.find.")
    if codec is None:
        return SearchableField(saga, name, name, _ANY_SCALAR)
    declared = {field.name: field for field in codec._record.fields}
    if (field := declared.get(name)) is None:
        raise ConfigurationError(
            f"{refusal}: {codec.type.__name__} has no such field.{did_you_mean(name, declared)} "
            f"Its fields are: {', '.join(declared)}."
        )
    if name in getattr(codec._record, "serialized", ()):
        raise ConfigurationError(f"{refusal}: a serializer of its own stores it. Copy it to a plain field.")
    if not _is_exact(field.shape):
        raise ConfigurationError(
            f"{refusal}: it holds {field.shape.expected}, which an index cannot compare for equality. "
            "Use a str, int, bool, Decimal, UUID, date, enum or Literal, any of which may be None."
        )
    # A search's value meets no validator, so it has to have the field's type.
    shape = field.shape.inner if isinstance(field.shape, Lenient) else field.shape
    return SearchableField(saga, name, field.key, shape)


def _is_exact(shape: Shape) -> bool:
    """Equal floats, or one moment in two zones, are stored in too many ways to look them all up."""
    inner = unwrap(shape)
    if isinstance(inner, OneOf):
        return all(map(_is_exact, inner.members))
    plain = scalars.Text | scalars.Integer | scalars.Boolean | scalars.Exact | scalars.Guid | times.Day
    return isinstance(inner, plain) or (isinstance(inner, scalars.Choice) and float not in inner.written_as)


def _spellings(number: Decimal) -> list[str]:
    """A Decimal is stored as text with its trailing zeros, and 1.5 equals 1.50."""
    sign, digits, exponent = number.as_tuple()
    assert isinstance(exponent, int)
    significant = "".join(map(str, digits)).rstrip("0")
    highest = exponent + len(digits) - len(significant) if significant else 0
    signs = ("-" * sign,) if significant else ("", "-")
    return [
        str(Decimal(f"{minus}{significant or 0}{'0' * (highest - power)}E{power}"))
        for minus in signs
        for power in {highest, *range(-_DECIMAL_PLACES, min(highest, _DECIMAL_PLACES))}
    ]

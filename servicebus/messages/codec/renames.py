"""Finding what looks like a renamed field: a stored one that its class lacks, beside a new one."""

from typing import Any, NamedTuple

from servicebus.messages.codec import MessageCodec, StateCodec, details
from servicebus.messages.codec.parts import Part, parts_of


class Rename(NamedTuple):
    cls: str
    lacked: tuple[str, ...]
    defaulted: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"{self.cls} lacks the stored field {', '.join(map(repr, self.lacked))}, and its "
            f"{', '.join(map(repr, self.defaulted))} would take its default."
        )


def renames_in(codec: MessageCodec[Any] | StateCodec[Any], value: dict[str, Any]) -> set[Rename]:
    """The value must be one that the codec can read."""
    if isinstance(codec, StateCodec):
        value = details.without(value) | ({"correlation_id": ""} if codec._holds_key else {})
    return {rename for part in parts_of(codec, value) if (rename := _rename_in(part))}


def _rename_in(part: Part) -> Rename | None:
    record, lacked = part.record, part.unknown_keys()
    given = {
        field
        for key, item in part.value.items()
        if (field := record.field_for(key)) and (item is not None or field.shape.nullable)
    }
    defaulted = [field.name for field in record.fields if field not in given and not field.omissible]
    if lacked and defaulted and not part.is_changed_by(lacked):
        return Rename(record.cls.__name__, tuple(sorted(lacked)), tuple(defaulted))
    return None

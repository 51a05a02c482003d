"""The fields that a person wrote and a class would drop. Reading forgives them, so a typo goes unseen."""

from difflib import get_close_matches
from typing import Final

from servicebus.errors import UsageError
from servicebus.messages.codec import MessageCodec, document, message_codec
from servicebus.messages.codec.parts import parts_of
from servicebus.messages.codec.shape import fold_key, printable

_MOST_NAMED: Final = 10


class IgnoredFieldsError(UsageError):
    """Nothing was done. The same call would pass without `strict`."""


def ignored_fields(cls: type, body: bytes, *, strict: bool = False) -> str | None:
    """Give a warning that names them, or with `strict` raise it. An unreadable body raises as it would."""
    codec: MessageCodec[object] = message_codec(cls)
    codec.decode(body)
    parts = parts_of(codec, document.parse(body, "The body"))
    if not (found := [(part, key) for part in parts for key in part.ignored_keys()]):
        return None
    named = []
    for part, key in found[:_MOST_NAMED]:
        fields = {fold_key(field.name): field.name for field in part.record.fields}
        hint = "".join(f" (did you mean {fields[it]}?)" for it in get_close_matches(fold_key(key), fields, 1))
        named.append(f'"{printable(part.path + key, 100)}"{hint}')
    more = f" and {len(found) - _MOST_NAMED:,} more" if len(found) > _MOST_NAMED else ""
    warning = f"{codec.type.__name__} has no field for {', '.join(named)}{more}, and ignores what it lacks."
    if strict:
        raise IgnoredFieldsError(f"{warning} Correct the spelling, or leave it out.")
    return warning

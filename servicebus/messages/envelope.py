"""A message as a transport carries it."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from servicebus.messages import headers as h


class Envelope(msgspec.Struct, frozen=True):
    """Bytes and headers. Nothing here trusts either: they may come from any program."""

    body: bytes
    headers: Mapping[str, Any]
    content_type: str | None = "application/json"
    content_encoding: str | None = "identity"

    def text(self, name: str) -> str | None:
        """Give a header as text. Node writes some names with a lower-case first letter."""
        if type(value := self.headers.get(name)) is str:
            return value
        if value is None:
            value = self.headers.get(name[0].lower() + name[1:])
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace")
        return None if value is None else str(value)

    def count(self, name: str) -> int:
        """Give a header as a count, or zero when it is absent or is not one."""
        if name not in self.headers:
            return 0
        text = str(self.headers[name])
        return int(text) if text.isdecimal() and len(text) < 14 else 0

    @property
    def message_id(self) -> str | None:
        return self.text(h.MESSAGE_ID) or None

    @property
    def type_name(self) -> str | None:
        if h.FULL_TYPE_NAME in self.headers and (qualified := self.text(h.FULL_TYPE_NAME)):
            return qualified.partition(",")[0].strip()
        # Node's slip forwards and stream chunks name the type only in `messageType`.
        return self.text(h.TYPE_NAME) or self.text("messageType") or None

    def with_headers(self, changes: Mapping[str, Any], *, without: Collection[str] = ()) -> "Envelope":
        kept = {name: value for name, value in self.headers.items() if name not in without}
        return msgspec.structs.replace(self, headers={**kept, **changes})

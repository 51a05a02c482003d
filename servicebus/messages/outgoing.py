"""A message on its way out, in the form that a saga's record stores."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import Literal

import msgspec

from servicebus.messages import headers as h
from servicebus.messages import limits
from servicebus.messages.envelope import Envelope


class Outgoing(msgspec.Struct, kw_only=True, rename="camel", omit_defaults=True):
    """This is part of the stored format. Times are milliseconds since 1970, UTC."""

    id: str
    type: str
    body: str
    source: str
    created_at: int
    to: str | None = None
    """The queue, or None to publish."""
    headers: dict[str, str] = {}
    """These are only the headers that `envelope` does not derive."""
    kind: Literal["message", "timeout", "delayed", "command", "link", "unlink"] = "message"
    due_at: int | None = None
    """A timeout and a delayed message have this."""
    origin: str | None = None
    """On the kind `delayed`: the address of the saga whose retention it ends with."""
    ancestors: list[str] = []
    """The other types whose subscribers get a copy of a publish."""
    cause: str = ""
    """The mark of the message whose handler produced this one."""

    def size(self) -> int:
        """Estimate what it adds to a stored record, in bytes."""
        body = len(self.body) if self.body.isascii() else len(self.body.encode())
        names = len(self.type) + len(self.source) + len(self.to or "") + len("".join(self.ancestors))
        return body + names + (limits.header_size(self.headers) if self.headers else 0) + 160

    def envelope(self) -> Envelope:
        headers = {
            **self.headers,
            h.TYPE_NAME: self.type,
            h.MESSAGE_ID: self.id,
            h.TIME_SENT: wire_time(self.created_at),
            h.SOURCE: self.source,
            h.OPERATION: "Publish" if self.to is None else "Send",
            h.LANGUAGE: "Python",
        }
        if self.to is not None:
            headers[h.DESTINATION] = self.to
        if self.due_at is not None and self.kind == "message":
            headers[h.TIME_DUE] = wire_time(self.due_at)
        return Envelope(self.body.encode(), headers)

    def envelopes(self) -> list[Envelope]:
        first = self.envelope()
        if not self.ancestors:
            return [first]
        return [first, *(first.with_headers({h.PUBLISHED_AS: name}) for name in self.ancestors)]


@lru_cache(maxsize=16)
def wire_time(milliseconds: int) -> str:
    seconds, fraction = divmod(milliseconds, 1000)
    return f"{_wire_second(seconds)}.{fraction:03}Z"


@lru_cache(maxsize=16)
def _wire_second(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S")

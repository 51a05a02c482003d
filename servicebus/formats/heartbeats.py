"""Each worker keeps a row in its shared store, for operators. Times are milliseconds since 1970, UTC."""

from typing import Final

import msgspec

from servicebus.formats.record import side_type

HEARTBEATS: Final = side_type("heartbeats", "workers")
"""The data type of those rows. A key is `key_prefix` and a random id."""
MINUTE_MS: Final = 60_000
KEPT_MS: Final = 60 * MINUTE_MS
"""How far back a row's counts go, and so how long the row outlives its worker."""


def key_prefix(endpoint: str) -> str:
    return f"{endpoint}:"


class StoredStall(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: str
    name: str
    since: int
    detail: str
    key: str | None = None


class HeartbeatState(msgspec.Struct, rename="camel", omit_defaults=True):
    endpoint: str
    host: str
    pid: int
    started_at: int
    seen_at: int
    stopped: bool = False
    in_hand: int = 0
    outage: str | None = None
    minutes: list[tuple[int, int, int, int]] = []
    """The start of each minute that had any messages, and how many were handled, retried and parked."""
    stalls: list[StoredStall] = []

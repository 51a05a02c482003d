"""How large things may be. Each limit is far above real use and below what a broker or store refuses."""

from collections.abc import Mapping
from typing import Any, Final

from servicebus.errors import LimitExceededError

_MIB = 1024 * 1024

BODY_BYTES: Final = 4 * _MIB
STATE_BYTES: Final = 4 * _MIB
NESTING: Final = 64
NAME_BYTES: Final = 200
"""A queue, type or header name. AMQP allows 255, and derived queues add a suffix."""
KEY_BYTES: Final = 512
"""A saga's key or a message's id."""
EFFECTS: Final = 10_000
EFFECT_BYTES: Final = 6 * _MIB
"""All that one handler run sends. With the state, it must fit MongoDB's 16 MB document."""
LINKS: Final = 1000
STAMPED_BODY_BYTES: Final = 1 * _MIB
"""A message whose saga hears of its failure. Escaped, it must fit in the body of the notice."""
SCATTER_REQUESTS: Final = 100_000
SCATTER_BYTES: Final = 128 * _MIB
"""A scatter's requests, and again its answers. Each set is in memory at once."""
OPEN_SCATTERS: Final = 32
CUSTOM_HEADER_BYTES: Final = 32 * 1024
MESSAGE_DETAIL_BYTES: Final = 16 * 1024
STATE_DETAIL_BYTES: Final = 1 * _MIB
"""Zones and unset fields. Beyond these they are left out, since the data itself is sound."""
HEADER_BYTES: Final = 64 * 1024
PARKED_HEADER_BYTES: Final = 100 * 1024
"""What the poison queue keeps. With the failure's details, it must fit AMQP's 128 KiB frame."""


def check(what: str, size: int, limit: int, advice: str, unit: str = "bytes") -> None:
    if size > limit:
        raise LimitExceededError(f"{what} has {size:,} {unit}, and the limit is {limit:,}. {advice}")


def header_size(headers: Mapping[str, Any]) -> int:
    """Give at least the bytes that the headers take in an AMQP frame."""
    try:
        text = "".join((*headers, *headers.values()))
    except TypeError:
        return sum(_size(name, 0) + _size(value, 0) - 4 for name, value in headers.items())
    return len(text.encode(errors="surrogatepass")) + 6 * len(headers)


def _size(value: object, depth: int) -> int:
    if depth > NESTING:
        return PARKED_HEADER_BYTES + 1
    if isinstance(value, str):
        return len(value.encode(errors="surrogatepass")) + 5
    if isinstance(value, bytes):
        return len(value) + 5
    if isinstance(value, dict):
        return 5 + sum(_size(part, depth + 1) for item in value.items() for part in item)
    if isinstance(value, list | tuple):
        return 5 + sum(_size(item, depth + 1) for item in value)
    return 9

"""This module makes the blocking calls of `queues.lua`, and knows the stored form of a message."""

from collections.abc import Collection, Sequence
from importlib.resources import files
from typing import Any, Literal, NamedTuple

import msgspec
from redis import Redis, ResponseError

from servicebus.errors import MessageRefusedError, QueueNotFoundError, StoredFormatError
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.transports.deliveries import Message
from servicebus.transports.packing import pack_fields
from servicebus.transports.redis.settings import Settings

FORMAT = b"1"
LIFE_MILLISECONDS = 80_000
"""A temporary queue lives this long. Its consumer renews it when a quarter has passed."""

_POST_BYTES = 16 * 1024 * 1024
_LOWEST_BULK_LIMIT = 1024 * 1024
_SOURCE = files(__package__).joinpath("queues.lua").read_text(encoding="utf-8")


class _Stored(msgspec.Struct, array_like=True):
    """This is the array that `pack` writes."""

    headers: dict[str, Any]
    content_type: str | None
    content_encoding: str | None
    published: bool
    body: bytes


_stored = msgspec.msgpack.Decoder(_Stored)


class Declaration(NamedTuple):
    queue: str
    subscriptions: frozenset[str] = frozenset()
    temporary: bool = False


class Post(NamedTuple):
    kind: Literal["queue", "type"]
    name: bytes
    delay_ms: int
    message: bytes


class Turn(NamedTuple):
    """A turn carries all that a consumer has to say and ask. It also renews the lease."""

    queue: str
    holder: str
    last: str
    """This names the last turn that was answered, or is "" if the consumer holds nothing."""
    this: str
    room: int
    leaving: bool
    acks: Sequence[bytes]
    unseen: Sequence[bytes]
    """These go back as if they had never been claimed."""


class Claimed(NamedTuple):
    messages: list[Message]
    more_in: float
    """After this many seconds there may be more, without the bell ringing."""


class OutOfStep(NamedTuple):
    """The turn was not taken, because the server knows of another last turn."""

    held: set[bytes]


def pack(envelope: Envelope, *, published: bool) -> bytes:
    return pack_fields(envelope, published, envelope.body)


def unpack(message_id: bytes, redelivered: int, packed: bytes) -> Message:
    try:
        found = _stored.decode(packed)
        envelope = Envelope(found.body, found.headers, found.content_type, found.content_encoding)
    except (TypeError, ValueError, RecursionError, msgspec.DecodeError) as error:
        # It goes to the poison queue, whole, and does not block the messages behind it.
        reason = f"its entry in Redis is {f'damaged ({error})' if packed else 'missing'}"
        return Message(message_id, Envelope(packed, {h.UNREADABLE: reason}), False, bool(redelivered))
    return Message(message_id, envelope, found.published, bool(redelivered))


def _refusal(post: Post, key: bytes) -> MessageRefusedError:
    if not key:
        return QueueNotFoundError.of(post.name.decode())
    return MessageRefusedError(
        f"The Redis key {key.decode(errors='replace')!r} holds a value of the wrong type, which servicebus "
        "did not write. Rename or delete it."
    )


def bell_of(queue: str) -> str:
    return f"servicebus:bell:{queue}"


class Queues:
    def __init__(self, client: Redis, settings: Settings) -> None:
        self.client = client
        self.settings = settings
        self._lease_ms = round(settings.lease * 1000)
        self._last_chance_ms = self._lease_ms * 2 // 5
        # A full server refuses new messages before it writes any, and still lets consumers make room.
        self._add = client.register_script(f"#!lua flags=no-cluster\n{_SOURCE}")
        self._script = client.register_script(f"#!lua flags=no-cluster,allow-oom\n{_SOURCE}")

    def hang_up(self) -> None:
        """Close the idle sockets. After a failover they lead to the wrong server."""
        self.client.connection_pool.disconnect(inuse_connections=False)

    def check_format(self) -> None:
        if (found := self._run("format")) not in (None, FORMAT):
            raise StoredFormatError(
                f"The queues in Redis at {self.settings.where} have format "
                f"{found.decode(errors='replace')!r}, and this release knows only {FORMAT.decode()}. "
                "Upgrade servicebus."
            )

    def declare(self, declarations: Collection[Declaration]) -> None:
        for queue, subscriptions, temporary in declarations:
            life = LIFE_MILLISECONDS if temporary else 0
            self._run("declare", FORMAT, queue, life, len(subscriptions), *subscriptions)

    def unsubscribe(self, queue: str, type_name: str) -> bool:
        if (removed := self._run("unsubscribe", queue, type_name)) is None:
            raise QueueNotFoundError.of(queue)
        return bool(removed)

    def remove(self, queue: str) -> None:
        self._run("remove", queue)

    def post(self, posts: Sequence[Post]) -> list[Exception | None]:
        verdicts = [self._too_large(post) for post in posts]
        sendable = [index for index, verdict in enumerate(verdicts) if verdict is None]
        start = size = 0
        for end, index in enumerate(sendable, 1):
            size += len(posts[index].message)
            if size >= _POST_BYTES or end == len(sendable):
                batch = sendable[start:end]
                fields = [field for each in batch for field in posts[each]]
                for position, key in self._add(args=["post", len(batch), *fields]):
                    verdicts[batch[position]] = _refusal(posts[batch[position]], key)
                start, size = end, 0
        return verdicts

    def _too_large(self, post: Post) -> Exception | None:
        """The server would hang up on it. GETBIT has the same limit, and works where CONFIG is hidden."""
        if (size := len(post.message)) > _LOWEST_BULK_LIMIT:
            try:
                self.client.getbit("servicebus:format", size * 8 - 1)
            except ResponseError as error:
                if "out of range" in str(error):
                    return MessageRefusedError(
                        f"A message of {size} bytes is too large for Redis at {self.settings.where}. "
                        "Send less, or raise the server's proto-max-bulk-len."
                    )
        return None

    def take_turn(self, turn: Turn) -> Claimed | OutOfStep:
        answer = self._run(
            *("turn", turn.queue, turn.holder, turn.last, turn.this),
            *(self._lease_ms, self._last_chance_ms, LIFE_MILLISECONDS, turn.room, int(turn.leaving)),
            *(len(turn.acks), *turn.acks, len(turn.unseen), *turn.unseen),
        )
        match answer:
            case [b"done", rows, more_in_ms]:
                return Claimed([unpack(*row) for row in rows], more_in_ms / 1000)
            case [b"out of step", held]:
                return OutOfStep(set(held))
        raise QueueNotFoundError.of(turn.queue)

    def survey(self, queue: str) -> tuple[int, bytes]:
        """The result is how many messages are waiting, and the id of the last."""
        if (answer := self._run("survey", queue, self._last_chance_ms)) is None:
            raise QueueNotFoundError.of(queue)
        return answer[0], answer[1]

    def browse(self, queue: str, after: bytes, last: bytes, limit: int) -> list[Message]:
        return [unpack(*row) for row in self._run("browse", queue, after, last, limit)]

    def discard(self, queue: str, ids: Sequence[bytes]) -> None:
        self._run("discard", queue, len(ids), *ids)

    def claim_turn(self, queue: str, *, holder: str, milliseconds: int, new: bool) -> bool:
        return bool(self._run("claim_turn", queue, holder, milliseconds, int(new)))

    def _run(self, *arguments: Any) -> Any:
        return self._script(args=arguments)

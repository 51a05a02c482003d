"""One round trip, and one commit, does all of a connection's sends, acknowledgements and claims.

Whatever is asked for during a round trip shares the next. A message for a queue that the same connection
consumes is claimed in the round trip that sends it.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Final, NamedTuple

import msgspec

from servicebus.drivers.batching import resolve
from servicebus.drivers.postgres.statements import Row, to_json
from servicebus.errors import BrokerUnavailableError, MessageRefusedError, QueueNotFoundError, UsageError
from servicebus.transports.postgres.bell import Bell
from servicebus.transports.postgres.consumer import PostgresConsumer, Request
from servicebus.transports.postgres.tables import Tables

_MOST_SENDS: Final = 1000
_MOST_BYTES: Final = 16 * 1024 * 1024
_OUTAGE_PAUSE: Final = 0.5
_REFUSED: Final = 0
"""In an answer, this stands in place of a consumer's id."""

_SEND: Final = f"""
    SELECT {_REFUSED}::bigint, place::bigint, NULL::bigint, false, false, NULL::bytea, NULL::bytea
    FROM servicebus_send(%s, %s::jsonb, %b) AS place"""
_CONSUME: Final = "SELECT * FROM servicebus_consume(%s, %s::jsonb)"
# A claim that a crash undoes only brings its message again, so it does not wait for the disk by itself.
_CLAIM_ONLY: Final = f"{_CONSUME}, set_config('synchronous_commit', 'off', true)"


class Post(NamedTuple):
    name: str
    """It names a queue, or the type that is published."""
    published: bool
    delay: int
    properties: bytes
    body: bytes
    confirm: asyncio.Future[None]


class _Send(msgspec.Struct):
    """This is one record of the argument of `servicebus_send`. Its bytes are packed with the others'."""

    place: int
    name: str
    published: bool
    delay: int
    at: int
    head: int
    size: int


class Exchange:
    def __init__(self, tables: Tables, bell: Bell) -> None:
        self.consumers: list[PostgresConsumer] = []
        self.listening = False
        """Whether `hear` is told of other connections' sends. If not, the consumers poll."""
        self.relays: dict[str, Callable[[], None]] = {}
        """These wake the pumps of outbox rows, by their timer queue."""
        self.closed = False
        self._tables = tables
        self._bell = bell
        self._posts: deque[Post] = deque()
        self._news = asyncio.Event()
        self.wake = self._news.set

    def post(self, post: Post) -> None:
        if self.closed:
            raise UsageError("This connection is closed. Send inside its `async with` block.")
        self._posts.append(post)
        self.wake()

    def hear(self, queues: Collection[str] | None) -> None:
        """Have the consumers of these queues look, or all of them."""
        for consumer in self.consumers:
            if queues is None or consumer.queue in queues:
                consumer.expect()
        for name in self.relays.keys() & (queues or ()):
            self.relays[name]()

    def close(self) -> None:
        self.closed = True
        self.wake()

    async def run(self) -> None:
        """It ends once it is closed and each send has its answer."""
        loop, posts = asyncio.get_running_loop(), list[Post]()
        failure: Exception = UsageError("This connection is closed. Use it inside its `async with` block.")
        try:
            while self._posts or not self.closed:
                self._news.clear()
                self.consumers = [consumer for consumer in self.consumers if not consumer.left.is_set()]
                needed_at = min((consumer.needed_at for consumer in self.consumers), default=None)
                if self._posts or (needed_at is not None and needed_at <= loop.time()):
                    await self._round_trip(posts := self._next_posts())
                    continue
                alarm = None if needed_at is None else loop.call_at(needed_at, self.wake)
                await self._news.wait()
                if alarm is not None:
                    alarm.cancel()
        except Exception as error:
            failure = error
            raise
        finally:
            self.closed = True
            resolve((post.confirm, failure) for post in (*posts, *self._posts))
            # Once they are off the list their leases are not renewed, so their messages return.
            ended, self.consumers = self.consumers, []
            for consumer in ended:
                consumer.end(None if consumer.left.is_set() else failure)

    def _next_posts(self) -> list[Post]:
        posts: list[Post] = []
        size = 0
        while self._posts and len(posts) < _MOST_SENDS and size < _MOST_BYTES:
            posts.append(post := self._posts.popleft())
            size += len(post.body) + len(post.properties)
        return posts

    async def _round_trip(self, posts: Sequence[Post]) -> None:
        began = asyncio.get_running_loop().time()
        self.hear(_queues_of(posts))
        # One that is nearly due comes along, so that idle consumers share their polls.
        soon = began + (0 if posts else 0.1)
        asked = {
            consumer: consumer.request(began) for consumer in self.consumers if consumer.needed_at <= soon
        }
        try:
            answers = await self._ask(posts, list(asked.values()))
        except (BrokerUnavailableError, MessageRefusedError) as error:
            if isinstance(error, MessageRefusedError) and posts:
                for consumer in asked:
                    consumer.ask_again()
                await self._send_each_alone(posts)
                return
            for consumer, request in asked.items():
                consumer.failed(request, error)
            # Those behind would each wait out a deadline of their own.
            resolve((post.confirm, error) for post in (*posts, *self._posts))
            self._posts.clear()
            await self._pause_after_outage()
        else:
            self._confirm(posts, answers[_REFUSED])
            for consumer, request in asked.items():
                consumer.answered(request, answers[request.id], began, listening=self.listening)

    async def _ask(self, posts: Sequence[Post], requests: Sequence[Request]) -> dict[int, list[Row]]:
        statements, parameters, path = [], list[object](), self._tables.search_path
        if posts:
            statements.append(_SEND)
            parameters += [path, *_packed(posts)]
        if requests:
            only_claims = not posts and not any(request.acks for request in requests)
            statements.append(_CLAIM_ONLY if only_claims else _CONSUME)
            parameters += [path, to_json(requests)]
        answers = defaultdict(list)
        for row in await self._tables.run(" UNION ALL ".join(statements), parameters):
            answers[row[0]].append(row[:7])
        return answers

    def _confirm(self, posts: Sequence[Post], refused: Iterable[Row]) -> None:
        resolve((posts[place].confirm, QueueNotFoundError.of(posts[place].name)) for _, place, *_ in refused)
        resolve((post.confirm, None) for post in posts)
        if posts:
            self._bell.ring(_queues_of(posts))

    async def _send_each_alone(self, posts: Sequence[Post]) -> None:
        """A user's constraint or trigger refuses one of them, and the others should not share its fate."""
        for place, post in enumerate(posts):
            try:
                self._confirm([post], (await self._ask([post], []))[_REFUSED])
            except MessageRefusedError as error:
                resolve([(post.confirm, error)])
            except BrokerUnavailableError as error:
                resolve((it.confirm, error) for it in posts[place:])
                return

    async def _pause_after_outage(self) -> None:
        """A new send ends the pause, since its sender has paused already."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_OUTAGE_PAUSE):
                while not self._posts and not self.closed:
                    self._news.clear()
                    await self._news.wait()


def _queues_of(posts: Sequence[Post]) -> set[str] | None:
    """Only the server knows which queues a publish reaches, so that gives None."""
    return None if any(post.published for post in posts) else {post.name for post in posts}


def _packed(posts: Sequence[Post]) -> tuple[str, bytes]:
    sends, parts, at = [], list[bytes](), 1
    for place, (name, published, delay, properties, body, _) in enumerate(posts):
        sends.append(_Send(place, name, published, delay, at, len(properties), len(body)))
        parts += (properties, body)
        at += len(properties) + len(body)
    return to_json(sends), b"".join(parts)

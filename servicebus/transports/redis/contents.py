"""This module reads and adds all of a queue, for `servicebus migrate`. The script's reads would tidy up."""

import heapq
from collections.abc import AsyncGenerator, Collection, Sequence
from functools import partial
from typing import Any

from redis import ResponseError

from servicebus.ports.contents import Queued, due_in
from servicebus.transports.contents import WINDOW, PackedContents
from servicebus.transports.deliveries import PAGE_SIZE
from servicebus.transports.packing import delay_milliseconds
from servicebus.transports.redis.bell import count_consumers
from servicebus.transports.redis.call_thread import CallThread
from servicebus.transports.redis.queues import Declaration, Post, Queues, pack, unpack


class Contents(PackedContents):
    def __init__(self, thread: CallThread) -> None:
        self._call = partial(thread.call, starting=True)

    async def identity(self) -> object:
        return await self._call(_identity)

    async def consumers(self, queue: str) -> int | None:
        return await self._call(partial(_consumers, queue=queue))

    async def subscriptions(self, queue: str) -> set[str]:
        found: Any = await self._call(lambda it: it.client.smembers(f"servicebus:subscriptions:{queue}"))
        return {name.decode() for name in found}

    async def read(self, queue: str, types: Collection[str] = ()) -> AsyncGenerator[Queued, None]:
        after = 0
        while ids := await self._call(partial(_ids, queue=queue, after=after)):
            for start in range(0, len(ids), PAGE_SIZE):
                for message in await self._call(
                    partial(_page, queue=queue, ids=ids[start : start + PAGE_SIZE])
                ):
                    yield message
            after = ids[-1]

    async def declare(self, queue: str, *, types: Collection[str] = (), parked: bool = False) -> None:
        await self._call(lambda queues: queues.declare([Declaration(queue, frozenset(types))]))

    async def append(self, queue: str, messages: Sequence[Queued], *, parked: bool) -> None:
        posts = [
            Post(
                "queue",
                queue.encode(),
                delay_milliseconds(it.delay),
                pack(it.envelope, published=it.published),
            )
            for it in messages
        ]
        for refusal in await self._call(lambda queues: queues.post(posts)):
            if refusal is not None:
                raise refusal


def _identity(queues: Queues) -> object:
    client: Any = queues.client
    try:
        run = client.info("server").get("run_id")
    except ResponseError:  # This login may not ask.
        return None
    return run and (run, queues.settings.database)


def _consumers(queues: Queues, queue: str) -> int | None:
    client: Any = queues.client
    if client.zscore("servicebus:queues", queue) is None:
        return None
    # A worker that is reconnecting does not listen, and still has its lease.
    leases: int = client.zcount(f"servicebus:leases:{queue}", _now(client), "+inf")
    listening = count_consumers(queues, queue)
    return max(leases, 1 if listening is None else listening)


def _now(client: Any) -> int:
    seconds, microseconds = client.time()
    return int(seconds * 1000 + microseconds // 1000)


def _ids(queues: Queues, queue: str, after: int) -> list[int]:
    """Give the next ids in order. Only the ready messages are sorted by theirs."""
    client: Any = queues.client
    # Counting a queue moves held and delayed messages among the ready, so those are read last.
    holders = client.zrange(f"servicebus:leases:{queue}", 0, -1)
    held = [int(id) for holder in holders for id in client.smembers(b"servicebus:held:" + holder)]
    scan = (int(id) for id, _ in client.zscan_iter(f"servicebus:delayed:{queue}", count=2000))
    delayed = heapq.nsmallest(WINDOW, (id for id in scan if id > after))
    ready = client.zrangebyscore(f"servicebus:ready:{queue}", f"({after}", "+inf", 0, WINDOW)
    first = heapq.nsmallest(WINDOW, (id for id in (*held, *delayed, *map(int, ready)) if id > after))
    return list(dict.fromkeys(first))


def _page(queues: Queues, queue: str, ids: Sequence[int]) -> list[Queued]:
    client: Any = queues.client
    names = [b"%d" % id for id in ids]
    now = _now(client)
    stored = client.hmget(f"servicebus:messages:{queue}", names)
    dues = client.zmscore(f"servicebus:delayed:{queue}", names)
    messages = (unpack(name, False, packed or b"") for name, packed in zip(names, stored, strict=True))
    return [
        Queued(it.envelope, it.published, due_in((due or 0) - now))
        for it, due in zip(messages, dues, strict=True)
    ]

"""A worker is killed, and another starts, while Redis is at its maxmemory."""

import asyncio
import sys
from dataclasses import dataclass

from servicebus import Bus
from servicebus.stores import InMemorySagaStore
from servicebus.transports import RedisTransport
from tests.waiting import eventually

HUNG_WORKER = """
import asyncio, sys
from dataclasses import dataclass
from servicebus import Bus
from servicebus.transports import RedisTransport

@dataclass
class Job:
    number: int

bus = Bus("jobs", transport=RedisTransport(sys.argv[1], lease=1))

@bus.handler
async def work(job: Job, context):
    print(flush=True)
    await asyncio.sleep(60)

async def main():
    async with bus.consuming():
        await asyncio.sleep(60)

asyncio.run(main())
"""


@dataclass
class Job:
    number: int


async def test_the_queue_drains(redis_server):
    done = set()
    bus = Bus("jobs", transport=RedisTransport(redis_server.url, lease=1), store=InMemorySagaStore())

    @bus.handler
    async def work(job: Job, context):
        done.add(job.number)

    async with RedisTransport(redis_server.url).connect() as connection:
        await connection.declare("jobs")
    async with Bus("shop", transport=RedisTransport(redis_server.url)) as shop:
        await asyncio.gather(*(shop.send(Job(number), to="jobs") for number in range(300)))
    worker = await asyncio.create_subprocess_exec(
        sys.executable, "-c", HUNG_WORKER, redis_server.url, stdout=asyncio.subprocess.PIPE
    )
    try:
        await worker.stdout.readexactly(50)
        redis_server.client.config_set("maxmemory", 1)
    finally:
        worker.kill()
        await worker.communicate()
    redis_server.client.script_flush()
    assert redis_server.client.keys("servicebus:messages:*")

    async with bus.consuming():
        await eventually(lambda: not redis_server.client.keys("servicebus:messages:*"))

    assert done == set(range(300))

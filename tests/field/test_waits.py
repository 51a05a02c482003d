"""A web process, which runs no worker, starts sagas and waits for them on each store."""

import asyncio

from tests.core.counting import Open, counter


async def test_requests_get_their_own_results_from_another_workers_sagas(store_site):
    async def hook(message, data, context):
        data.count = int(message.key)
        context.mark_complete()

    async def request(key):
        await web.send(Open(str(key)), to="counting")
        return (await web.wait(tally, key)).count

    web, worker = store_site.bus(tally := counter()), store_site.bus(counter(hook=hook))
    async with web:
        requests = asyncio.gather(*map(request, range(40)))
        async with worker.consuming():
            assert await requests == list(range(40))

import asyncio
import os
import signal

import pytest

from tests.hosting.project import project_in
from tests.schedules import ticking
from tests.waiting import eventually
from tests.workers.stack import Stack

pytestmark = pytest.mark.slow


async def test_300_ticks_are_applied_as_300_while_three_workers_are_killed(tmp_path, postgres_url):
    transport = f"{postgres_url}{'&' if '?' in postgres_url else '?'}lease=2"
    with project_in(tmp_path) as project:
        async with Stack(project, transport, postgres_url, ticking) as stack:
            service = await stack.start(workers=3)
            first = min((await stack.tally("ticks")).ticks)
            killed = set()

            def running():
                return [it["pid"] for it in service.workers() if it["state"] == "ready"]

            for reached in (30, 70, 110, 150, 190, 230):
                await stack.tally("ticks", lambda data, reached=reached: len(data.ticks) >= reached)
                pid = min(await eventually(lambda: set(running()) - killed))
                os.kill(pid, signal.SIGKILL)
                killed.add(pid)

            expected = [first + n * ticking.EVERY for n in range(300)]
            await stack.tally("ticks", lambda data: set(data.ticks) >= set(expected))
            assert await asyncio.to_thread(service.stop) == 0

            ticks = (await stack.tally("ticks")).ticks
            assert sorted(at for at in ticks if first <= at <= expected[-1]) == expected
            assert await stack.poisoned() == []

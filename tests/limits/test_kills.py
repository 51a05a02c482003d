import asyncio
import os
import signal

import pytest

from servicebus import Bus
from tests.hosting.project import COMMAND, project_in
from tests.limits.app import Charge, account
from tests.samples.test_travel import ROOT
from tests.servers.programs import free_port
from tests.waiting import eventually


@pytest.mark.slow
async def test_a_backlog_and_its_places_outlive_the_workers_that_held_them(postgres_url, tmp_path):
    bus, port = Bus("billing", transport=postgres_url), free_port()
    bus.include(account)

    async def charges():
        return [getattr(await bus.find(account, f"a{n}"), "charges", 0) for n in range(100)]

    with project_in(tmp_path) as project:
        project.env.update(SERVICEBUS_TRANSPORT=postgres_url, PYTHONPATH=str(ROOT))
        command = ["run", "tests.limits.app:bus", "--workers=3", f"--health-port={port}"]
        service = project.launch([*COMMAND, *command], port)
        await asyncio.to_thread(service.wait_ready)
        async with bus, bus.transport.connect() as connection:
            await asyncio.gather(*(bus.send(Charge(f"a{n % 100}", n)) for n in range(300)))
            await eventually(lambda: len(list(tmp_path.glob("hung-*"))) == 2, within=60)

            project.touch("released")
            for pid in service.pids():
                os.kill(pid, signal.SIGKILL)

            async def all_charged():
                return sum(await charges()) >= 300

            await eventually(all_charged, within=90)
            assert (await charges(), await connection.depth("errors")) == ([3] * 100, 0)
        assert await asyncio.to_thread(service.stop) == 0

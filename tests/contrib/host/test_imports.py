import subprocess
import sys

SCRIPT = """
import asyncio, sys
from dataclasses import dataclass
import servicebus, servicebus.testing, servicebus.hosting.worker

@dataclass
class Job: ...

bus = servicebus.Bus("jobs", transport="memory://", store="memory://")

@bus.handler
def refuse(message: Job, context):
    raise servicebus.TerminalError("no")

async def main():
    async with servicebus.testing.Harness(bus, raise_errors=False) as harness:
        await harness.deliver(Job())
        assert harness.poisoned

asyncio.run(main())
bus.blocking().send(Job())
print(*{name.partition(".")[0] for name in sys.modules})
"""


def test_importing_and_using_the_bus_imports_no_framework():
    imported = set(subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split())

    assert "servicebus" in imported
    assert not imported & {"django", "sqlalchemy", "fastapi", "pydantic", "gevent", "sentry_sdk"}

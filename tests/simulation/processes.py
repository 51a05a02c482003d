"""A worker process: the real engine, and what can befall it."""

import asyncio
import contextvars
from random import Random

from servicebus.endpoint.adapters import Adapters
from servicebus.endpoint.session import connect
from servicebus.endpoint.worker import work
from servicebus.engine.storage import Storage
from servicebus.errors import UnavailableError
from tests.simulation.broker import Transport
from tests.simulation.ledger import Check
from tests.simulation.loop import PROCESS
from tests.simulation.stores import FourMethodStore, FullStore, Timeouts


class WorkerProcess:
    def __init__(self, world, registry):
        self.name = f"{registry.name}#{len(world.processes)}"
        self.dead = self.frozen = False
        self.runs_at_last_freeze = 0
        self.thawed_at = self.session = None
        self.consumers = []
        self.withheld = []
        self._world = world
        self.registry = registry
        self._stop = asyncio.Event()
        self._light_fuse()
        world.processes.append(self)
        context = contextvars.Context()
        context.run(PROCESS.set, self)
        world.loop.create_task(self._main(), context=context)

    def admit(self, step):
        """Asked before every step, so a mishap can come at any await. A dead process takes no more."""
        if self._world.over:
            return True
        if self._world.stormy and not (self.dead or self.frozen):
            self._fuse -= 1
            if self._fuse < 0:
                self._light_fuse()
                self._world.random.choices([self._kill, self._freeze, self._ask_to_stop], [6, 3, 1])[0]()
        if self.dead or self.frozen:
            self.withheld.append(step)
            return False
        return True

    async def _main(self):
        world, registry = self._world, self.registry
        store = (FourMethodStore if world.settings.four_methods else FullStore)(world)
        timeouts = Timeouts(world)
        storages = {saga.name: Storage.of(saga, registry.name, store, timeouts) for saga in registry.sagas}
        adapters = Adapters(Transport(world), storages, (), world.loop, lambda: Random(world.random.random()))
        try:
            async with connect(registry, adapters) as self.session, work(self.session):
                await self._stop.wait()
            world.ledger.note("clean stop", self.name)
        except UnavailableError:
            world.ledger.note("failed start", self.name)
        except Exception as error:
            world.ledger.require(False, Check.NO_ERRORS, f"{self.name} raised {error!r}")
        self._exit()

    def _light_fuse(self):
        self._fuse = self._world.random.expovariate(1 / self._world.settings.steps_between_mishaps)

    def _kill(self):
        self._world.ledger.note("crash", self.name)
        self._exit()

    def _exit(self):
        world = self._world
        self.dead = True
        world.loop.outside(world.to_broker.latency(), self.drop_connection)
        world.loop.outside(world.random.uniform(0.1, 2), WorkerProcess, world, self.registry)

    def _ask_to_stop(self):
        self._stop.set()

    def _freeze(self):
        world = self._world
        self.frozen, self.runs_at_last_freeze = True, len(world.ledger.runs)
        seconds = world.random.choice([0.5, 3, 10, 45]) * world.random.random()
        world.ledger.note("freeze", f"{self.name} for {seconds:.1f} s")
        # Its missed heartbeats give its messages to the others.
        world.loop.outside(seconds * world.random.random(), self.drop_connection)
        world.loop.outside(seconds, self.thaw)

    def thaw(self):
        self.frozen, self.thawed_at = False, self._world.loop.now()
        steps, self.withheld = self.withheld, []
        self._world.loop.resume(steps)

    def drop_connection(self):
        for consumer in self.consumers:
            consumer.drop()

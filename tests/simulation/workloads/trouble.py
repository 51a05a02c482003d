"""The tally beside a hung saga, a hung handler, a flood and a full queue, which all outlast the faults."""

import asyncio
from dataclasses import dataclass, replace

from servicebus.messages import headers as h
from tests.simulation.broker import input_of
from tests.simulation.ledger import Check
from tests.simulation.progress import Progress
from tests.simulation.workloads.tally import Add, Tally

_HUNG = "hung"
_LATE = "after"
"""The ids of the backlog that is sent after the last fault begin with this."""


@dataclass
class Hold:
    """Its saga's handler hangs."""

    key: str


@dataclass
class Wait:
    """Its plain handler hangs."""


@dataclass
class Ping: ...


@dataclass
class Report:
    """Its saga sends to the full queue."""

    key: str


@dataclass
class Filing:
    stamp: str
    about: str


class Trouble(Tally):
    situations = frozenset(
        {
            "saga hangs",
            "handler hangs",
            "flood",
            "refused by a full queue",
            "backlog came back",
            "healthy work ended beside the trouble",
        }
    )

    @classmethod
    def suited(cls, settings):
        """A backlog must outnumber all the slots, and each of its messages goes round and round."""
        return replace(settings, workers=min(settings.workers, 3), concurrency=min(settings.concurrency, 16))

    def __init__(self, world):
        super().__init__(world)
        self._hanging = world.random.choice([[Hold(_HUNG)], [Wait()], [Hold(_HUNG), Wait()]])
        self._over = asyncio.Event()
        self._progress = None
        self._plain = []
        """The inputs that plain handlers must get in the end."""
        world.broker.full.add("archive")

    def process(self):
        process = super().process()
        process.starts_with(self.hold)
        process.starts_with(self.report)
        return process

    def buses(self):
        (tally, workers), desk = super().buses()
        tally.handler(self.wait)
        tally.handler(self.ping)
        archive = self.bus("archive")
        archive.handler(self.file)
        return [(tally, workers), desk, (archive, 1)]

    def traffic(self):
        yield from super().traffic()
        random, seconds = self.world.random, self.settings.traffic_seconds
        # The saga has a past when it hangs: effects to clear, a reply on its way and a timeout.
        hangs_at = random.uniform(seconds / 2, seconds)
        yield hangs_at - 2 * random.random(), *self._expected("past", Add(_HUNG, True, "soon", 2))
        for message in self._backlog("before"):
            yield hangs_at, *message
        floods_at = random.uniform(0, seconds)
        self.ledger.note("flood", f"at {floods_at:.1f} s")
        for number in range(self._more_than_the_slots()):
            yield floods_at, *self._expected(f"flood{number}", Add("k0"))
        for number in range(3):
            report = Report(f"k{random.randrange(self.settings.keys)}")
            yield random.uniform(seconds / 2, seconds), *self._expected(f"report{number}", report)

    def calm(self):
        if self._over.is_set() or any(process.frozen for process in self.world.processes):
            return
        if self._progress is None:
            self._send_canaries_behind_a_backlog()
        elif self._progress.look():
            self.ledger.note("healthy work ended beside the trouble")
            self.world.broker.full.clear()
            self._over.set()

    def debts(self):
        if not self._over.is_set():
            yield Check.PROGRESS, "the healthy work has not ended"
        for input in self._plain:
            if not self.ledger.ever_applied(None, input):
                yield Check.NOT_LOST, f"{input} was never handled"

    def delivered(self, envelope, registry):
        if envelope.type_name in ("Hold", "Wait"):
            spent = envelope.count(h.RETRY_COUNT)
            self.ledger.require(not spent, Check.WAITING_IS_FREE, f"{input_of(envelope)} spent an attempt")

    def parked(self, message):
        # Crashes may park a message that was in hand at each of them, but the late backlog meets none.
        if message.type_name in ("Hold", "Wait"):
            crashed = message.error_type.endswith("WorkerCrashError") and _LATE not in message.message_id
            detail = f"{input_of(message.envelope)} was parked: {message.reason}"
            self.ledger.require(crashed, Check.WAITING_IS_FREE, detail)

    async def hold(self, message: Hold, data, context):
        run = self._begin(f"Hold {context.message_id}", data, context)
        await self._hang("saga hangs", run)

    async def wait(self, message: Wait, context):
        await self._hang("handler hangs", self.ledger.begin(None, f"Wait {context.message_id}", context.now))

    async def ping(self, message: Ping, context):
        await self._end(self.ledger.begin(None, f"Ping {context.message_id}", context.now))

    async def report(self, message: Report, data, context):
        run = self._begin(f"Report {context.message_id}", data, context)
        context.send(Filing(run.sends("filing"), run.input), to="archive")
        await self._end(run)

    async def file(self, message: Filing, context):
        await self._end(self.ledger.begin(None, f"Filing {message.about}", context.now))

    async def _hang(self, situation, run):
        """It never fails, so no attempt of its message may be spent."""
        if not self._over.is_set():
            self.ledger.note(situation, run.input)
            await self._over.wait()
        else:
            self.ledger.note("backlog came back", run.input)
        self.ledger.finish(run)

    def _send_canaries_behind_a_backlog(self):
        world = self.world
        self._progress = Progress(world, "tally", _HUNG)
        for message in self._backlog(_LATE):
            world.send(*message)
        for key, canary in (("canary", Add("canary")), (None, Ping())):
            self._progress.watch(key, f"{type(canary).__name__} canary")
            world.send("tally", "canary", canary)

    def _backlog(self, name):
        for message in self._hanging:
            for number in range(self._more_than_the_slots()):
                yield self._expected(f"{name}{number}", message)

    def _more_than_the_slots(self):
        return self.settings.workers * (self.settings.concurrency * 5 // 4 + 1) + 1

    def _expected(self, message_id, message):
        input = f"{type(message).__name__} {message_id}"
        if isinstance(message, Wait):
            self._plain.append(input)
        else:
            self.ledger.expect(message.key, input)
        if isinstance(message, Report):
            self._plain.append(f"Filing {input}")
        return "tally", message_id, message

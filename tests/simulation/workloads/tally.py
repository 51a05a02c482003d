"""A `Process` that does all that one can, and a plain handler that answers it."""

import asyncio
from dataclasses import dataclass, field
from datetime import timedelta

from servicebus import Process, ProcessData, TerminalError
from tests.simulation.broker import input_of
from tests.simulation.workloads.base import Workload


@dataclass
class Add:
    """Starts the saga if need be, so it is never skipped."""

    key: str
    asks: bool = False
    alarm: str | None = None
    seconds: float | None = None
    """None cancels the alarm."""
    doomed: bool = False


@dataclass
class Close:
    key: str


@dataclass
class Changed:
    stamp: str


@dataclass
class Question:
    stamp: str
    about: str


@dataclass
class Answer:
    stamp: str
    about: str


@dataclass
class Alarm:
    stamp: str
    closes: bool


@dataclass
class TallyData(ProcessData):
    history: list[int] = field(default_factory=list)


class Tally(Workload):
    situations = frozenset(
        {
            "key reused",
            "expiry stopped by the token",
            "one id under two types",
            "handler failure",
            "plain handler run again",
            "reply applied",
            "timeout fired",
            "timeout replaced",
            "timeout cancelled",
        }
    )

    def process(self):
        process = Process("Tally", TallyData, correlate_by="key", keep_completed=self.settings.keep_completed)
        process.starts_with(self.add)
        process.handles(self.close, after_complete=True)
        process.on_reply(self.answered)
        process.on_timeout(self.alarmed)
        return process

    def buses(self):
        tally, desk = self.bus("tally"), self.bus("desk")
        tally.include(self.process())
        desk.handler(self.answer)
        return [(tally, self.settings.workers), (desk, 2)]

    def traffic(self):
        random = self.world.random
        for burst in range(20):
            key = f"k{random.randrange(self.settings.keys)}"
            moment = random.uniform(0, self.settings.traffic_seconds)
            for place in range(random.randint(1, 4)):
                moment += random.choice([0, 0, random.random() / 4])
                message_id, messages = f"m{burst}.{place}", [self._an_add(key)]
                if random.random() < 0.3:
                    messages = random.choice([[Close(key)], [*messages, Close(key)]])
                if len(messages) > 1:
                    self.ledger.note("one id under two types", message_id)
                for message in messages:
                    self.ledger.expect(key, f"{type(message).__name__} {message_id}")
                    yield moment, "tally", message_id, message

    def reuse(self, key, message_id):
        self.ledger.expect(key, f"Add {message_id}")
        return "tally", self._an_add(key)

    def excuses(self, parked):
        orphan = parked.type_name == "Close" and parked.error_type.endswith("SagaNotFoundError")
        if not (orphan or parked.reason.endswith("This one always fails.")):
            return False
        self.ledger.note("parked without a saga" if orphan else "parked by its handler", parked.message_id)
        self.ledger.excuse(input_of(parked.envelope))
        return True

    async def add(self, message: Add, data, context):
        run = self._begin(f"Add {context.message_id}", data, context)
        if message.asks:
            context.send(Question(run.sends("question"), f"{run.key} {run.input}"), to="desk")
            run.awaits(f"Answer {run.key} {run.input}")
        if message.alarm and message.seconds is None:
            run.cancels_timeout(message.alarm)
            context.cancel_timeout(message.alarm)
        elif message.alarm:
            after = timedelta(seconds=message.seconds)
            alarm = Alarm(run.requests_timeout(message.alarm, context.now + after), message.alarm == "last")
            context.request_timeout(alarm, after=after, name=message.alarm)
        if message.doomed:
            raise TerminalError("This one always fails.")
        await self._end(run)

    async def close(self, message: Close, data, context):
        run = self._begin(f"Close {context.message_id}", data, context, completes=True)
        await self._end(run)

    async def answered(self, message: Answer, data, context):
        await self._end(self._begin(f"Answer {message.about}", data, context))

    async def alarmed(self, message: Alarm, data, context):
        flags = {"fired": message.stamp, "completes": message.closes}
        await self._end(self._begin(f"Alarm {message.stamp}", data, context, **flags))

    async def answer(self, message: Question, context):
        run = self.ledger.begin(None, f"Question {message.about}", context.now)
        context.reply(Answer(run.sends("answer"), message.about))
        await self._end(run)

    def _an_add(self, key):
        random = self.world.random
        alarm, seconds = random.choice([None, "soon", "last"]), random.choice([None, 0.1, 2, 10])
        return Add(key, random.random() < 0.3, alarm, seconds, doomed=random.random() < 0.02)

    def _begin(self, input, data, context, **flags):
        run = self.ledger.begin(data.correlation_id, input, context.now, starts=context.is_new, **flags)
        data.history.append(run.number)
        context.publish(Changed(run.sends("changed")))
        if run.completes:
            context.publish(Changed(run.sends("closed")))
            context.mark_complete()
        return run

    async def _end(self, run):
        if self.world.chance(0.3):
            await asyncio.sleep(self.world.random.expovariate(50))
        self.finish_or_fail(run)

"""A process that scatters requests and sends lone ones, to a desk that answers, dawdles, fails or is silent.

The ledger sees no reply that the engine only collects. So this judges by what the handlers were told.
"""

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from datetime import timedelta

import msgspec

from servicebus import Failed, Gathered, Process, RetryLater, TerminalError
from tests.simulation.broker import input_of
from tests.simulation.ledger import Check
from tests.simulation.workloads.base import Workload
from tests.simulation.workloads.tally import TallyData

_ALL_ANSWER = ["answer", "answer", "answer", "answer twice", "dawdle", "fail"]
_NEVER_DUE = 10_000
_NO_PICTURE = "This one always fails."


@dataclass
class Ask:
    key: str
    fates: list[str]
    seconds: float


@dataclass
class End:
    key: str


@dataclass
class Request:
    stamp: str
    fate: str


@dataclass
class Reply:
    to: str
    """The request's stamp."""


class Scatter(Workload):
    situations = frozenset(
        {
            "key reused",
            "gathered in full",
            "gathered at the deadline",
            "gathered from pages",
            "failure gathered",
            "failure heard",
            "late reply",
            "reply returned by an ended saga",
            "parked twice",
        }
    )

    def __init__(self, world):
        super().__init__(world)
        self._scatters = {}
        """By the number of the run that began it: its requests' stamps, and its deadline."""
        self._told = defaultdict(list)
        """By a request's stamp: each run that was given its outcome, and which."""
        self._replied, self._parked, self._gone = set(), set(), set()
        self._request_ids = {}
        """By stamp. A repeat that starts an expired saga anew sends the same ids under new stamps."""

    def buses(self):
        process = Process("Ask", TallyData, correlate_by="key", keep_completed=self.settings.keep_completed)
        process.starts_with(self.ask)
        process.starts_with(self.end, after_complete=True)
        process.on_gather("asked")(self.gathered)
        process.on_reply(self.late, after_complete=True)
        process.on_failure(self.failed, after_complete=True)
        asker, desk = self.bus("asker"), self.bus("desk")
        asker.include(process)
        desk.handler(self.answer)
        return [(asker, self.settings.workers), (desk, 2)]

    def traffic(self):
        random = self.world.random
        for number in range(12):
            key, moment = (
                f"k{random.randrange(self.settings.keys)}",
                random.uniform(0, self.settings.traffic_seconds),
            )
            messages = [(moment, self._an_ask(key))]
            if random.random() < 0.5:
                messages.append((moment + random.choice([0.2, 2, 8]) * random.random(), End(key)))
            for moment, message in messages:
                self.ledger.expect(key, f"{type(message).__name__} m{number}")
                yield moment, "asker", f"m{number}", message

    def reuse(self, key, message_id):
        self.ledger.expect(key, f"Ask {message_id}")
        return "asker", self._an_ask(key)

    def _an_ask(self, key):
        random = self.world.random
        seconds = random.choice([0.5, 3, _NEVER_DUE])
        fates = _ALL_ANSWER if seconds == _NEVER_DUE else [*_ALL_ANSWER, "silence"]
        return Ask(key, random.choices(fates, k=random.choice([1, 2, 2, 8])), seconds)

    # The handlers

    async def ask(self, message: Ask, data, context):
        run = self._begin(f"Ask {context.message_id}", data, context)
        # After expiry a repeat is applied anew. Its requests keep their ids, and may count as sent.
        again = self.ledger.ever_applied(run.key, run.input)
        within = timedelta(seconds=1 if again else message.seconds)
        requests = [Request(f"{run.number}:{place}", fate) for place, fate in enumerate(message.fates)]
        context.scatter(requests, to="desk", within=within, name="asked")
        self._scatters[run.number] = [it.stamp for it in requests], context.now + within
        if len(requests) == 1:
            context.send(Request(run.sends("lone"), "fail"), to="desk")
        await self._end(run)

    async def end(self, message: End, data, context):
        context.mark_complete()
        await self._end(self._begin(f"End {context.message_id}", data, context, completes=True))

    async def gathered(self, gathered: Gathered[Reply], data, context):
        parts = {
            "gathered": [reply.to for reply in gathered.replies],
            "failure": [failed.message.stamp for failed in gathered.failures],
            "unanswered": [request.stamp for request in gathered.unanswered],
        }
        given = [stamp for part in parts.values() for stamp in part]
        asker = int(given[0].partition(":")[0])
        asked, deadline = self._scatters[asker]
        run = self._begin(f"Gathered {asker}", data, context)
        whole = sorted(given) == asked and all(part == sorted(part) for part in parts.values())
        self.ledger.require(
            whole and asker in data.history, Check.ANSWERS, f"{asked} were gathered as {parts}"
        )
        in_time = not gathered.unanswered or context.now >= deadline - timedelta(milliseconds=1)
        self.ledger.require(in_time, Check.ANSWERS, f"{asked} were gathered early")
        self.ledger.note("gathered at the deadline" if gathered.unanswered else "gathered in full", asker)
        if len(gathered.replies) > 3:
            self.ledger.note("gathered from pages", asker)
        if gathered.failures:
            self.ledger.note("failure gathered", asker)
        for outcome, stamps in parts.items():
            for stamp in stamps:
                self._told[stamp].append((run, outcome))
        await self._end(run)

    async def late(self, message: Reply, data, context):
        returned = ".late:" in context.headers["ResponseMessageId"]
        self.ledger.note("reply returned by an ended saga" if returned else "late reply", message.to)
        await self._hear(message.to, "late", data, context)

    async def failed(self, failed: Failed[Request], data, context):
        self.ledger.note("failure heard", failed.message.stamp)
        await self._hear(failed.message.stamp, "failure", data, context)

    async def answer(self, message: Request, context):
        run = self.ledger.begin(None, f"Request {message.stamp}", context.now)
        self._request_ids[message.stamp] = context.message_id
        if message.fate == "fail":
            raise TerminalError(_NO_PICTURE)
        if message.fate == "dawdle" and context.attempt == 1:
            raise RetryLater(timedelta(seconds=4))
        for _ in range({"silence": 0, "answer twice": 2}.get(message.fate, 1)):
            context.reply(Reply(message.stamp))
        await self._end(run)
        if message.fate != "silence":
            self._replied.add(message.stamp)

    async def _hear(self, stamp, outcome, data, context):
        run = self._begin(f"{outcome} {stamp}", data, context)
        own = int(stamp.partition(":")[0]) in data.history
        self.ledger.require(own, Check.ANSWERS, f"{run.input} reached another saga")
        self._told[stamp].append((run, outcome))
        await self._end(run)

    def _begin(self, input, data, context, **flags):
        run = self.ledger.begin(data.correlation_id, input, context.now, starts=context.is_new, **flags)
        data.history.append(run.number)
        return run

    async def _end(self, run):
        if self.world.chance(0.3):
            await asyncio.sleep(self.world.random.expovariate(50))
        self.finish_or_fail(run)

    # The judgement

    def delivered(self, envelope, registry):
        if envelope.type_name == "Reply" or envelope.type_name.startswith("ServiceBus."):
            self.ledger.judged_by_workload(input_of(envelope))

    def parked(self, message):
        body = msgspec.json.decode(message.envelope.body)
        if message.type_name == "Request":
            self.ledger.require(message.told, Check.ANSWERS, f"{body} was parked, and not marked as told")
            if body["Stamp"] in self._parked:
                self.ledger.note("parked twice", body["Stamp"])
            self._parked.add(body["Stamp"])
        elif "that this reply is for is gone" in message.reason:
            is_reply = message.type_name == "Reply"
            self._gone.add((body["To"], "reply") if is_reply else (self.stamp_of(body["Body"]), "failure"))

    def excuses(self, parked):
        return parked.reason.endswith(_NO_PICTURE)

    def debts(self):
        for number, (stamps, _) in self._scatters.items():
            if self._is_open(number) and not self._outcomes(stamps[0]):
                yield Check.ANSWERS, f"the scatter of run {number} was never gathered"
        for stamp in sorted(self._replied | self._parked | set(self._told)):
            outcomes = self._outcomes(stamp)
            replies = outcomes.count("gathered") + outcomes.count("late")
            self.ledger.require(replies <= 1, Check.ANSWERS, f"the reply to {stamp} was given as {outcomes}")
            heard = self._outcomes_of_its_id(stamp)
            answered = heard & {"gathered", "late"} or (stamp, "reply") in self._gone
            if stamp in self._replied and not answered:
                yield Check.ANSWERS, f"the reply to {stamp} was lost"
            failures = outcomes.count("failure")
            self.ledger.require(failures <= 1, Check.ANSWERS, f"the failure of {stamp} was told twice")
            if failures and stamp not in self._parked:
                yield Check.ANSWERS, f"the failure of {stamp} was told, and it was not parked"
            if stamp in self._parked and "failure" not in heard and (stamp, "failure") not in self._gone:
                yield Check.ANSWERS, f"{stamp} was parked, and its saga was not told"

    def _outcomes(self, stamp):
        return [outcome for run, outcome in self._told.get(stamp, ()) if run.saved]

    def _outcomes_of_its_id(self, stamp):
        """Requests with one id have answers with one id, and a saga takes only the first of those."""
        id = self._request_ids.get(stamp)
        same = {stamp, *(it for it, its_id in self._request_ids.items() if its_id == id)}
        return {outcome for it in same for outcome in self._outcomes(it)}

    def _is_open(self, number):
        saga = self.ledger.sagas.get(self.ledger.runs[number].key)
        return saga is not None and saga.open and number in saga.history

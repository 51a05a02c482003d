"""An orchestrator and three owners on the harness, with scripted handlers and a network that holds messages.

Step A is local, B can be cancelled, and C is a pivot that can only be asked about. Bus `a` owns A, and so on.
"""

import inspect
from collections import defaultdict
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from uuid import uuid4

import msgspec

from servicebus import Bus
from servicebus.messages.codec import message_codec
from servicebus.messages.envelope import Envelope
from servicebus.testing import Harness
from servicebus.workflows import (
    CancelConfirmed,
    CancelMode,
    Compensation,
    Participant,
    ResolutionSpec,
    StepDefinition,
    StepHandler,
    Succeeded,
    WorkflowDefinition,
)
from servicebus.workflows.core.protocol import Command, Identity, Result
from servicebus.workflows.core.states import Phase

KEY = "order-1"
TYPE = "shop.trip"
_POLLED = ResolutionSpec(budget=timedelta(seconds=100))
STEPS = (
    StepDefinition("A", "a"),
    StepDefinition("B", "b", cancel_mode=CancelMode.EXTERNALLY_CANCELLABLE, resolution=_POLLED),
    StepDefinition("C", "c", Compensation.NON_COMPENSABLE, CancelMode.RESOLVE_ONLY, _POLLED),
)
_CODECS = {codec.name: codec for codec in map(message_codec, (Command, Result))}


def trip(version=1, *, changes=None, **options):
    """`changes` gives other fields for some steps, by name."""
    steps = [replace(step, **(changes or {}).get(step.name, {})) for step in STEPS]
    return WorkflowDefinition("trip", version, steps, **options)


def by(operation_id=None, actor="ops", reason="looked into it"):
    return {"actor": actor, "reason": reason, "operation_id": operation_id or str(uuid4())}


def label(message):
    """Such as "B.execute" for a command, and "B.execute result" for its answer."""
    return f"{message.identity.step}.{message.identity.phase}{' result' * isinstance(message, Result)}"


class Local(StepHandler):
    def __init__(self, run):
        self.run = run

    async def execute(self, context):
        return await self.run(context)

    compensate = execute


class External(Local):
    cancel = resolve = Local.execute


class Rig:
    def __init__(self, *definitions, participant=None):
        self.definitions = definitions or (trip(),)
        self.calls = []
        self.contexts = defaultdict(list)
        self.held = []
        self._holding = set()
        self._scripts = {}
        self.buses = {name: Bus(name) for name in ("shop", "a", "b", "c")}
        self.shop = self.buses["shop"]
        self.shop.include(*self.definitions)
        for definition in self.definitions:
            for step in definition.steps:
                handler = (External if step.external else Local)(self._run)
                options = (participant or {}).get(step.name, {})
                self.buses[step.owner].include(Participant(definition, step.name, handler, **options))
        self.flow = self.shop.workflow(self.definitions[0])

    @asynccontextmanager
    async def running(self, **options):
        async with Harness(*self.buses.values(), **options) as self.harness:
            for worker in self.harness._workers:
                pipeline = worker.receiver.pipeline
                pipeline.process = partial(self._process, pipeline.process)
            yield self

    # Handlers

    def script(self, name, *answers):
        """Outcomes, errors or functions of the context, one for each run. The last stays."""
        self._scripts[name] = list(answers)

    async def _run(self, context):
        name = f"{context.identity.step}.{context.identity.phase}"
        self.calls.append(name)
        self.contexts[name].append(context)
        answers = self._scripts.get(name) or [CancelConfirmed() if "cancel" in name else Succeeded()]
        answer = answers.pop(0) if len(answers) > 1 else answers[0]
        if isinstance(answer, BaseException):
            raise answer
        answer = answer(context) if callable(answer) else answer
        return await answer if inspect.isawaitable(answer) else answer

    # The network

    def hold(self, *labels):
        self._holding.update(labels)

    def stop_holding(self):
        self._holding.clear()

    async def release(self, name):
        self._holding.discard(name)
        due = [it for it in self.held if label(decoded(it)) == name]
        assert due, f"No {name} is held."
        self.held = [it for it in self.held if it not in due]
        for envelope in due:
            await self.post(envelope)

    async def post(self, envelope):
        await self.harness._workers[0].session.sender.post(envelope)
        await self.harness.settle()

    async def _process(self, process, delivery, suspect):
        envelope = delivery.envelope
        if self._holding and envelope.type_name in _CODECS and label(decoded(envelope)) in self._holding:
            self.held.append(envelope)
            return delivery.ack()
        return await process(delivery, suspect)

    def identity(self, name, attempt=1, *, key=KEY, target=None):
        step, phase = name.split(".")
        target = target or (Phase.COMPENSATE if phase == "compensate" else Phase.EXECUTE)
        return Identity.of(self.definitions[0], key, step, Phase(phase), attempt, target)

    def envelope(self, message, **headers):
        """As its honest sender would address it."""
        codec, step = message_codec(type(message)), message.identity.step
        route = ("shop", step.lower(), f"trip:v1:{step}")
        if isinstance(message, Result):
            route = (step.lower(), "shop", "trip")
        usual = dict(zip(("SourceAddress", "DestinationAddress", "ForSaga"), route, strict=True))
        headers = {"TypeName": codec.name, "MessageId": str(uuid4()), **usual, **headers}
        return Envelope(codec.encode(message).encode(), {k: v for k, v in headers.items() if v is not None})

    async def send(self, message, **headers):
        await self.post(self.envelope(message, **headers))

    # Acting and looking

    async def start(self, key=KEY, payload=None, **options):
        started = await self.flow.start(key, payload, **options)
        await self.harness.settle()
        return started

    async def act(self, action, *arguments, key=KEY, **signature):
        await getattr(self.flow, action)(key, *arguments, **by(**signature))
        await self.harness.settle()

    async def advance(self, seconds):
        await self.harness.advance(timedelta(seconds=seconds))

    async def get(self, key=KEY):
        return await self.flow.get(key)

    async def state(self, key=KEY):
        """The status, with the failure code while it waits for a person."""
        it = await self.get(key)
        return f"manual: {it.failure_code}" if it.status == "manual_intervention" else it.status

    async def sent_after(self, step, phase):
        it = await self.get()
        return [(each.sent_at - it.created_at).total_seconds() for each in it.attempts_at(step, phase)]

    def commands(self, name=None):
        return [it for it in self.harness.sent_of(Command) if name in (None, label(it))]

    def results(self, name):
        return [it for it in self.harness.sent_of(Result) if label(it) == f"{name} result"]

    @property
    def sent(self):
        return [label(it) for it in self.commands()]

    async def gate(self, step, key=KEY):
        found = await self.harness.store.find_by_correlation_id(f"{step.lower()}.trip:v1:{step}", key)
        return found and found.data

    async def tokens(self):
        """Of every row but the notes on failed messages, so that any save shows."""
        store = self.harness.store
        rows = [it for it in await store.list_sagas(limit=1000) if ":deliveries:" not in it.key.data_type]
        return {row.key: (await store.find_by_correlation_id(*row.key)).concurrency_token for row in rows}


def running(*definitions, participant=None, **options):
    return Rig(*definitions, participant=participant).running(**options)


def decoded(envelope):
    return _CODECS[envelope.type_name].decode(envelope.body)


changed = msgspec.structs.replace

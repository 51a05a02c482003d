"""A worker looks after the queues that have no consumer: the delays, the poison queue and the audit queue.

A policy with `expires` deletes such a queue, messages and all, unless it is used. Nobody says how often is
often enough, so the pause between uses grows with the time that the canary has been seen to survive.
"""

import asyncio
import contextvars
from contextlib import suppress
from functools import partial
from time import monotonic

from amqp.exceptions import AccessRefused, ChannelError, NotFound, PreconditionFailed

from servicebus.errors import BrokerUnavailableError, ConfigurationError, QueueNotFoundError, ServiceBusError
from servicebus.messages.envelope import Envelope
from servicebus.transports.rabbitmq import canary, delays, diagnostics, topology
from servicebus.transports.rabbitmq.connection import AmqpConnection, Channel
from servicebus.transports.rabbitmq.dialing import reason_of
from servicebus.transports.rabbitmq.io_thread import IoThread, log
from servicebus.transports.rabbitmq.probing import LadderWatch
from servicebus.transports.rabbitmq.publishing import ForbiddenError, Publisher

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.5, 60.0
_PAUSES_IN_A_LIFETIME = 8
_REPEAT_AFTER = 600.0
"""The same thing is logged again only after this many seconds."""
_ANSWERED_WITHIN = 2.0
_NOWHERE = f"{delays.PREFIX}nowhere"


class QueueKeeper:
    def __init__(self, publisher: Publisher, io: IoThread) -> None:
        """`io` is the thread that consumes, which a memory alarm does not stop."""
        self._publisher = publisher
        self._io = io
        self._own: frozenset[str] = frozenset()
        self._task: asyncio.Task[None] | None = None
        self._queues_expire = False
        self._said_at: dict[str, float] = {}
        self._turn: Channel | None = None
        self._turn_ended = asyncio.Event()
        self._watch = LadderWatch(publisher)
        self._reading: Channel | None = None
        self._declared: dict[str, dict[str, object] | None] = {}

    @property
    def _has_turn(self) -> bool:
        return self._turn is not None and self._turn.error is None

    # On the event loop.

    async def start(self, endpoint: str) -> None:
        """Make all that the worker's retries will need. Raises `ConfigurationError`."""
        publisher = self._publisher
        self._own |= {queue for queue in (endpoint, f"{endpoint}.Suspects") if queue in publisher.endpoints}
        await publisher.io.call(self._prepare)
        state = await publisher.io.call(canary.look)
        self._note(state)
        try:
            # A worker must start during a memory alarm, which holds up what is published, to help end it.
            async with asyncio.timeout(_ANSWERED_WITHIN):
                with suppress(QueueNotFoundError):
                    await publisher.send(_NOWHERE, Envelope(b"", {}), None)
                if state != "well":
                    with suppress(ServiceBusError):  # The worker can do without it.
                        await canary.place(publisher)
        except ForbiddenError as error:
            raise ConfigurationError(str(error)) from None
        except TimeoutError:
            pass
        if self._task is None:
            self._task = asyncio.create_task(self._keep(), name="keep queues", context=contextvars.Context())

    def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
        self._watch.stop()

    async def _keep(self) -> None:
        pause, since = _SHORTEST_PAUSE, monotonic()
        state: canary.State = "well"
        while True:
            await asyncio.sleep(_SHORTEST_PAUSE)
            # After a restart the rungs need their probe soon, however long the pause has grown.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._turn_ended.wait(), pause - _SHORTEST_PAUSE)
            try:
                await self._use_queues()
                if state != "deleted":  # It is left so, for the other workers and `doctor` to see.
                    state = await self._io.call(canary.look)
                self._note(state)
                if state == "absent":
                    await canary.place(self._publisher)
                    since = monotonic()
                elif state != "deleted":
                    survived = monotonic() - since
                    pause = min(max(survived / _PAUSES_IN_A_LIFETIME, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            except ServiceBusError as error:
                self._say(
                    "warning", "Could not look after the queues that have no consumer", error=str(error)
                )

    async def _use_queues(self) -> None:
        """Each queue gets a call, so that acknowledgements pass between, and one failure stops no other."""
        delay_queues = [delays.exit_of(queue) for queue in self._own]
        last_turn = self._turn
        if await self._io.call(self._take_turn):
            delay_queues += map(delays.name_of, delays.RUNGS)
        self._turn_ended.clear()
        if self._turn is not last_turn and self._has_turn:
            self._watch.start()
        parking = {it.error_queue for it in list(self._publisher.endpoints.values()) if it.error_queue}
        uses = dict.fromkeys((*parking, delays.UNDELIVERABLE), self._use_parking)
        uses |= dict.fromkeys(delay_queues, self._use)
        missing, failure = [], None
        for name, use in uses.items():
            try:
                await self._io.call(partial(use, queue=name))
            except QueueNotFoundError:
                missing.append(name)
            except ServiceBusError as error:
                failure = error
        if missing:
            self._say("error", "Queues were deleted, with any messages in them", queues=missing)
            await self._publisher.io.call(self._restore)
        if failure is not None:
            raise failure
        if waiting := await self._io.call(partial(topology.depth, queue=delays.UNDELIVERABLE)):
            self._say("error", "Delayed messages found no queue", queue=delays.UNDELIVERABLE, count=waiting)

    def _end_turn(self) -> None:
        self._watch.stop()
        self._turn_ended.set()

    def _note(self, state: canary.State) -> None:
        self._queues_expire |= state == "deleted"
        if finding := canary.FINDINGS.get(state):
            self._say(finding.level, finding.text, advice=finding.advice)

    def _say(self, level: str, text: str, **details: object) -> None:
        if monotonic() - self._said_at.get(text, -_REPEAT_AFTER) >= _REPEAT_AFTER:
            self._said_at[text] = monotonic()
            (log.error if level == "error" else log.warning)(text, **details)

    # On the I/O threads.

    def _prepare(self, broker: AmqpConnection) -> None:
        ladder = self._publisher.channel_on(broker).ladder
        try:
            ladder.prepare_all(self._own)
            topology.declare_queue(broker, delays.TURN, {"x-queue-type": "classic"})
            if canary.look(broker) == "absent":
                topology.declare_queue(broker, canary.NAME, topology.arguments_for(broker, "quorum"))
        except (AccessRefused, PreconditionFailed) as error:
            raise ConfigurationError(topology.delays_refused(reason_of(error))) from None

    def _restore(self, broker: AmqpConnection) -> None:
        for endpoint in self._publisher.endpoints.values():
            if endpoint.error_queue:
                topology.declare_error_queue(broker, endpoint.error_queue, self._io.settings.queue_type)
        self._prepare(broker)

    def _take_turn(self, broker: AmqpConnection) -> bool:
        if self._has_turn:
            return True
        # If the turn cannot be settled, as when its queue's node is away, every worker takes one.
        with suppress(ChannelError):
            topology.declare_queue(broker, delays.TURN, {"x-queue-type": "classic"})
            if broker.spare.queue_declare(delays.TURN, passive=True).consumer_count:
                return False
            self._turn = Channel(broker)
            self._turn.on_message = lambda _method, _header, body: self._io.report(self._watch.hear, body)
            # If its queue is deleted, the turn ends and can be taken again.
            self._turn.on_cancelled = partial(self._io.report, self._io.add_chore, self._turn.close)
            self._turn.on_closed = lambda _error: self._io.report(self._end_turn)
            self._turn.basic_consume(delays.TURN, "servicebus-keeper", no_ack=True, exclusive=True)
        return True

    def _use_parking(self, broker: AmqpConnection, queue: str) -> None:
        """Counting is use enough for a classic queue."""
        waiting, consumers = topology.counts(broker, queue)
        settings = self._io.settings
        expected = "quorum" if queue == delays.UNDELIVERABLE else settings.queue_type
        if queue not in self._declared:
            self._declared[queue] = diagnostics.declaration(broker, queue, expected)
        declared = self._declared[queue]
        is_quorum = (declared.get("x-queue-type") if declared else expected) == "quorum"
        # Reading sends the oldest message to the back, so it waits until the whole queue is at stake.
        if not is_quorum or consumers or (waiting and not self._queues_expire):
            return
        if waiting and (limit := diagnostics.delivery_limit(broker, settings, queue, declared)):
            text = f"Queue {queue!r} cannot be kept from expiring, since reading it could drop messages"
            self._say("error", text, reason=limit.text, advice=limit.advice)
            return
        with suppress(AccessRefused):  # A worker need not be allowed to read it.
            self._use(broker, queue, dead_letters=False)

    def _use(self, broker: AmqpConnection, queue: str, *, dead_letters: bool = True) -> None:
        """Declaring a quorum queue does not count as using it, and reading it does."""
        if self._reading is None or self._reading.error is not None:
            self._reading = Channel(broker)
        try:
            answered = self._reading.peek(queue, within=_ANSWERED_WITHIN, dead_letters=dead_letters)
        except NotFound as error:
            raise topology.missing(queue, error) from None
        if not answered:
            raise BrokerUnavailableError(f"Queue {queue!r} does not answer. Check its state.")

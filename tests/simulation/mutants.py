"""Small ways to break the engine, each of which the simulation must notice.

Each wraps a function or two, and so knows little of how they work. Where it can, it wraps the store's port:
to the store, a call that is held back looks the same as one that the engine made late.
"""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from unittest.mock import patch
from uuid import uuid4

from servicebus.engine.inputs import InputResult
from servicebus.errors import ConcurrencyError, UnhandledMessageError
from servicebus.pipeline.drops import Drop
from tests.simulation.ledger import Check

MUTANTS = {}

_DRAFT = "servicebus.engine.draft.Draft"
_RUNNER = "servicebus.engine.runner.SagaRunner"
_EFFECT_ID = "servicebus.pipeline.context.effect_id"
_STORE = "tests.simulation.stores.FullStore"
_TIMEOUTS = "tests.simulation.stores.Timeouts"

_BUSY = {"keys": 1, "workers": 4, "concurrency": 8, "duplicates": 0.4, "keep_seconds": 90, "outages": 0}
_DEADLY = {**_BUSY, "steps_between_mishaps": 100, "latency": 0.05, "lost_calls": 0.1}
_SLOW = {**_BUSY, "steps_between_mishaps": 2000, "latency": 0.05, "stalls": 0.2}
_CALM = {"workers": 2, "concurrency": 8, "outages": 0, "steps_between_mishaps": 1_000_000}


@dataclass(frozen=True)
class Mutant:
    install: Callable
    breaks: Check
    settings: dict
    """Those under which it shows soon."""
    workload: str

    @contextmanager
    def applied(self):
        with ExitStack() as stack:

            def around(target):
                """Decorates a stand-in for the target, which is given the original first."""
                original = resolve_name(target)
                return lambda wrapper: stack.enter_context(
                    patch(target, lambda *args, **options: wrapper(original, *args, **options))
                )

            self.install(around)
            yield


def mutant(breaks, settings=_BUSY, workload="process", **more):
    def register(install):
        fixed = {"four_methods": False, **settings, **more}
        MUTANTS[install.__name__] = Mutant(install, breaks, fixed, workload)

    return register


def _let_go(pending):
    if not pending.result.done():
        pending.result.set_result(InputResult())


# Rule: marks and unsent effects belong to the key, and survive its reuse.


@mutant(Check.ONCE, inline_marks=64)
def reuse_forgets_marks(around):
    @around(f"{_DRAFT}._begin_instance")
    def _(begin_instance, draft, *rest):
        draft.bookkeeping.marks.clear()
        return begin_instance(draft, *rest)


@mutant(Check.NOT_LOST, _DEADLY)
def reuse_forgets_unsent_effects(around):
    @around(f"{_DRAFT}._begin_instance")
    def _(begin_instance, draft, *rest):
        draft.keep_effects([])
        return begin_instance(draft, *rest)


# Rule: an effect's id comes from its saga or handler, its cause's id and type, and its own type and position.


@mutant(Check.NOT_LOST)
def effect_id_lacks_the_incoming_type(around):
    @around(_EFFECT_ID)
    def _(effect_id, owner, key, incoming_id, incoming_type, *rest):
        return effect_id(owner, key, incoming_id, *rest)


@mutant(Check.NOT_LOST)
def effect_id_lacks_the_position(around):
    @around(_EFFECT_ID)
    def _(effect_id, *parts):
        return effect_id(*(part for part in parts if not isinstance(part, int)))


@mutant(Check.ONCE)
def plain_handlers_reply_under_fresh_ids(around):
    @around(_EFFECT_ID)
    def _(effect_id, owner, *rest):
        return str(uuid4()) if owner == "desk" else effect_id(owner, *rest)


# Rule: nothing is sent, skipped or acknowledged until a shared save is confirmed. A conflict undoes it all.


@mutant(Check.ONLY_SAVED)
def sends_before_the_save(around):
    @around("servicebus.engine.commit.Committer._save")
    async def _(save, committer, draft):
        await committer._outbox.carry_out(draft.key, draft.bookkeeping.effects)
        return await save(committer, draft)


@mutant(Check.ACKNOWLEDGED, _SLOW)
def skips_a_repeat_before_the_save(around):
    @around(f"{_RUNNER}._try_commit")
    def _(try_commit, runner, key, batch):
        first = {}
        for pending in batch:
            if first.setdefault(pending.input.mark, pending) is not pending:
                _let_go(pending)
        return try_commit(runner, key, batch)


@mutant(Check.ACKNOWLEDGED, _SLOW)
def a_conflict_repeats_only_the_first_message(around):
    @around(f"{_RUNNER}._try_commit")
    async def _(try_commit, runner, key, batch):
        done = await try_commit(runner, key, batch)
        if isinstance(done.error, ConcurrencyError):
            for pending in batch[1:]:
                _let_go(pending)
        return done


# Rule: side rows are written before the save that drops their marks, and read after the record.


@mutant(Check.ONCE, _DEADLY, inline_marks=1)
def side_rows_are_written_after_the_save(around):
    held_back = {}

    @around(f"{_STORE}.add_marks")
    async def _(add_marks, store, record_id, marks):
        held_back[store, record_id] = partial(add_marks, store, record_id, marks)

    @around(f"{_STORE}.update")
    async def _(update, store, data_type, data, token):
        add_marks = held_back.pop((store, data["_saga"]["id"]), None)
        token = await update(store, data_type, data, token)
        if add_marks:
            await add_marks()
        return token


@mutant(Check.ONCE, _SLOW, inline_marks=1, lost_calls=0)
def side_rows_are_read_beside_the_record(around):
    seen = ContextVar("side_rows")

    @around(f"{_STORE}.find_by_correlation_id")
    async def _(find, store, *arguments):
        side_rows = store._call("find_marks", lambda: deepcopy(store._inner._marks))
        found = await find(store, *arguments)
        seen.set(await side_rows)
        return found

    @around(f"{_STORE}.find_marks")
    async def _(find_marks, store, record_id, marks):
        return seen.get().get(record_id, set()).intersection(marks)


# Rule: a record is marked as expired before its side rows go.


@mutant(Check.HISTORY, duplicates=0, keep_seconds=1, keys=8, inline_entries=2)
def side_rows_go_while_the_record_can_be_saved(around):
    @around("servicebus.engine.retention.Retention._rewrite")
    async def _(rewrite, retention, key, loaded, books):
        return loaded.token


# Rule: a message leaves only when it is applied, a repeat, parked, or counted under a listed reason.


@mutant(Check.ACKNOWLEDGED, workload="deploy")
def old_code_drops_a_new_event(around):
    @around("servicebus.pipeline.matching.Matcher.handlers_for")
    def _(handlers_for, matcher, envelope, *, published):
        try:
            return handlers_for(matcher, envelope, published=published)
        except UnhandledMessageError:
            if not published:
                raise
            return ()


@mutant(Check.NOT_DROPPED, workload="deploy", handler_failures=0.2)
def old_code_drops_the_retry_of_a_new_handler(around):
    @around("servicebus.pipeline.matching.Matcher._yet_to_run")
    def _(yet_to_run, matcher, type_name, handlers, done):
        return [handler for handler in handlers if handler.name not in done]


@mutant(Check.NOT_DROPPED, _DEADLY, keys=8, keep_seconds=1, outages=3)
def a_reply_to_a_missing_saga_is_dropped(around):
    @around(f"{_DRAFT}._instance_is_gone")
    def _(instance_is_gone, *arguments):
        return Drop.SAGA_ENDED

    @around("servicebus.engine.commit.record_drop")
    def _(record_drop, telemetry, drop, **about):
        if drop is not Drop.SAGA_ENDED:
            record_drop(telemetry, drop, **about)


@mutant(Check.NOT_LOST, _DEADLY, workload="define_saga", keys=8, keep_seconds=5, duplicates=0, outages=3)
def a_late_worker_drops_what_was_due_in_time(around):
    @around("servicebus.engine.retention._due_too_late")
    def _(due_too_late, books):
        return [id for id, _ in books.delayed]


# What hangs holds up no other work, and waiting costs a message nothing.


@mutant(Check.PROGRESS, _CALM, workload="trouble")
def a_stuck_line_keeps_its_slots(around):
    @around("servicebus.pipeline.review.Reviewer._make_room")
    def _(make_room, *arguments, **options):
        pass


@mutant(Check.WAITING_IS_FREE, _CALM, workload="trouble")
def being_put_off_spends_an_attempt(around):
    @around("servicebus.pipeline.lines.Line.put_off")
    def _(put_off, line):
        return TimeoutError()


# Rule: an answer is gathered or is late, never both or neither, and a parked message's saga is told.


@mutant(Check.ANSWERS, workload="scatter")
def a_repeat_under_a_new_id_is_late(around):
    @around("servicebus.processes.answers.mark_of")
    def _(mark_of, *parts):
        return str(uuid4())


@mutant(Check.ANSWERS, workload="scatter")
def an_ended_saga_drops_the_replies_that_it_holds(around):
    @around("servicebus.processes.scatter._as_late")
    def _(as_late, answers):
        return ()


@mutant(Check.ANSWERS, _DEADLY, workload="scatter", duplicates=0, keys=8)
def the_notice_is_sent_after_the_acknowledgement(around):
    unawaited = []

    @around("servicebus.pipeline.sender.Sender.deliver_envelopes")
    async def _(deliver, sender, envelopes):
        async def later():
            await asyncio.sleep(0.5)
            await deliver(sender, envelopes)

        unawaited.append(asyncio.create_task(later()))


# No rule's own, but they show that the other checks can fail too.


@mutant(Check.NOT_DELETED, duplicates=0, keep_seconds=1, keys=8)
def expiry_ignores_the_token(around):
    @around(f"{_STORE}.delete_if_unchanged")
    def _(delete_if_unchanged, store, data_type, key, token):
        return store.delete(data_type, key)


@mutant(Check.TIMEOUTS, keys=20, keep_seconds=1, duplicates=0, workers=2, steps_between_mishaps=2000)
def deleting_one_timeout_deletes_them_all(around):
    @around(f"{_TIMEOUTS}.delete")
    async def _(delete, timeouts, timeout_id):
        for other in list(timeouts._inner._timeouts):
            await delete(timeouts, other)


@mutant(Check.DELAYS, workload="define_saga", keys=8, keep_seconds=1, duplicates=0)
def delayed_messages_outlive_their_saga(around):
    @around("servicebus.engine.retention._due_too_late")
    def _(due_too_late, *arguments):
        return []

    @around("servicebus.dsl.delayed.DelayedMessages._standing")
    async def _(standing, *arguments):
        return "in time"


@mutant(Check.NO_ERRORS)
def the_sweeper_raises(around):
    @around(f"{_STORE}.find_expired")
    def _(find_expired, *arguments):
        raise LookupError

"""The judge. It knows what handlers did and what reached the servers, and reads none of the engine's marks.

Each run of a handler has a number. It adds that to its saga's state, and stamps it on all that it sends.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import StrEnum

from structlog.contextvars import get_contextvars

from tests.simulation.loop import PROCESS


class Check(StrEnum):
    ONCE = "applied once"
    NOT_LOST = "nothing saved is lost"
    ONLY_SAVED = "nothing unsaved is sent"
    ACKNOWLEDGED = "nothing unsaved is acknowledged"
    NOT_DROPPED = "nothing is dropped in silence"
    TIMEOUTS = "no live timeout is lost"
    DEAD_TIMEOUTS = "no dead timeout changes a saga"
    ANSWERS = "each reply and each failure reaches its own saga once"
    NOT_DELETED = "no open saga is deleted"
    DELAYS = "a delayed message leaves in its time, and while its saga is kept"
    HISTORY = "the history is whole, and replays"
    NOT_STRANDED = "nothing stays stranded"
    PROGRESS = "healthy work ends in time"
    WAITING_IS_FREE = "waiting spends no attempt, and parks nothing"
    CLOCK = "handlers are told the time"
    NO_ERRORS = "no unexpected error"


def _delivery_in_hand():
    bound = get_contextvars()
    return f"{bound.get('message_type')} {bound.get('message_id')}"


@dataclass
class Run:
    """One run of a handler. A saga's sets the flags, and calls the methods, that match what it does."""

    number: int
    key: str | None
    """None for a plain handler."""
    input: str
    """The workload's own name for the message, the same for all its copies."""
    began: object
    handler: str = "the only handler"
    delivery: str = field(default_factory=_delivery_in_hand)
    starts: bool = False
    completes: bool = False
    fired: str | None = None
    """The stamp of the timeout that it handles."""
    saved: bool = False
    outputs: dict = field(default_factory=dict)
    timeouts: dict = field(default_factory=dict)
    replies: list = field(default_factory=list)
    delayed: dict = field(default_factory=dict)

    def sends(self, label):
        """The stamp for a message. A label is used once in a run."""
        stamp = f"{self.number}:{label}"
        self.outputs[stamp] = f"{self.key}/{self.input}/{label}"
        return stamp

    def delays(self, label, due):
        """As `sends`, but it is owed only if it is due while the saga is kept."""
        stamp = self.sends(label)
        self.delayed[stamp] = due
        return stamp

    def awaits(self, reply):
        """This input must reach the saga, unless it completes first."""
        self.replies.append(reply)

    def requests_timeout(self, name, due):
        stamp = f"{self.number}:{name}"
        self.timeouts[name] = (stamp, due)
        return stamp

    def cancels_timeout(self, name):
        self.timeouts[name] = None


@dataclass
class Saga:
    """What one key's record should amount to."""

    open: bool = False
    history: list = field(default_factory=list)
    applied: set = field(default_factory=set)
    timeouts: dict = field(default_factory=dict)
    awaited: set = field(default_factory=set)
    delayed: dict = field(default_factory=dict)
    changed_at: object = None


class Ledger:
    def __init__(self, clock, keep_completed):
        self.violations = []
        self.reached = Counter()
        self.trace = []
        self.runs = []
        self.sagas = defaultdict(Saga)
        self._clock = clock
        self._keep = keep_completed
        self._finished = defaultdict(list)
        self._ever_applied = set()
        self._unapplied = {}
        self._unsent = set()
        self._dropped = set()
        self._handlers_done = defaultdict(set)
        self._counted_drops = set()
        self._times_left = Counter()
        self._id_of = {}
        self._name_of = {}

    def note(self, situation, detail=""):
        self.reached[situation] += 1
        self.trace.append((self._clock.time(), situation, detail))

    def require(self, condition, check, detail):
        if not condition:
            self.violations.append((check, detail))
            self.note("VIOLATION", f"{check}: {detail}")

    # From the workload

    def expect(self, key, input):
        """`input` is the message's type name, a space and its id."""
        self._unapplied[input] = key

    def begin(self, key, input, now, **flags):
        """`now` is the time that the handler was told. Only a freeze excuses an old one."""
        fresh = self._clock.now() in (now, PROCESS.get().thawed_at)
        self.require(fresh, Check.CLOCK, f"{input} ran at {self._clock.now()}, and was told {now}")
        self.runs.append(run := Run(len(self.runs), key, input, now, **flags))
        return run

    def finish(self, run):
        """The handler is about to return without an error."""
        if run.key is not None:
            self._finished[PROCESS.get(), run.key].append(run)
            return
        run.saved = True
        self._handlers_done[run.delivery].add(run.handler)
        if (None, run.input) in self._ever_applied:
            self.note("plain handler run again", run.input)
        self._ever_applied.add((None, run.input))

    def handled(self):
        """For a plain handler that sends nothing, and so needs no run."""
        self._handlers_done[_delivery_in_hand()].add("the only handler")

    def judged_by_workload(self, delivery):
        """For a message that the engine may take in with no handler."""
        self._handlers_done[delivery].add("the engine")

    def drop_counted(self, reason):
        self.note(f"drop: {reason}", _delivery_in_hand())
        self._counted_drops.add((PROCESS.get(), _delivery_in_hand()))

    def excuse(self, input):
        """It is in the poison queue for a reason of its own."""
        self._unapplied.pop(input, None)

    # From the servers

    def runs_since(self, key, first):
        """What this process has decided for the key, from that run's number on."""
        return [run for run in self._finished[PROCESS.get(), key] if run.number >= first]

    def saved(self, key, runs, history):
        saga = self.sagas[key]
        if len(runs) > 1:
            self.note("shared save", key)
        for run in runs:
            self._apply(saga, run)
        detail = f"{key} should hold runs {saga.history}, and holds {history}"
        self.require(history == saga.history, Check.NOT_LOST, detail)

    def deleted(self, key):
        saga = self.sagas.pop(key)
        self.note("expiry", key)
        self.require(not saga.open, Check.NOT_DELETED, f"{key} was open")
        # Stored times are whole milliseconds.
        kept = self._keep and (self._clock.now() - saga.changed_at - self._keep).total_seconds() > -0.001
        self.require(saga.open or kept, Check.ONCE, f"{key} lost its marks before their time")
        for stamp, due in saga.delayed.items():
            if (due - saga.changed_at - self._keep).total_seconds() > -0.002:
                self._unsent.discard(self._run_of(stamp).outputs[stamp])
            if due > self._clock.now():
                self.note("delayed message dropped", stamp)
                self._dropped.add(stamp)

    def leaving(self, stamp, message_id):
        """A worker has handed over a message or a timeout, whether or not it will arrive."""
        run = self._run_of(stamp)
        self._times_left[stamp] += 1
        self.require(run.saved, Check.ONLY_SAVED, f"{stamp} left, and {run.input} was not saved")
        if (name := run.outputs.get(stamp)) is not None:
            other = self._name_of.setdefault(message_id, name)
            self.require(other == name, Check.NOT_LOST, f"{name} would be taken for a repeat of {other}")
            same_id = self._id_of.setdefault(name, message_id) == message_id
            self.require(same_id, Check.ONCE, f"{name} was sent under two ids")

    def arrived(self, stamp):
        run = self._run_of(stamp)
        self._unsent.discard(run.outputs.get(stamp))
        if (due := run.delayed.get(stamp)) is not None:
            self.note("delayed message sent", stamp)
            kept = stamp not in self._dropped or self.stored_anew_after_expiry(stamp)
            in_time = due <= self._clock.now() and kept
            self.require(in_time, Check.DELAYS, f"{stamp} was early, or its saga had expired")

    def stored_anew_after_expiry(self, stamp):
        """A delayed message leaves once to be stored and once to be sent. A stale worker adds a third."""
        return stamp in self._dropped and self._times_left[stamp] > 2

    def ever_applied(self, key, input):
        return (key, input) in self._ever_applied

    def acknowledged(self, input, handled_by):
        """A worker has let go of a delivery, and left no copy of it in any queue."""
        self.require(input not in self._unapplied, Check.ACKNOWLEDGED, f"{input} was let go unsaved")
        applied = any(name not in handled_by for name in self._handlers_done[input])
        counted = (PROCESS.get(), input) in self._counted_drops
        self.require(applied or counted, Check.NOT_DROPPED, f"{input} was neither applied nor counted")

    def debts(self, but=None):
        """What must still happen, each with the check that fails if it never does. `but` leaves out a key."""
        for name in sorted(self._unsent):
            if but is None or not name.startswith(f"{but}/"):
                yield Check.NOT_LOST, f"{name} was saved and never sent"
        for input, key in self._unapplied.items():
            if key != but:
                yield Check.NOT_LOST, f"{input} never reached {key}"
        for key, saga in self.sagas.items():
            if key == but:
                continue
            for stamp, _ in saga.timeouts.values():
                yield Check.TIMEOUTS, f"timeout {stamp} of {key} never fired"
            for reply in sorted(saga.awaited):
                yield Check.NOT_LOST, f"{reply} never reached {key}"

    def _run_of(self, stamp):
        return self.runs[int(stamp.partition(":")[0])]

    def _apply(self, saga, run):
        key, input = identity = run.key, run.input
        self.note("applied", f"{input} to {key}, by run {run.number}")
        self.require(input not in saga.applied, Check.ONCE, f"{input} changed {key} twice")
        if run.starts:
            self.require(not saga.open, Check.NOT_LOST, f"{input} started {key} while it was open")
            if saga.history:
                self.note("key reused", key)
            saga.open, saga.history = True, []
        # After expiry a repeat may be applied anew. Its messages keep their ids, and those have been sent.
        if identity not in self._ever_applied:
            self._unsent.update(run.outputs.values())
            saga.awaited.update(run.replies)
        if input in saga.awaited:
            self.note("reply applied", input)
            saga.awaited.remove(input)
        self._ever_applied.add(identity)
        self._unapplied.pop(input, None)
        self._handlers_done[run.delivery].add(run.handler)
        saga.applied.add(input)
        saga.history.append(run.number)
        saga.delayed |= run.delayed
        saga.changed_at = run.began
        run.saved = True
        self._apply_timeouts(saga, run)
        if run.completes:
            saga.open, saga.timeouts, saga.awaited = False, {}, set()

    def _apply_timeouts(self, saga, run):
        if run.fired is not None:
            name = run.fired.partition(":")[2]
            stamp, due = saga.timeouts.pop(name, (None, None))
            live = stamp == run.fired and due <= run.began
            self.require(live, Check.DEAD_TIMEOUTS, f"timeout {run.fired} of {run.key} was dead or early")
            self.note("timeout fired", run.fired)
        for name, timeout in run.timeouts.items():
            if saga.timeouts.pop(name, None):
                self.note("timeout replaced" if timeout else "timeout cancelled", run.key)
            if timeout:
                saga.timeouts[name] = timeout

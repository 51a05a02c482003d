"""A process's handler can also end its saga, ask for timeouts, add links and scatter requests."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Final, overload
from uuid import UUID
from zoneinfo import ZoneInfo

from servicebus.engine.definition import SagaState, Transition
from servicebus.errors import ConfigurationError, InvalidMessageError, UsageError
from servicebus.formats.links import Link, link_effect
from servicebus.formats.scatters import SCATTERS, gather_codec
from servicebus.formats.timers import as_timeout
from servicebus.messages import headers as h
from servicebus.messages import limits
from servicebus.messages.carried import printable_header
from servicebus.messages.checks import check_sent_name
from servicebus.messages.codec.compiler import is_record
from servicebus.messages.identity import key_text
from servicebus.messages.names import class_of, type_name
from servicebus.messages.outgoing import Outgoing
from servicebus.pipeline.context import ConsumeContext, Effects
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.routing import Router
from servicebus.ports.clock import due_millis, to_millis
from servicebus.processes.scatter import Decision, begin, compose_requests, new_scatter
from servicebus.timers.recurrence import Recurrence
from servicebus.timers.recurring import as_recurring, tick_time

_ORIGINATOR: Final = "originator"
"""The note that holds the starting message's source, and its request id or None."""


@dataclass(slots=True)
class Expectations:
    """What a process has handlers for."""

    process: str
    timeouts: set[str] = field(default_factory=set)
    replies: bool = False
    failures: dict[type, bool] = field(default_factory=dict)
    """For each class, whether its handler runs on an ended saga too."""
    gathers: set[str] = field(default_factory=set)


class ProcessContext(ConsumeContext):
    """All that is asked of it is saved with the saga's state, in one write, or not at all."""

    __slots__ = ("_expected", "_new_links", "_paged_requests", "_sent", "_state", "_transition")

    def __init__(
        self, incoming: Incoming, effects: Effects, router: Router, state: SagaState, expected: Expectations
    ) -> None:
        super().__init__(incoming, effects, router)
        self._state = state
        self._expected = expected
        status, notes = state.status, state.notes
        if status is None and (source := printable_header(incoming.envelope, h.SOURCE)):
            notes = {_ORIGINATOR: [source, printable_header(incoming.envelope, h.REQUEST_ID)]}
        self._transition = Transition(
            state.fields,
            status if status and state.closed else "running",
            state.closed,
            effects.messages,
            state.timeouts.copy(),
            notes,
        )
        self._sent: list[tuple[Outgoing, type]] = []
        """These are noted only for a process that hears of failures."""
        self._paged_requests: list[Outgoing] = []
        """These are no effects of the transition, and its history lists them all the same."""
        self._new_links: set[tuple[str, str]] = set()

    @property
    def is_new(self) -> bool:
        """Whether this message starts the saga."""
        return self._state.status is None

    @property
    def is_complete(self) -> bool:
        """Whether the saga has completed, before this message or through `mark_complete`."""
        return self._transition.closed

    @property
    def tick_time(self) -> datetime:
        """The time that this tick of a recurring timeout is for: in its zone, or in UTC for `every`."""
        envelope = self._incoming.envelope
        if (recurrence := envelope.text(h.RECURRENCE)) is None:
            raise UsageError(
                f"This {envelope.type_name} is no tick of a recurring timeout, so it has no tick_time. "
                "Use context.now."
            )
        return Recurrence.read(recurrence).local(tick_time(envelope.text(h.TICK_TIME)))

    def mark_complete(self) -> None:
        """End the saga. Its timeouts are cancelled; its messages still leave."""
        self._effects.check_open()
        transition = self._transition
        if SCATTERS in (notes := transition.notes or {}):
            for id in notes[SCATTERS].keys() - self._state.notes.get(SCATTERS, {}).keys():
                raise self._never_gathered(notes[SCATTERS][id]["name"])
        if not transition.closed:
            transition.status, transition.closed = "completed", True

    @overload
    def request_timeout(self, message: object, *, after: timedelta, name: str | None = None) -> None: ...
    @overload
    def request_timeout(self, message: object, *, at: datetime, name: str | None = None) -> None: ...
    @overload
    def request_timeout(
        self, message: object, *, cron: str, timezone: str | ZoneInfo, name: str | None = None
    ) -> None: ...
    @overload
    def request_timeout(self, message: object, *, every: timedelta, name: str | None = None) -> None: ...
    def request_timeout(
        self,
        message: object,
        *,
        after: timedelta | None = None,
        at: datetime | None = None,
        cron: str | None = None,
        timezone: str | ZoneInfo | None = None,
        every: timedelta | None = None,
        name: str | None = None,
    ) -> None:
        """Have the message come back to this instance. It replaces any timeout of the same name.

        With `cron` or `every`, it comes at each tick until it is cancelled or replaced, or the saga ends.
        """
        process, kind = self._expected.process, self._router.codec(message).name
        if kind not in self._expected.timeouts:
            raise ConfigurationError(
                f"{process} has no handler for the timeout {kind}. Add one with on_timeout."
            )
        if self._state.closed:
            raise UsageError(
                f"This {process} has completed, so the timeout {kind} would never fire. Remove it."
            )
        if cron is None and every is None and timezone is None:
            recurrence, due_at = None, self._due_at(after, at)
        elif after is None and at is None:
            now = due_millis(self.now)
            recurrence = Recurrence.checked(f"The timeout {kind} of {process}", cron, timezone, every, now)
            due_at = recurrence.after(now)
        else:
            raise UsageError(
                f"The timeout {kind} has after= or at=, which come once, so it takes no cron=, timezone= or "
                "every=. To begin later, ask for the recurring one in the handler of a first."
            )
        if name is not None:
            self.cancel_timeout(check_sent_name("A timeout's name", name))
        live, address = self._transition.timeouts, self._state.address
        limits.check(f"This {process}", len(live) + 1, limits.EFFECTS, "Cancel some.", "live timeouts")
        # The instance is in the id, or a key's next saga could take over a row that is being deleted.
        effect = self._effects.add(message, to=self._router.endpoint, headers=None, salt=(address.instance,))
        timeout = as_timeout(effect, address, due_at, name)
        live.add(timeout if recurrence is None else as_recurring(effect, timeout, address, recurrence))

    def cancel_timeout(self, which: str | type) -> None:
        """Cancel the timeout with this name, or all of this type. Having none is not an error."""
        self._effects.check_open()
        if isinstance(which, str):
            self._transition.timeouts.cancel_all(("name", which))
        elif isinstance(class_of(which), type):
            self._transition.timeouts.cancel_all(("type", type_name(which)))
        else:
            raise UsageError(f"cancel_timeout takes a name or a class, not a {type(which).__name__} object.")

    def link(self, name: str, value: str | int | UUID | None) -> None:
        """Let handlers with `linked_by=name` find this saga by the value. None or blank links nothing."""
        self._effects.check_open()
        check_sent_name("A link's name", name)
        if value is None or (isinstance(value, str) and not value.strip()):
            return
        pair, held, new = (name, key_text(value, f"The link {name}")), self._state.links, self._new_links
        if pair in held or pair in new:
            return
        process = self._expected.process
        limits.check(f"This {process}", len(held) + len(new) + 1, limits.LINKS, "Link fewer values.", "links")
        new.add(pair)
        instance, data_type, key = self._state.address
        link = Link(*pair, data_type, key, instance)
        self._effects.messages.append(link_effect(link, self._router.endpoint, to_millis(self.now)))

    def reply_to_originator(self, message: object, *, headers: Mapping[str, str] | None = None) -> None:
        """Answer whoever sent the message that started this saga, as `reply` would have done then."""
        if (originator := (self._transition.notes or {}).get(_ORIGINATOR)) is None:
            raise InvalidMessageError(
                f"This {self._expected.process} has no originator to reply to: its starting message had no "
                f"{h.SOURCE} header, or an older release started it. Use context.send for this saga."
            )
        self._reply(message, originator[0], originator[1], headers)

    def scatter(
        self, requests: Iterable[object], *, name: str, within: timedelta, to: str | None = None
    ) -> None:
        """Send each request to `to`, or by its route. The `on_gather` of this name gets the outcome."""
        self._effects.check_open()
        if name not in self._expected.gathers:
            raise ConfigurationError(
                f"{self._expected.process} has no handler for the scatter {name!r}. Add one with on_gather."
            )
        if self.is_complete:
            raise self._never_gathered(name)
        if not isinstance(within, timedelta) or within <= timedelta(0):
            raise UsageError(f"The scatter {name!r} has within={within!r}. Pass a timedelta above zero.")
        # A pydantic model is iterable, by its fields.
        if is_record(type(requests)) or not isinstance(requests, Iterable) or not isinstance(to, str | None):
            raise UsageError(f"The scatter {name!r} needs a list of requests, and at most one queue in to=.")
        self._state.now = self.now
        decision = Decision(self._state, self._transition, self._router)
        id, scatter = new_scatter(decision, name, self._incoming)
        messages = compose_requests(decision, id, scatter, requests, to)
        salt = (self._state.address.instance,)
        deadline = self._effects.add(
            gather_codec(name).type(id), to=self._router.endpoint, headers=None, salt=salt
        )
        begin(
            decision,
            id,
            scatter,
            messages,
            deadline,
            due_millis(self.now, within if messages else timedelta(0)),
        )
        if scatter.requests.pages:
            self._paged_requests += messages

    def _never_gathered(self, name: str) -> UsageError:
        return UsageError(
            f"This {self._expected.process} ends, so its scatter {name!r} would never be gathered. "
            "End it in the on_gather handler, or use context.send."
        )

    def _due_at(self, after: timedelta | None, at: datetime | None) -> int:
        if isinstance(after, timedelta) and at is None:
            return due_millis(self.now, after)
        if isinstance(at, datetime) and after is None:
            if at.utcoffset() is None:
                raise UsageError(f"request_timeout got {at}, which has no time zone. Give it a tzinfo.")
            return due_millis(at)
        raise UsageError(
            "request_timeout needs either after= with a timedelta, or at= with a datetime. "
            "To recur, it needs cron= or every=."
        )

    def _add(self, message: object, to: str | None, headers: Mapping[str, str] | None) -> Outgoing | None:
        effect = super()._add(message, to, headers)
        if self._expected.replies and effect is not None:
            # Every ServiceConnect client echoes this header, so replies from any language find their way.
            effect.headers.setdefault(h.REQUEST_ID, str(self._state.address))
        if self._expected.failures and effect is not None:
            self._sent.append((effect, type(message)))
        return effect

"""A process manager: the handlers that share one kind of saga."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from inspect import getmodule
from typing import Any, Generic, Unpack, cast, get_args, get_origin

from servicebus.engine.definition import (
    Default,
    OnMissing,
    SagaDefinition,
    Step,
    Style,
    StyleDescription,
    Upgrade,
)
from servicebus.engine.inputs import Cancel, cancel_name
from servicebus.engine.searchable import searchable_fields
from servicebus.errors import ConfigurationError
from servicebus.formats.notices import notice_codec
from servicebus.formats.record import Fields
from servicebus.formats.scatters import gather_codec
from servicebus.messages.checks import check_count, check_duration, check_name
from servicebus.messages.codec import MessageCodec, StateCodec, message_codec
from servicebus.messages.names import class_of
from servicebus.pipeline.functions import UserFunction, message_types_of, name_of
from servicebus.pipeline.retry import RetryPolicy, check_policy
from servicebus.ports.store import ISagaStore
from servicebus.processes.answers import scatter_step_name, scatter_steps
from servicebus.processes.context import Expectations
from servicebus.processes.data import Data, check_data_class
from servicebus.processes.failures import Failed, verify
from servicebus.processes.gather import Gathered, Gatherer
from servicebus.processes.registrars import Options, Registrar, RegistrarOf, Role, check_options
from servicebus.processes.scatter import pages_of
from servicebus.processes.steps import (
    Correlation,
    Decider,
    HandlerDescription,
    cancel,
    describe,
    key_finder,
    types_within,
)


class _ProcessStyle(Style):
    def pages_in(self, notes: Fields) -> Collection[str]:
        return pages_of(notes)


class Process(Generic[Data]):
    """A kind of saga: its state, and what each message does to it. Give it to `Bus.include`."""

    starts_with: Registrar[Data]
    """Registers a handler whose message starts the saga if there is none with its key."""
    handles: Registrar[Data]
    """Registers a handler whose message needs the saga to exist."""
    on_timeout: Registrar[Data]
    """Registers a handler for a message given to `context.request_timeout`."""
    on_reply: Registrar[Data]
    """Registers a handler for the reply to a message that the saga sent."""
    on_failure: RegistrarOf[Data, Failed[Any]]
    """Registers a handler that hears when a message that the saga sent is parked."""
    on_cancel: RegistrarOf[Data, str]
    """Registers the handler that `bus.cancel` runs. It is given the reason."""

    def __init__(
        self,
        name: str,
        data: type[Data],
        *,
        correlate_by: Correlation = "correlation_id",
        data_type: str | None = None,
        store: ISagaStore | str | None = None,
        on_missing: OnMissing = "retry",
        restart: bool = True,
        retry: RetryPolicy | None = None,
        keep_completed: timedelta | Default | None = Default.BY_STORE,
        archive: ISagaStore | str | None = None,
        history: bool = True,
        version: int = 1,
        upgrade: Upgrade | None = None,
        searchable: Sequence[str] = (),
    ) -> None:
        self.name = check_name("A process's name", name)
        check_data_class(name, data)
        if not isinstance(keep_completed, Default | None):
            check_duration(f"The keep_completed of {name}", keep_completed)
        if check_count(f"The version of {name}", version) == 1 and upgrade is not None:
            raise ConfigurationError(f"{name} has an upgrade that would never run. Raise its version to 2.")
        self._state = StateCodec(data)
        self._data_class = data
        self._correlate_by = correlate_by
        self._on_missing = _checked_on_missing(name, on_missing)
        self._restart = restart
        self._retry = check_policy(name, retry)
        self._expected = Expectations(name)
        self._definition = SagaDefinition(
            name=name,
            style=_ProcessStyle(StyleDescription("process")),
            data_type=None if data_type is None else check_name(f"The data_type of {name}", data_type),
            store=store,
            keep_completed=keep_completed,
            version=version,
            upgrade=upgrade,
            read=self._state.load,
            state=self._state,
            history=history,
            archive=archive,
            searchable=searchable_fields(name, searchable, self._state),
        )
        self._gatherers: dict[str, Gatherer] = {}
        self._failure_steps: dict[type, Step] = {}
        self._cancel_handler: str | None = None
        self._set_cancel(None, transactional=False)
        self.starts_with = Registrar(partial(self._register, "starts_with"))
        self.handles = Registrar(partial(self._register, "handles"))
        self.on_timeout = Registrar(partial(self._register, "on_timeout"))
        self.on_reply = Registrar(partial(self._register, "on_reply"))
        self.on_failure = RegistrarOf(self._register_failure)
        self.on_cancel = RegistrarOf(self._register_cancel)

    def __repr__(self) -> str:
        return f"Process({self.name!r}, {self._data_class.__name__})"

    def on_gather(self, name: str, /, **options: Unpack[Options]) -> RegistrarOf[Data, Gathered[Any]]:
        """Gives what registers the handler for the outcome of each `context.scatter` with this name."""
        if not isinstance(name, str):
            raise ConfigurationError(
                f"{self.name}.on_gather was given {name_of(name)} before the name of its scatter. "
                'Write on_gather("name")(handler), or use on_gather("name") as a decorator.'
            )
        return RegistrarOf(partial(self._register_gather, name), **options)

    def _register(self, role: Role, handler: object, options: Options) -> None:
        described, decider = self._describe(role, handler, options)
        name = described.name
        for wrapper, verb in ((Failed, "on_failure"), (Gathered, "on_gather")):
            if wrapper in (described.takes, get_origin(described.takes)):
                raise ConfigurationError(f"{name} takes a {wrapper.__name__}. Register it with {verb}.")
        correlation = options.get("correlate_by", described.correlate)
        if (linked_by := options.get("linked_by")) is not None:
            correlation = correlation or check_name(f"The linked_by of {name}", linked_by)
        if correlation is None and role in ("starts_with", "handles"):
            correlation = self._correlate_by
        on_missing = _checked_on_missing(name, options.get("on_missing", self._on_missing))
        restarts = role == "starts_with" and self._restart and not options.get("after_complete")
        by = None if role == "on_timeout" else correlation
        for codec in map(message_codec, message_types_of(described.takes, name)):
            step = self._step(decider, codec, options)
            self._add(
                replace(
                    step,
                    kind="timeout" if role == "on_timeout" else "reply" if role == "on_reply" else "message",
                    key_of=None if by is None else key_finder(by, codec, name),
                    when_missing="start" if role == "starts_with" else on_missing,
                    when_closed="restart" if restarts else step.when_closed,
                    linked_by=linked_by,
                )
            )
            if role == "on_timeout":
                self._expected.timeouts.add(codec.name)
        self._expected.replies |= role == "on_reply"

    def _register_failure(self, handler: object, options: Options) -> None:
        described, decider = self._describe("on_failure", handler, options)
        for cls in types_within(Failed, described, "ChargeCard"):
            with _naming(described.name):
                step = self._step(decider, notice_codec(message_codec(cls).name), options)
            step = replace(step, decide=partial(decider.on_failure, cls), verify=verify, role="failure")
            self._definition.add(step)
            self._failure_steps[class_of(cls)] = step
            self._add_scatter_steps()
            self._expected.failures[class_of(cls)] = step.when_closed == "apply"

    def _register_gather(self, name: str, handler: object, options: Options) -> None:
        described, decider = self._describe("on_gather", handler, options)
        replies = types_within(Gathered, described, "Resized")
        with _naming(described.name):
            step = self._step(decider, gather_codec(check_name("A scatter's name", name)), options)
            replies = [message_codec(cls).hint for cls in replies]
        gatherer = Gatherer(decider, replies, getattr(getmodule(described.function), "__dict__", {}))
        self._add(replace(step, kind="timeout", decide=gatherer, role="gathers"))
        self._gatherers[name] = gatherer
        self._expected.gathers.add(name)
        self._definition.style.has_pages = True
        self._add_scatter_steps()

    def _register_cancel(self, handler: object, options: Options) -> None:
        described, decider = self._describe("on_cancel", handler, options)
        if described.takes not in (None, str):
            raise ConfigurationError(
                f"{described.name} is given the reason. Annotate its first parameter as str."
            )
        if self._cancel_handler is not None:
            raise ConfigurationError(
                f"{self._cancel_handler} and {described.name} are both registered with on_cancel. Merge them."
            )
        transactional = bool(options.get("transactional"))
        self._set_cancel(replace(decider, bare=True), transactional=transactional)
        self._cancel_handler = described.name

    def _describe(self, role: Role, handler: object, options: Options) -> tuple[HandlerDescription, Decider]:
        described = describe(handler, self.name, self._data_class)
        check_options(role, described.name, options)
        function = UserFunction(
            described.function, described.name, options.get("timeout"), limit=options.get("limit")
        )
        return described, Decider(function, self._state, self._expected)

    def _step(self, decider: Decider, codec: MessageCodec[Any], options: Options) -> Step:
        """Make a step that only an address leads to."""
        function = decider.function
        return Step(
            name=function.name,
            codec=codec,
            kind="reply",
            key_of=None,
            when_missing="poison",
            when_closed="apply" if options.get("after_complete") else "skip",
            retry=check_policy(function.name, options.get("retry")) or self._retry,
            decide=decider,
            limit=function.limit,
            transactional=bool(options.get("transactional")),
            blocks=not function.is_async,
        )

    def _add(self, step: Step) -> None:
        self._definition.add(step)
        self._add_scatter_steps()

    def _add_scatter_steps(self) -> None:
        """They depend on all the others, so each registration makes them anew."""
        if not self._gatherers:
            return
        steps = self._definition.steps
        own = [step for step in steps if step.name != scatter_step_name(self.name)]
        steps[:] = [*own, *scatter_steps(self.name, self._gatherers, own, self._failure_steps, self._retry)]

    def _forbid_cancel(self) -> None:
        self._definition.calls.clear()
        self._definition.style = _ProcessStyle(StyleDescription("process"))

    def _set_cancel(self, decider: Decider | None, *, transactional: bool) -> None:
        step = Step(
            name=cancel_name(self.name),
            codec=message_codec(Cancel),
            kind="call",
            key_of=None,
            when_missing="poison",
            when_closed="apply",
            retry=self._retry,
            decide=partial(cancel, decider),
            transactional=transactional,
            blocks=decider is not None and not decider.function.is_async,
            role=None if decider is None else decider.function.name,
        )
        style = self._definition.style
        style.description = replace(style.description, cancel=step)
        self._definition.calls[step.name] = step


@contextmanager
def _naming(handler: str) -> Iterator[None]:
    try:
        yield
    except ConfigurationError as error:
        raise ConfigurationError(f"The handler {handler} cannot be registered. {error}") from None


def _checked_on_missing(owner: str, value: Any) -> OnMissing:
    if value not in get_args(OnMissing):
        raise ConfigurationError(
            f'The on_missing of {owner} is {value!r}. Use "retry", "discard" or "poison".'
        )
    return cast(OnMissing, value)

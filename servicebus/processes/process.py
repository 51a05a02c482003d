"""A process manager: the handlers that share one kind of saga."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from typing import Any, Generic, Literal, TypeAlias, TypedDict, Unpack, cast, get_args, overload

from servicebus.engine.definition import (
    Default,
    OnMissing,
    SagaDefinition,
    Step,
    Style,
    StyleDescription,
    Upgrade,
)
from servicebus.engine.searchable import searchable_fields
from servicebus.errors import ConfigurationError
from servicebus.messages.checks import check_count, check_duration, check_name
from servicebus.messages.codec import StateCodec, message_codec
from servicebus.pipeline.functions import UserFunction
from servicebus.pipeline.retry import RetryPolicy, check_policy
from servicebus.ports.store import ISagaStore
from servicebus.processes.context import Expectations, ProcessContext
from servicebus.processes.data import Data, Message, ProcessHandler, check_data_class
from servicebus.processes.steps import Correlation, Decider, describe, key_finder

Function: TypeAlias = Callable[[Message, Data, ProcessContext], Awaitable[None]]
Role: TypeAlias = Literal["starts_with", "handles", "on_timeout", "on_reply"]


class Options(TypedDict, total=False):
    correlate_by: Correlation
    """The message's field that holds the key, or a function that finds it."""
    linked_by: str
    """Find the saga by this second key. Its value is in the field of that name, or as `correlate_by` says."""
    on_missing: OnMissing
    after_complete: bool
    """Run the handler even if the saga has completed."""
    retry: RetryPolicy
    timeout: timedelta
    """One run may take this long at most."""
    transactional: bool
    """Run it inside a transaction of the store, which is `context.transaction`."""


_ALLOWED: dict[Role, set[str]] = {
    "starts_with": {"correlate_by", "after_complete", "retry", "timeout", "transactional"},
    "handles": set(Options.__annotations__),
    "on_timeout": {"retry", "timeout", "transactional"},
    "on_reply": set(Options.__annotations__),
}


class Registrar(Generic[Data]):
    """Call it with a handler, or use it as a decorator with or without options."""

    def __init__(
        self, register: Callable[[Role, object, Options], None], role: Role, **options: Unpack[Options]
    ) -> None:
        self._register = register
        self._role: Role = role
        self._options = options

    @overload
    def __call__(
        self, handler: ProcessHandler[Data, Message], /, **options: Unpack[Options]
    ) -> ProcessHandler[Data, Message]: ...
    @overload
    def __call__(
        self, handler: Function[Message, Data], /, **options: Unpack[Options]
    ) -> Function[Message, Data]: ...
    @overload
    def __call__(self, /, **options: Unpack[Options]) -> "Registrar[Data]": ...
    def __call__(self, handler: object = None, /, **options: Unpack[Options]) -> object:
        options = self._options | options
        if handler is None:
            return Registrar[Data](self._register, self._role, **options)
        self._register(self._role, handler, options)
        return handler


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
            style=Style(StyleDescription("process")),
            data_type=None if data_type is None else check_name(f"The data_type of {name}", data_type),
            store=store,
            keep_completed=keep_completed,
            version=version,
            upgrade=upgrade,
            read=self._state.load,
            history=history,
            archive=archive,
            searchable=searchable_fields(name, searchable, self._state),
        )
        self.starts_with = Registrar(self._register, "starts_with")
        self.handles = Registrar(self._register, "handles")
        self.on_timeout = Registrar(self._register, "on_timeout")
        self.on_reply = Registrar(self._register, "on_reply")

    def __repr__(self) -> str:
        return f"Process({self.name!r}, {self._data_class.__name__})"

    def _register(self, role: Role, handler: object, options: Options) -> None:
        described = describe(handler, self.name, self._data_class)
        name = described.name
        if unknown := sorted(options.keys() - _ALLOWED[role]):
            raise ConfigurationError(
                f"{role} has no option {unknown[0]}, which {name} was given. "
                f"It takes {', '.join(sorted(_ALLOWED[role]))}."
            )
        correlation = options.get("correlate_by", described.correlate)
        if (linked_by := options.get("linked_by")) is not None:
            correlation = correlation or check_name(f"The linked_by of {name}", linked_by)
        if correlation is None and role in ("starts_with", "handles"):
            correlation = self._correlate_by
        on_missing = _checked_on_missing(name, options.get("on_missing", self._on_missing))
        restarts = role == "starts_with" and self._restart
        function = UserFunction(described.function, name, options.get("timeout"))
        decide = Decider(function, self._state, self._expected)
        by = None if role == "on_timeout" else correlation
        for message_type in described.message_types:
            codec = message_codec(message_type)
            step = Step(
                name=name,
                codec=codec,
                kind="timeout" if role == "on_timeout" else "reply" if role == "on_reply" else "message",
                key_of=None if by is None else key_finder(by, codec, name),
                when_missing="start" if role == "starts_with" else on_missing,
                when_closed="apply" if options.get("after_complete") else "restart" if restarts else "skip",
                retry=check_policy(name, options.get("retry")) or self._retry,
                decide=decide,
                linked_by=linked_by,
                transactional=function.check_transactional(options.get("transactional")),
            )
            self._definition.add(step)
            if role == "on_timeout":
                self._expected.timeouts.add(codec.name)
        self._expected.replies |= role == "on_reply"


def _checked_on_missing(owner: str, value: Any) -> OnMissing:
    if value not in get_args(OnMissing):
        raise ConfigurationError(
            f'The on_missing of {owner} is {value!r}. Use "retry", "discard" or "poison".'
        )
    return cast(OnMissing, value)

"""A workflow's steps, and the digest that pins an instance to them."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence, Set
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from enum import StrEnum
from typing import Final, NoReturn, TypeAlias

from servicebus.pipeline.retry import RetryPolicy
from servicebus.ports.store import ISagaStore
from servicebus.workflows.core import names
from servicebus.workflows.core.errors import DefinitionError
from servicebus.workflows.core.payloads import PayloadContract

MILLISECOND: Final = timedelta(milliseconds=1)
_LONGEST: Final = timedelta(days=36_500)
_JSON: Final = PayloadContract()

Authorize: TypeAlias = Callable[[str, str], bool | Awaitable[bool]]
"""It is given the actor and the action's name."""


class Compensation(StrEnum):
    COMPENSABLE = "compensable"
    NON_COMPENSABLE = "non_compensable"
    """The pivot: it cannot be undone, so it must come last."""


class CancelMode(StrEnum):
    LOCAL_FENCEABLE = "local_fenceable"
    """All its effects commit with its gate: messages, and writes through `context.transaction`."""
    EXTERNALLY_CANCELLABLE = "externally_cancellable"
    RESOLVE_ONLY = "resolve_only"
    """Its effect is in another system, which can only be asked about it."""


class TimeoutPolicy(StrEnum):
    ACCEPT_LATE_SUCCESS = "accept_late_success"
    COMPENSATE_LATE_SUCCESS = "compensate_late_success"


class ResolutionMode(StrEnum):
    POLL = "poll"
    CALLBACK = "callback"
    MANUAL = "manual"


@dataclass(frozen=True, slots=True)
class ResolutionSpec:
    """How an unknown outcome is settled, and how long that may take before a person is called."""

    mode: ResolutionMode | None = ResolutionMode.POLL
    budget: timedelta = timedelta(minutes=10)
    allowed: bool = True


_FORBIDDEN: Final = ResolutionSpec(None, timedelta(0), allowed=False)


@dataclass(frozen=True, slots=True)
class StepDefinition:
    """`owner` is the endpoint that carries it out. It is checked as part of its workflow."""

    name: str
    owner: str
    compensation: Compensation = Compensation.COMPENSABLE
    cancel_mode: CancelMode = CancelMode.LOCAL_FENCEABLE
    resolution: ResolutionSpec | None = None
    """By default it is forbidden for a local step, and `ResolutionSpec()` for the others."""
    timeout: timedelta = timedelta(seconds=30)
    timeout_policy: TimeoutPolicy = TimeoutPolicy.ACCEPT_LATE_SUCCESS
    payload_contract: PayloadContract = _JSON
    """On the first step, this is the contract of the payload that starts the workflow."""
    output_contract: PayloadContract = _JSON

    @property
    def external(self) -> bool:
        return self.cancel_mode != CancelMode.LOCAL_FENCEABLE

    @property
    def compensable(self) -> bool:
        return self.compensation == Compensation.COMPENSABLE

    @property
    def resolving(self) -> ResolutionSpec:
        if self.resolution is None:
            return ResolutionSpec() if self.external else _FORBIDDEN
        return self.resolution if self.resolution.allowed else _FORBIDDEN

    def _fields(self) -> Iterator[str | int]:
        yield from (self.name, self.owner, self.compensation, self.cancel_mode)
        yield from (self.resolving.mode or "", self.resolving.budget // MILLISECOND)
        yield from (self.timeout // MILLISECOND, self.timeout_policy)
        for contract in (self.payload_contract, self.output_contract):
            yield from (contract.content_type, contract.schema_id)


@dataclass(frozen=True)
class WorkflowDefinition:
    """Give it to `Bus.include` on its orchestrator. Only the first three fields are in the digest."""

    name: str
    version: int
    steps: Sequence[StepDefinition]
    _: KW_ONLY
    deprecated: bool = False
    """It still drives its instances, and starts no new ones."""
    cancel_max_attempts: int = 5
    compensate_max_attempts: int = 5
    resolve_max_attempts: int = 10
    """This limit is for each round of polls."""
    data_type: str | None = None
    store: ISagaStore | str | None = None
    """These two say where its instances are, so all its versions must agree on them."""
    retry: RetryPolicy | None = None
    keep_completed: timedelta | None = None
    archive: ISagaStore | str | None = None
    history: bool = True
    authorize: Authorize | None = None
    """For these last five, the highest version that is included speaks for all."""
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        # A set has no order, and so would give each process its own digest.
        if not isinstance(self.steps, Iterable) or isinstance(self.steps, Set):
            self._refuse("definition_type", f"has a {type(self.steps).__name__} for its steps. Pass a list")
        object.__setattr__(self, "steps", tuple(self.steps))
        self._check_kinds()
        self._check_names()
        for what in ("version", "cancel_max_attempts", "compensate_max_attempts", "resolve_max_attempts"):
            self._check_counter(what, getattr(self, what))
        if not self.steps:
            self._refuse("definition_has_no_step", "has no step. Give it one")
        for index, step in enumerate(self.steps):
            if any(earlier.name == step.name for earlier in self.steps[:index]):
                self._refuse("definition_duplicate_step", "appears twice. Rename one", step)
        for step in self.steps:
            self._check_step(step)
        fields = (it for step in self.steps for it in step._fields())
        object.__setattr__(self, "digest", names.digest(self.name, self.version, len(self.steps), *fields))

    def __repr__(self) -> str:
        return f"WorkflowDefinition({self.name!r}, {self.version})"

    def step(self, name: str) -> StepDefinition | None:
        return next((step for step in self.steps if step.name == name), None)

    def _check_runnable(self) -> None:
        for step in self.steps:
            if step.resolving.mode not in (None, ResolutionMode.POLL):
                text = f"resolves by {step.resolving.mode}, which is reserved. Use ResolutionMode.POLL"
                self._refuse("definition_resolution_unsupported", text, step)

    def _check_kinds(self) -> None:
        kinds = {
            "compensation": Compensation,
            "cancel_mode": CancelMode,
            "timeout": timedelta,
            "timeout_policy": TimeoutPolicy,
            "payload_contract": PayloadContract,
            "output_contract": PayloadContract,
        }
        for step in self.steps:
            if not isinstance(step, StepDefinition):
                self._refuse("definition_type", f"has {step!r:.100} for a step. Pass a StepDefinition")
            if not isinstance(step.resolution, ResolutionSpec | None):
                self._refuse("definition_type", "has a resolution that is no ResolutionSpec. Pass one", step)
            wanted = [(what, getattr(step, what), kind) for what, kind in kinds.items()]
            wanted.append(("budget", step.resolving.budget, timedelta))
            wanted.append(("resolution mode", step.resolving.mode or ResolutionMode.POLL, ResolutionMode))
            for what, value, kind in wanted:
                if not isinstance(value, kind):
                    self._refuse("definition_type", f"has the {what} {value!r}. Pass a {kind.__name__}", step)

    def _check_names(self) -> None:
        named: list[tuple[str, str, StepDefinition | None]] = [("name", self.name, None)]
        named += [(what, getattr(step, what), step) for step in self.steps for what in ("name", "owner")]
        for what, value, step in named:
            if (fault := names.identifier_fault(value, 128, names.NAME)) is not None:
                self._refuse(fault[0], f"is wrong: its {what} {fault[1]}", step)

    def _check_counter(self, what: str, value: object) -> None:
        if not isinstance(value, int) or isinstance(value, bool) or value < 1:
            self._refuse("counter_must_start_at_one", f"has the {what} {value!r}. Count from 1")
        if value > names.LARGEST_COUNTER:
            self._refuse("counter_overflow", f"has a {what} above {names.LARGEST_COUNTER:,}. Lower it")

    def _check_step(self, step: StepDefinition) -> None:
        if not step.compensable and step is not self.steps[-1]:
            self._refuse("definition_pivot_not_last", "cannot be undone, and is not last. Move it", step)
        if not step.compensable and step.timeout_policy == TimeoutPolicy.COMPENSATE_LATE_SUCCESS:
            self._refuse("definition_mode_conflict", "cannot be undone. Let it accept a late success", step)
        self._check_time("timeout", step.timeout, step)
        if step.resolving.allowed != step.external:
            text = (
                "is external, and forbids resolution" if step.external else "is local, and has a resolution"
            )
            self._refuse("definition_mode_conflict", f"{text}. Change that, or its cancel_mode", step)
        if step.external and step.resolving.mode is None:
            self._refuse("definition_resolution_missing", "has a resolution with no mode. Use POLL", step)
        if step.external:
            self._check_time("budget", step.resolving.budget, step)

    def _check_time(self, what: str, value: timedelta, step: StepDefinition) -> None:
        if value < MILLISECOND:
            self._refuse("definition_budget_zero", f"has a {what} under 1 ms. Raise it", step)
        if value > _LONGEST:
            self._refuse("counter_overflow", f"has a {what} over 100 years. Lower it", step)

    def _refuse(self, code: str, fault: str, step: StepDefinition | None = None) -> NoReturn:
        workflow = f"workflow {self.name!r:.140}"
        subject = f"The {workflow}" if step is None else f"Step {step.name!r:.140} of the {workflow}"
        raise DefinitionError(code, f"{subject} {fault}.", None if step is None else step.name)

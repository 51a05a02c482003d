"""One input runs its forward handler, and then every undo handler that is asked for. Nothing here does I/O.

- The strongest effect sets the status, wherever it stands: `fail`, then `compensate`, then `complete`.
- After `fail`, the undo handler of the message in hand runs, unless the handler compensated it already.
- If the forward handler raises, nothing counts. If an undo handler raises, the saga is saved as failed.
- A saga that has ended keeps its status, its result and its reason.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from servicebus.dsl.commands.effects import check_transition
from servicebus.dsl.effects import Compensate, Complete, Effect, Fail, short_text
from servicebus.dsl.model import TERMINAL, Context, Saga, Status
from servicebus.dsl.rules import Handler, Rules
from servicebus.errors import TerminalError
from servicebus.formats.record import Fields

_MAX_UNDO_DEPTH: Final = 64


@dataclass(slots=True)
class Change:
    """This is what one handler did."""

    handler: str
    fields: Fields
    status: Status
    version: int
    undoes: bool = False
    effects: list[tuple[int, Effect]] = field(default_factory=list)
    """These leave the saga. Each has its place in the handler's whole list."""
    error: str | None = None


def status_after(effects: Sequence[Effect], otherwise: Status) -> Status:
    kinds = set(map(type, effects))
    if Fail in kinds:
        return "failed"
    if Compensate in kinds:
        return "compensating"
    return "completed" if Complete in kinds else otherwise


class HandlerChain:
    def __init__(self, rules: Rules, saga: Saga[Fields], context: Context) -> None:
        self.changes: list[Change] = []
        self._result: Any = None
        self.reason: str | None = None
        self.failure: Exception | None = None
        """An undo handler raised this."""
        self._rules = rules
        self._saga = saga
        self.context = context

    @property
    def result(self) -> Any:
        return self._result if self.changes[-1].status == "completed" else None

    def forward(self, handler: Handler, message: object) -> None:
        was = self._saga.status
        effects = self._call(handler, message, was, "compensating" if was == "compensating" else "running")
        failing = self.changes[0].status == "failed" and was not in TERMINAL
        self._follow_effects(effects, depth=0)
        # Or `[compensate(message), fail(...)]` would refund twice.
        undone = any(isinstance(it, Compensate) and it.message == message for it in effects)
        undo = self._rules.undo_for(message) if failing and not undone else None
        if undo is not None and self.failure is None:
            self._undo(undo, message, depth=1)
        elif failing:
            self.changes[-1].status = "failed"
        if was in TERMINAL:
            self._result = self.reason = None
            for change in self.changes:
                change.status = was

    def _call(self, handler: Handler, message: object, status: Status, otherwise: Status) -> Sequence[Effect]:
        form, start = self._rules.form, self._saga
        fields = self.changes[-1].fields if self.changes else start.state
        version = start.version + len(self.changes)
        saga = Saga(form.load(fields), start.key, start.id, status, version)
        effects = self._checked(handler, handler.function(saga, message, self.context))
        fields = form.dump(saga.state, fields)
        check_transition(self._rules, handler.name, effects, fields, undoes=bool(self.changes))
        after = status_after(effects, otherwise)
        self.changes.append(Change(handler.name, fields, after, version + 1, undoes=bool(self.changes)))
        return effects

    def _checked(self, handler: Handler, effects: object) -> Sequence[Effect]:
        if effects is None:
            return ()
        if not isinstance(effects, list | tuple):
            raise TerminalError(
                f"{handler.name} returned a {type(effects).__name__}. Return a list of effects."
            )
        for effect in effects:
            if not isinstance(effect, Effect):
                raise TerminalError(
                    f"{handler.name} returned a {type(effect).__name__} among its effects. "
                    "Wrap a message in send or publish."
                )
            if isinstance(effect, Compensate) and self._rules.undo_for(effect.message) is None:
                raise TerminalError(
                    f"{handler.name} compensates {type(effect.message).__name__}, and {self._rules.name} has "
                    "no undo handler for it. Add one with .compensate()."
                )
        return effects

    def _follow_effects(self, effects: Sequence[Effect], depth: int) -> None:
        change = self.changes[-1]
        for place, effect in enumerate(effects):
            if self.failure is not None:
                return
            if isinstance(effect, Complete):
                if change.status == "completed":
                    self._result = effect.result
            elif isinstance(effect, Fail):
                self.reason = effect.reason
            elif isinstance(effect, Compensate):
                self.reason = self.reason or effect.reason
                undo = self._rules.undo_for(effect.message)
                assert undo is not None
                self._undo(undo, effect.message, depth + 1)
            else:
                change.effects.append((place, effect))

    def _undo(self, handler: Handler, message: object, depth: int) -> None:
        try:
            if depth > _MAX_UNDO_DEPTH:
                raise TerminalError(
                    f"Undo handlers are nested more than {_MAX_UNDO_DEPTH} deep. End the cycle."
                )
            effects = self._call(handler, message, "compensating", "compensated")
        except Exception as error:
            last, self.failure = self.changes[-1], error
            text = f"{type(error).__name__}: {short_text(error)}"
            failed = Change(handler.name, last.fields, "failed", last.version + 1, undoes=True, error=text)
            self.changes.append(failed)
            return
        failing = self.changes[-1].status == "failed"
        self._follow_effects(effects, depth)
        if failing:
            self.changes[-1].status = "failed"

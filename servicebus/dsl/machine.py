"""One input's way through a saga's handlers: the forward step, and all the undo steps that it asks for.

Nothing here does I/O or reads a clock.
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

_DEEPEST: Final = 64


@dataclass(slots=True)
class Move:
    """One handler's transition."""

    handler: str
    fields: Fields
    status: Status
    version: int
    undoes: bool = False
    effects: list[tuple[int, Effect]] = field(default_factory=list)
    """Those that leave the saga, each with its place in the handler's whole list."""
    error: str | None = None


def status_after(effects: Sequence[Effect], otherwise: Status) -> Status:
    """The strongest effect decides, wherever it stands."""
    kinds = set(map(type, effects))
    if Fail in kinds:
        return "failed"
    if Compensate in kinds:
        return "compensating"
    return "completed" if Complete in kinds else otherwise


class Run:
    def __init__(self, rules: Rules, saga: Saga[Fields], context: Context) -> None:
        self.moves: list[Move] = []
        self.result: Any = None
        self.reason: str | None = None
        self.failure: Exception | None = None
        """What an undo handler raised."""
        self._rules = rules
        self._saga = saga
        self._context = context

    def forward(self, handler: Handler, message: object) -> None:
        """Raises what the handler does, and then nothing of the run counts."""
        was = self._saga.status
        effects = self._call(handler, message, was, "compensating" if was == "compensating" else "running")
        failing = self.moves[0].status == "failed" and was not in TERMINAL
        self._carry(effects, depth=0)
        # Or `[compensate(message), fail(...)]` would refund twice.
        undone = any(isinstance(it, Compensate) and it.message == message for it in effects)
        undo = self._rules.undo_for(message) if failing and not undone else None
        if undo is not None and self.failure is None:
            self._undo(undo, message, depth=1)
        elif failing:
            self.moves[-1].status = "failed"
        if was in TERMINAL:
            self.result = self.reason = None
            for move in self.moves:
                move.status = was

    def _call(self, handler: Handler, message: object, status: Status, otherwise: Status) -> Sequence[Effect]:
        form, start = self._rules.form, self._saga
        fields, version = (
            self.moves[-1].fields if self.moves else start.state,
            start.version + len(self.moves),
        )
        saga = Saga(form.load(fields), start.key, start.id, status, version)
        effects = self._checked(handler, handler.function(saga, message, self._context))
        fields = form.dump(saga.state, fields)
        check_transition(self._rules, handler.name, effects, fields, undoes=bool(self.moves))
        after = status_after(effects, otherwise)
        self.moves.append(Move(handler.name, fields, after, version + 1, undoes=bool(self.moves)))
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

    def _carry(self, effects: Sequence[Effect], depth: int) -> None:
        move = self.moves[-1]
        for place, effect in enumerate(effects):
            if self.failure is not None:
                return
            if isinstance(effect, Complete):
                if move.status == "completed":
                    self.result = effect.result
            elif isinstance(effect, Fail):
                self.reason = effect.reason
            elif isinstance(effect, Compensate):
                self.reason = self.reason or effect.reason
                undo = self._rules.undo_for(effect.message)
                assert undo is not None
                self._undo(undo, effect.message, depth + 1)
            else:
                move.effects.append((place, effect))

    def _undo(self, handler: Handler, message: object, depth: int) -> None:
        try:
            if depth > _DEEPEST:
                raise TerminalError(f"Undo handlers are nested more than {_DEEPEST} deep. End the cycle.")
            effects = self._call(handler, message, "compensating", "compensated")
        except Exception as error:
            last, self.failure = self.moves[-1], error
            text = f"{type(error).__name__}: {short_text(error)}"
            self.moves.append(Move(handler.name, last.fields, "failed", last.version + 1, True, error=text))
            return
        failing = self.moves[-1].status == "failed"
        self._carry(effects, depth)
        if failing:
            self.moves[-1].status = "failed"

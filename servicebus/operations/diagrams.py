"""Mermaid pictures, made from the tables that the code runs on and from what a saga has recorded."""

import re
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Final

from servicebus.drivers.urls import redact
from servicebus.engine.definition import SagaDefinition
from servicebus.operations.definitions import RegisteredSaga, StepDescription
from servicebus.operations.history import Timeline

LONGEST_HISTORY: Final = 100
"""Transitions. Mermaid refuses a text of over 50,000 characters."""
_LABEL: Final = 80
_EFFECTS: Final = 5


def definition_diagram(saga: RegisteredSaga) -> str:
    """What a handler sends, and whether it ends the saga, is in its code and so is not drawn."""
    if saga.style.plans:
        return _diagram("flowchart TD", _workflow(saga.definition.name, saga.steps()))
    return _diagram("flowchart LR", _inputs(saga.definition))


def history_diagram(timeline: Timeline) -> str:
    return _diagram("sequenceDiagram", _history(timeline))


def _inputs(saga: SagaDefinition) -> Iterator[str]:
    style = saga.style.description
    yield f'saga(["{_text(saga.name)}"])'
    for number, step in enumerate(it for it in saga.steps if it.role != "internal"):
        # Any message of a pure saga may be a reply, so only one that has no key of its own is called one.
        reply = step.kind == "reply" and not (style.any_message_may_be_a_reply and step.key_of)
        role = "timeout" if step.kind == "timeout" else "reply" if reply else "handles"
        role = "starts" if step.when_missing == "start" else step.role or role
        notes = [role if step.takes_answers else f"{role}: {_text(step.name)}"]
        notes += [f"found by {_text(step.linked_by)}"] if step.linked_by else []
        notes += ["also after it ends"] if step.when_closed == "apply" and not step.takes_answers else []
        notes += ["can be undone"] if step.codec.type in style.undoable else []
        arrow = {"starts": "==>", "timeout": "-.->", "failure": "-.->"}.get(role, "-->")
        yield f'in{number}["{_text(step.codec.name)}"] {arrow}|"{", ".join(notes)}"| saga'
    for number, name in enumerate(style.signals):
        yield f'signal{number}[/"{_text(name)}"/] -->|"signal"| saga'
    if style.cancel is not None and style.cancel.role is not None:
        yield f'cancel[/"cancel"/] -->|"{_text(style.cancel.role)}"| saga'


def _workflow(name: str, steps: list[StepDescription]) -> Iterator[str]:
    yield f'start(["{_text(name)}"]) --> step0'
    for number, step in enumerate(steps):
        facts = [f"by {_text(step.owner)}", f"timeout {timedelta(seconds=step.timeout_seconds)}"]
        facts += ["external"] * step.external + ["cannot be undone"] * (not step.compensable)
        yield f'step{number}["{_text(step.name)}<br>{", ".join(facts)}"]'
        yield f"step{number} --> " + (f"step{number + 1}" if step is not steps[-1] else 'done(["completed"])')
        if number:
            yield f'step{number} -.->|"rejected"| undo{number - 1}'
        else:
            yield 'step0 -.->|"rejected"| undone(["compensated"])'
        if step is not steps[-1]:
            yield f'undo{number}["undo {_text(step.name)}"] -.-> ' + (
                f"undo{number - 1}" if number else "undone"
            )


def _history(timeline: Timeline) -> Iterator[str]:
    yield "participant bus as Bus"
    yield f"participant saga as {_text(timeline.saga)} {_text(timeline.key)}"
    queues: dict[str, str] = {}
    if timeline.next or not timeline.entries:
        yield f"Note over bus,saga: {'Earlier ones are left out' if timeline.next else 'It has no history'}"
    for entry in reversed(timeline.entries):
        yield f"bus->>saga: {entry.version}. {_text(entry.message_type)}"
        error = f"<br>{_text(entry.error)}" if entry.error else ""
        yield f"Note over saga: {entry.at:%Y-%m-%d %H:%M:%S} UTC<br>{_text(entry.status)}{error}"
        for effect in entry.effects[:_EFFECTS]:
            to = "saga" if effect.kind == "timeout" else "bus"
            if to == "bus" and effect.to is not None:
                if effect.to not in queues:
                    queues[effect.to] = f"queue{len(queues)}"
                    yield f"participant {queues[effect.to]} as {_text(effect.to)}"
                to = queues[effect.to]
            due = f", due {effect.due_at:%Y-%m-%d %H:%M:%S} UTC" if effect.due_at else ""
            yield f"saga--){to}: {_text(effect.type)}{due}"
        if len(entry.effects) > _EFFECTS:
            yield f"Note over saga: and {len(entry.effects) - _EFFECTS:,} more"


def _text(text: str) -> str:
    """Whatever Mermaid, Markdown, HTML or a terminal could act on becomes a character code."""
    text = redact(text)
    text = text if len(text) <= _LABEL else f"{text[:_LABEL]}..."
    text = "".join(it if it.isprintable() else " " for it in text).strip() or " "
    return re.sub(
        r"[^\w .,-]|^ |(?<=direction) |(?<![^\W_])_|_(?![^\W_])", lambda it: f"#{ord(it[0])};", text
    )


def _diagram(kind: str, lines: Iterable[str]) -> str:
    return f"{kind}\n" + "".join(f"    {line}\n" for line in lines)

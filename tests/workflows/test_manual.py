import re
from pathlib import Path
from typing import get_args

from servicebus.workflows import Status
from servicebus.workflows.core.states import TRANSITIONS, FailureCode

PAGE = (Path(__file__).parents[2] / "docs" / "workflows.md").read_text(encoding="utf-8")


def state_diagram(transitions):
    lines = [f"[*] --> {Status.RUNNING}"]
    for source, targets in transitions.items():
        label = ": operator" if source == Status.MANUAL_INTERVENTION else ""
        lines += [f"{source} --> {it}{label}" for it in Status if it in targets]
        lines += [f"{source} --> [*]"] * source.terminal
    return "stateDiagram-v2\n" + "".join(f"    {line}\n" for line in lines)


def test_the_manual_draws_the_state_machine_from_the_table():
    [drawn] = re.findall(r"^```mermaid\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)

    assert drawn == state_diagram(TRANSITIONS)
    assert drawn != state_diagram({**TRANSITIONS, Status.COMPLETED: {Status.RUNNING}})
    edges = re.findall(r"(\w+) --> (\w+)", drawn)
    assert sorted(edges) == sorted((source, it) for source, targets in TRANSITIONS.items() for it in targets)


def test_the_manual_says_what_to_do_for_every_failure_code():
    table = PAGE.partition("| `failure_code` |")[2].partition("\n\n")[0]
    listed = {code for row in table.splitlines()[2:] for code in re.findall(r"\w+", row.split("|")[1])}

    # mypy holds every escalation to this type.
    assert listed == set(get_args(FailureCode))

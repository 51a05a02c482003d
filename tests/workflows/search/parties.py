"""What really happened to a step, and all that honest handlers, providers and operators may say of it.

A provider does a thing once for its key, and refuses that key for ever once anyone was told that it will not
happen. A request may take effect at any later time, so it stays `ASKED` until somebody learns its fate. A
local handler has no such help: each run that succeeds takes effect, and only the gate can prevent that.
"""

from typing import NamedTuple

from servicebus.workflows import (
    AlreadyTerminal,
    CancelConfirmed,
    Fact,
    Halted,
    Phase,
    Rejected,
    ResolutionPending,
    Status,
    Succeeded,
    Unknown,
)
from tests.workflows.search.invariants import require

NOTHING, ASKED, DONE, REFUSED = "nothing", "asked", "done", "refused"


class Truth(NamedTuple):
    effect: str = NOTHING
    undo: str = NOTHING


def admitted(truth, phase):
    """An external gate has saved its intent, so the handler's request may leave at any moment from now."""
    if phase == Phase.EXECUTE and truth.effect == NOTHING:
        return truth._replace(effect=ASKED)
    if phase == Phase.COMPENSATE:
        require(truth.effect == DONE, 4, "a step that had no effect is compensated")
        return truth if truth.undo == DONE else truth._replace(undo=ASKED)
    return truth


def verdicts(truth):
    """What a provider or an operator can say for sure of the execute, each with what then holds."""
    if truth.effect in (ASKED, DONE):
        yield Succeeded(), truth._replace(effect=DONE)
    if truth.effect != DONE:
        yield Rejected(), truth._replace(effect=REFUSED)


def settlements(truth, heard):
    """An operator can see that a silent owner has had no effect, but not that its execute will never run."""
    for verdict, after in verdicts(truth):
        yield verdict, after if heard or verdict == Succeeded() else truth


def outcomes(step, phase, target, truth):
    if not step.external:
        return _local(phase, truth)
    if target == Phase.COMPENSATE:
        found = [(Succeeded(), truth._replace(undo=DONE))] if truth.undo != NOTHING else []
        # The undo is tried again under the same key, so "not undone" may be out of date when it is saved.
        found += [(Rejected(), truth)] if phase == Phase.RESOLVE else []
        return [*found, (Unknown(), truth), (Halted(), truth)]
    fates = [*verdicts(truth), (Halted(), truth)]
    if phase != Phase.CANCEL:
        return [*fates, (Unknown(), truth)]
    stopped = [(CancelConfirmed(), after) for fate, after in fates if fate == Rejected()]
    return [
        *stopped,
        *((AlreadyTerminal(fate), after) for fate, after in fates),
        (ResolutionPending(), truth),
    ]


def _local(phase, truth):
    if phase == Phase.COMPENSATE:
        require(truth == (DONE, NOTHING), 4, "a step is compensated twice, or had no effect")
        undone = truth._replace(undo=DONE)
        return [(Succeeded(), undone), (Halted(), truth), (Unknown(), truth), (Unknown(), undone)]
    require(phase == Phase.EXECUTE, 4, f"a local step is asked to {phase}")
    require(truth.effect != DONE, 4, "a step is executed twice")
    found = [(Rejected(), truth), (Halted(), truth), (Unknown(), truth)]
    if truth.effect == REFUSED:
        return found
    done = truth._replace(effect=DONE)
    return [(Succeeded(), done), *found, (Halted(), done)]


def fences(target, status, terminal):
    """Whether an answer promises that the execute never takes effect."""
    return target == Phase.EXECUTE and (terminal or status) in (Fact.REJECTED, Fact.CANCEL_CONFIRMED)


def check_fence(truth):
    require(truth.effect in (NOTHING, REFUSED), 4, "an execute can take effect after its fence")


def check_answer(command, result):
    refused = result and result.reason == "compensation_contract_violation"
    require(not (command.ruling and refused), 9, "a settled success cannot be undone")


def check_ending(status, truth):
    if status == Status.COMPLETED:
        require(truth == (DONE, NOTHING), 2, f"completed, and a step has {truth}")
    elif status == Status.COMPENSATED:
        clean = truth.effect in (NOTHING, REFUSED) or truth.undo == DONE
        require(clean, 2, f"compensated, and a step has {truth}")

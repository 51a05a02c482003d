"""Random runs with none of the exhaustive search's shortcuts: real messages, inboxes, crashes and a clock.

In every fourth run the owners also lie, with any answer to any attempt. Only the invariants that need no
honesty are held then.
"""

from copy import copy
from datetime import timedelta
from random import Random
from typing import get_args

import msgspec

from servicebus.workflows import Fact, Phase, Succeeded
from servicebus.workflows.core import triggers
from servicebus.workflows.core.gate import Gate
from servicebus.workflows.core.instance import Action, ActionName
from servicebus.workflows.core.protocol import Result, check_command
from servicebus.workflows.core.states import ANSWERS, FATES
from tests.workflows.search import parties
from tests.workflows.search.invariants import EPOCH, KEY, MANUAL, UNDER_WAY, commit, most_timers, require
from tests.workflows.search.shapes import define, describe, shapes
from tests.workflows.search.summaries import heard

_SHAPES = shapes(3)
_EVENTS = 150


def walk(seed, tally):
    run = _Run(seed, tally)
    try:
        run.run()
    except Exception as error:
        error.add_note(
            f"In {describe(run.definition)}. Replay: python -m tests.workflows.search --seed {seed}"
        )
        error.add_note("\n".join(f"{what}: {_brief(it)}" for what, it in run.trace))
        raise
    tally.counts["runs"] += 1
    return run.instance


class _Owner:
    def __init__(self, definition):
        self.gate, self.truth, self.fenced = Gate(definition.digest), parties.Truth(), False
        self.misled = False
        self.inbox = {}  # It has the answer to each command.


class _Run:
    def __init__(self, seed, tally):
        self.random = random = Random(seed)
        self.tally, self.honest, self.now = tally, seed % 4 != 3, EPOCH
        shape = _SHAPES[seed // 4 % len(_SHAPES)]
        self.definition = define(shape, [random.randint(1, 3) for _ in range(3)])
        self.owners = {step.name: _Owner(self.definition) for step in self.definition.steps}
        self.network, self.calls, self.commands, self.timers, self.trace = [], [], {}, {}, []
        self.queued = []
        self.faults, self.haste = random.choice([0.05, 0.15, 0.3]), random.choice([0.3, 1, 3])
        # The steps before this one mostly go well, or long plans would be rare.
        self.trouble = random.choice("ABBCCCC")
        # That step's owner may be down until an operator has given up on it.
        self.down = self.trouble if random.random() < 0.1 else None
        deadline = EPOCH + timedelta(seconds=random.randint(1, 300)) if random.random() < 0.3 else None
        self._take(triggers.start(self.definition, KEY, None, deadline, EPOCH))

    def run(self):
        for _ in range(self.random.randint(_EVENTS // 4, _EVENTS)):
            instance = self.instance
            if instance.status.terminal and not self.network and not self.calls:
                break
            self.now += timedelta(seconds=self.random.choice([0, 0, 1, 20]))
            calm = instance.plan is None and instance.current_step < self.trouble
            weights = {
                self._deliver: 8 * bool(self.network),
                self._go_on: 8 * bool(self.calls),
                self._fire: self.haste / 5 if calm or instance.plan else self.haste,
                self._operate: 6 if instance.paused or instance.status == MANUAL else 1,
                self._lie: 0 if self.honest else 0.5,
            }
            self.random.choices(list(weights), list(weights.values()))[0]()
        self._leave_to_timers()
        # However late a command comes, the ending must stay true.
        for command in list(self.commands.values()):
            self._admit(command)
        for command in [
            it for it in self.commands.values() if it.identity.phase == Phase.CANCEL and it.ruling
        ]:
            self._commit(self.owners[command.identity.step].inbox[command.identity.command_id])
        # Without these, few lies would be about an operator's word.
        for command in [it for it in self.commands.values() if it.ruling and not self.honest] * 2:
            self._commit(self._any_answer(command.identity))
        for owner in self.owners.values() if self.honest else ():
            parties.check_ending(self.instance.status, owner.truth)

    def _befalls(self, fault):
        if befalls := self.random.random() < self.faults:
            self.tally.counts[fault] += 1
            self.trace.append((fault, None))
        return befalls

    def _deliver(self):
        message = self.network.pop(self.random.randrange(len(self.network)))
        if message.identity.step == self.down:
            self.queued.append(message)
            return
        if self.random.random() < 0.4 and self._befalls("losses"):
            return
        if self._befalls("duplicates"):
            self.network.append(message)
        if isinstance(message, Result):
            self._commit(message)
        else:
            self._admit(message)

    def _admit(self, command):
        self.trace.append(("arrives", command))
        step, owner = check_command(self.definition, command), self.owners[command.identity.step]
        if command.identity.command_id in owner.inbox:
            return
        if not self.honest and command.ruling and command.identity.target_phase == Phase.COMPENSATE:
            # A gate takes the orchestrator's word for a success, which a lie may have given it.
            owner.misled |= owner.truth.effect != parties.DONE
            owner.truth = owner.truth._replace(effect=parties.DONE)
        gate = copy(owner.gate)
        answer = gate.admit(step, command)
        replayed = (again := copy(owner.gate)).admit(step, command)
        require((again, replayed) == (gate, answer), 5, "a crash before the gate's commit changes it")
        require(answer is not True or not self._is_over(command), 9, "a handler starts after the end")
        owner.gate = gate
        if answer is not True:
            self._answer(owner, command, answer)
        elif step.external:
            owner.truth = parties.admitted(owner.truth, command.identity.phase)
            self.calls.append((step, command, None))
        else:
            self._answer(owner, command, gate.record(step, command, self._call(step, command)))
        if owner.fenced and not owner.misled:
            parties.check_fence(owner.truth)

    def _is_over(self, command):
        """Whether it is work for an instance that has ended, and whose notices the gate has answered."""
        identity, instance = command.identity, self.instance
        notices = [it for it in instance.attempts if it.step == identity.step and it.is_notice]
        ended = self.honest and instance.status.terminal and all(it.outcome for it in notices)
        return ended and identity.phase == identity.target_phase

    def _go_on(self):
        step, command, outcome = self.calls.pop(self.random.randrange(len(self.calls)))
        owner = self.owners[step.name]
        if self._befalls("crashes between saves"):
            self.network.append(command)
        elif outcome is None:
            self.calls.append((step, command, self._call(step, command)))
        elif command.identity.command_id not in owner.inbox:
            self._answer(owner, command, owner.gate.record(step, command, outcome))

    def _call(self, step, command):
        identity, owner = command.identity, self.owners[step.name]
        choices = parties.outcomes(step, identity.phase, identity.target_phase, owner.truth)
        most = 2 if identity.target_phase == Phase.COMPENSATE else 15 if step.name < self.trouble else 1
        weights = [most if Succeeded() in (it, getattr(it, "outcome", None)) else 1 for it, _ in choices]
        outcome, owner.truth = self.random.choices(choices, weights)[0]
        self.trace.append((f"{outcome} from", command))
        return outcome

    def _answer(self, owner, command, result):
        owner.inbox[command.identity.command_id] = result
        if self.honest:
            parties.check_answer(command, result)
        if result:
            self.network.append(result)
            owner.fenced |= parties.fences(
                command.identity.target_phase, result.status, result.terminal_status
            )
        if owner.fenced and not owner.misled:
            parties.check_fence(owner.truth)

    def _lie(self):
        self._commit(self._any_answer(self.random.choice(list(self.commands.values())).identity))

    def _any_answer(self, identity):
        status = self.random.choice(sorted(ANSWERS[identity.phase]))
        terminal = self.random.choice(sorted(FATES)) if status == Fact.ALREADY_TERMINAL else None
        return Result(identity, status, terminal)

    def _fire(self):
        armed = [timer.id for timer in self.instance.timers.values()]
        timer = self.random.choice(armed if armed and self.random.random() < 0.8 else list(self.timers))
        require(not self._commit(timer) or timer in armed, 5, "a dropped timer has an effect")

    def _operate(self):
        name, verdict = self.random.choice(get_args(ActionName)), None
        if name in ("pause", "close") and self.random.random() < 0.8:
            name = "resume"
        owner = self.owners[self.instance.current_step]
        truth = owner.truth
        if name == "settle":
            outcome, truth = self.random.choice(
                list(parties.settlements(truth, heard(self.instance, self.instance.current_step)))
            )
            verdict = outcome.fact
        if self._commit(self._action(name, verdict)):
            owner.truth = truth
            if name in ("settle", "close"):
                self.network, self.queued, self.down = self.network + self.queued, [], None

    def _action(self, name, verdict=None):
        return Action(name, "operator", "search", f"op-{len(self.instance.actions)}", self.now, verdict)

    def _leave_to_timers(self):
        self._commit(self._action("resume"))
        if self.instance.status in UNDER_WAY:
            for _ in range(most_timers(self.definition)):
                if self.instance.status in UNDER_WAY:
                    self._commit(self.random.choice(list(self.instance.timers.values())).id)
            require(self.instance.status == MANUAL, 7, "timers alone do not call a person")

    def _commit(self, input):
        self.trace.append(("orchestrator gets", input))
        moves = commit(self.definition, self.instance, input, self.now, self.tally, honest=self.honest)
        if moves is not None:
            armed = {timer.id for timer in self.instance.timers.values()}
            new = {timer.id for timer in moves.instance.timers.values()} - armed
            require(not new & self.timers.keys(), 5, "a timer's id is used again")
            self._take(moves)
        return moves is not None

    def _take(self, moves):
        self.instance = moves.instance
        self.timers.update(dict.fromkeys(timer.id for timer in moves.instance.timers.values()))
        for command in moves.commands:
            new = command.identity
            require(new.command_id not in self.commands, 5, "a command's id is used again")
            for old in (it.identity for it in self.commands.values() if it.identity.step == new.step):
                same = (old.phase == new.phase) == (old.effect_id == new.effect_id)
                require(same, 4, "a provider is given the wrong key")
            self.commands[new.command_id] = command
            self.network.append(msgspec.json.decode(msgspec.json.encode(command), type=type(command)))


def _brief(it):
    if (identity := getattr(it, "identity", None)) is None:
        return it or ""
    said = (it.status, it.terminal_status or "") if isinstance(it, Result) else ()
    return " ".join((identity.step, identity.phase, str(identity.attempt), *said))

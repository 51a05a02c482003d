"""The workflows that an endpoint orchestrates, and the steps that it carries out."""

from servicebus.engine.definition import SagaDefinition
from servicebus.errors import UsageError
from servicebus.workflows.core.definition import WorkflowDefinition
from servicebus.workflows.core.errors import DefinitionError
from servicebus.workflows.orchestrator import Orchestrator
from servicebus.workflows.participant import Participant
from servicebus.workflows.storing import gate_name


class Workflows:
    def __init__(self) -> None:
        self.orchestrators: dict[str, Orchestrator] = {}
        self._participants: dict[str, Participant] = {}

    def add(self, part: WorkflowDefinition | Participant) -> SagaDefinition | None:
        """Register the part, and give the saga that the engine must now run too, if there is one."""
        if isinstance(part, Participant):
            if self._participants.setdefault(part._definition.name, part) is not part:
                text = f"Step {part._step.name!r} of {part._workflow!r} has two handlers. Keep one."
                raise DefinitionError("handler_duplicate", text, part._step.name)
            return part._definition
        if (orchestrator := self.orchestrators.get(part.name)) is not None:
            orchestrator.add(part)
            return None
        orchestrator = self.orchestrators[part.name] = Orchestrator(part)
        return orchestrator.saga

    def orchestrator_of(self, definition: WorkflowDefinition) -> Orchestrator:
        orchestrator = self.orchestrators.get(definition.name)
        included = orchestrator.versions.get(definition.version) if orchestrator else None
        if orchestrator is None or included is None or included.digest != definition.digest:
            raise UsageError(f"{definition!r} is not orchestrated by this bus. Call bus.include first.")
        return orchestrator

    def participating_in(self) -> list[WorkflowDefinition]:
        return [part._workflow for part in self._participants.values()]

    def check(self, endpoint: str) -> None:
        for part in self._participants.values():
            if part._step.owner != endpoint:
                text = f"{part!r} is owned by {part._step.owner!r}, and is included in {endpoint!r}. Move it."
                raise DefinitionError("handler_mismatch", text, part._step.name)
        known = self.participating_in()
        known += [it for orchestrator in self.orchestrators.values() for it in orchestrator.versions.values()]
        for workflow in known:
            for step in (step for step in workflow.steps if step.owner == endpoint):
                owner = self._participants.get(gate_name(workflow, step.name))
                if owner is None:
                    text = (
                        f"{endpoint!r} owns step {step.name!r} of {workflow!r}. Include a Participant for it."
                    )
                    raise DefinitionError("handler_missing", text, step.name)
                if owner._workflow.digest != workflow.digest:
                    text = (
                        f"{workflow!r} is here twice, with other steps. Give the changed one a new version."
                    )
                    raise DefinitionError("definition_digest_conflict", text)

"""A caller can wait for an instance, whichever worker is driving it."""

from datetime import timedelta
from functools import partial

from servicebus.engine.draft import erased
from servicebus.engine.watching import NotYet, Watcher
from servicebus.errors import SagaNotFoundError
from servicebus.formats.record import Loaded
from servicebus.workflows.core.instance import WorkflowInstance
from servicebus.workflows.core.states import Status
from servicebus.workflows.storing import read


class Waiters:
    """They wait as those of any saga do. A worker in the same process also spares them the pause."""

    def __init__(self) -> None:
        self._watcher: Watcher | None = None

    def tell(self, instance: WorkflowInstance) -> None:
        if self._watcher is not None and _at_rest(instance):
            self._watcher.read_now(instance.key)

    async def wait(self, watcher: Watcher, workflow: str, key: str, timeout: timedelta) -> WorkflowInstance:
        self._watcher = watcher
        return await watcher.wait(key, partial(_judge, workflow, key), timeout)


def _judge(workflow: str, key: str, loaded: Loaded | None) -> WorkflowInstance | NotYet:
    if loaded is None:
        raise SagaNotFoundError.of(workflow, key)
    if loaded.erased:
        raise erased(workflow, key)
    if _at_rest(instance := read(WorkflowInstance, loaded.fields, key)):
        return instance
    status = "paused" if instance.paused else instance.status
    return NotYet(
        f"Workflow {workflow} {key!r} is still {status} at step {instance.current_step}",
        "Wait again, or check that step's owner.",
    )


def _at_rest(instance: WorkflowInstance) -> bool:
    return instance.status.terminal or instance.status == Status.MANUAL_INTERVENTION

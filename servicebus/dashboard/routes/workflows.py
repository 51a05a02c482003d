"""The routes for an operator's actions on a workflow."""

from typing import Annotated, Literal
from uuid import uuid4

from msgspec import Meta, Raw, field

from servicebus.dashboard.api import Api
from servicebus.dashboard.routing import route
from servicebus.dashboard.shapes import Asked, Strict, Text
from servicebus.errors import UsageError
from servicebus.operations.workflows import InstanceView, Workflow
from servicebus.workflows.client import Signature
from servicebus.workflows.core.instance import ActionName


class ActionCall(Asked, frozen=True):
    """Only `settle` takes a verdict, and an output if that is `succeeded`.

    The action is refused unless `step` and `revision`, where given, are still the instance's.
    """

    reason: Annotated[str, Meta(min_length=1, max_length=512)]
    operation_id: Annotated[str, Meta(min_length=1, max_length=190)] | None = None
    verdict: Literal["succeeded", "rejected"] | None = None
    output: Raw = field(default_factory=Raw)
    strict: Strict = False
    step: Annotated[str, Meta(min_length=1, max_length=128)] | None = None
    revision: int | None = None


@route("POST", "/instances/{saga}/{key}/actions/{action}")
async def act(
    api: Api, saga: Text, key: Text, action: ActionName, body: ActionCall, user: str
) -> InstanceView:
    """An operator's action on a workflow. The audit trail names the caller."""
    registered = api.connections.catalog.find(saga)
    if not registered.style.plans:
        raise UsageError(
            f"Only a workflow has actions, and {registered.data_type} is none. Send it a message."
        )
    output = None if bytes(body.output) in (b"", b"null") else bytes(body.output)
    if (action == "settle") != (body.verdict is not None) or (output is not None and not body.verdict):
        raise UsageError("The action settle needs a verdict, and no other takes a verdict or an output.")
    workflow = Workflow(registered.bus, registered.definition.name)
    by = Signature(actor=user, reason=body.reason.strip(), operation_id=body.operation_id or str(uuid4()))
    by["step"], by["revision"] = body.step, body.revision
    if action != "settle":
        return await workflow.act(key, action, **by)
    async with api.connections.opened(registered.store):
        if output is not None and body.strict and body.verdict == "succeeded":
            await workflow.unusual_fields(key, output, strict=True)
        return await workflow.settle(key, succeeded=body.verdict == "succeeded", output=output, **by)

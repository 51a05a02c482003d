"""The ways in which an instance of `checkout` comes to need a person."""

from servicebus.workflows import Succeeded
from tests.waiting import eventually
from tests.workflows.rig import by

WITHIN = 90


async def until(flow, key, condition):
    async def holds():
        return condition(it := await flow.get(key)) and it

    return await eventually(holds, within=WITHIN)


async def stopped(flow, key, code):
    return await until(flow, key, lambda it: (it.status, it.failure_code) == ("manual_intervention", code))


async def ended(flow, key, status):
    """It also waits for the gates' answers to any notices."""
    return await until(
        flow,
        key,
        lambda it: it.status == status and all(each.outcome for each in it.attempts if each.is_notice),
    )


async def in_doubt(flow, key):
    await flow.start(key)
    return await stopped(flow, key, "resolve_attempts_exhausted")


async def with_a_failing_refund(flow, key):
    await flow.start(key)
    it = await until(flow, key, lambda it: it.status == "manual_intervention")
    if it.direction == "forward":  # On a slow machine the charge itself has timed out.
        await until(flow, key, lambda it: it.entry("charge").forward == "succeeded")
        await flow.settle(key, Succeeded(), **by())
    return await stopped(flow, key, "compensation_attempts_exhausted")

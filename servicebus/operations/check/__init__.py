"""Holding a bus's code against its live store and broker. It changes nothing."""

from contextlib import AsyncExitStack

from servicebus.bus import Bus
from servicebus.errors import UsageError
from servicebus.operations.check.messages import Messages
from servicebus.operations.check.orphans import check_orphans
from servicebus.operations.check.queues import check_queues
from servicebus.operations.check.report import DeployReport, Findings, Progress
from servicebus.operations.check.sagas import StoredSagas
from servicebus.operations.check.site import Site
from servicebus.operations.check.timers import check_timers

__all__ = ["DeployReport", "check_deploy", "check_with_progress"]


async def check_deploy(bus: Bus, *, everything: bool = False) -> DeployReport:
    """Find what deploying this bus would break. It reads a sample, unless told to read `everything`."""
    if not isinstance(bus, Bus):
        raise UsageError(f"check_deploy takes a Bus, not {bus!r}. Pass the one that you mean to deploy.")
    return await check_with_progress(bus, everything, lambda *_: None)


async def check_with_progress(bus: Bus, everything: bool, progress: Progress) -> DeployReport:
    found = Findings(everything, progress)
    async with AsyncExitStack() as stack:
        site = await Site.open(bus, found, stack)
        messages = Messages(site)
        for storage in site.included.values():
            if storage.store in site.stores:
                await StoredSagas(site, storage, messages).check()
        await check_orphans(site)
        await check_timers(site, messages)
        await check_queues(site, messages)
    return found.report()

"""Reading the endpoint's subscriptions, and the messages that wait in its queues."""

import shlex
from typing import Final

from servicebus.operations.check.messages import Messages
from servicebus.operations.check.site import Site
from servicebus.pipeline.suspects import suspects_queue
from servicebus.ports.transport import IConnection, IQueueListing, ListedQueue, broker_of

_SAMPLE: Final = 1000


async def check_queues(site: Site, messages: Messages) -> None:
    transport, found = site.session.adapters.transport, site.found
    subject, names = f"Queue {site.name}", (site.name, suspects_queue(site.name))
    if not isinstance(transport, IQueueListing):
        _check_subscriptions(site, None)
        text = f"{type(transport).__name__} is no transport that ships, so its messages were not read."
        found.add("note", "unread", subject, None, text, "Let the old workers empty the queue.", count=0)
        return
    queues = {it.name: it for it in await transport._list_queues(names) if it.name in names}
    if site.name not in queues:
        remedy = "Unless this is the endpoint's first deploy, check its name and --transport."
        found.add("warning", "unread", subject, None, "The queue does not exist.", remedy, count=0)
        return
    _check_subscriptions(site, queues[site.name].subscriptions)
    if broker_of(transport).system == "rabbitmq":
        text = (
            "Its waiting and delayed messages were not read. RabbitMQ shows a message only by delivering it, "
            "which a worker would count as a crash, and a quorum queue against its delivery limit."
        )
        remedy = "Keep a handler for one deploy after the last sender of its message has stopped."
        found.add(
            "note", "unread", subject, None, text, remedy, count=sum(it.waiting for it in queues.values())
        )
        return
    if delayed := sum(it.delayed or 0 for it in queues.values()):
        text = "These messages are delayed, or between retries, and cannot be read until they are due."
        found.add("note", "unread", subject, None, text, "Keep their handlers until then.", count=delayed)
    async with transport.connect() as connection:
        for queue in queues.values():
            if queue.waiting or queue.name == site.name:
                await _read(site, messages, connection, queue)


async def _read(site: Site, messages: Messages, connection: IConnection, queue: ListedQueue) -> None:
    reading, subject = site.found.reading(f"messages that wait in {queue.name}"), f"Queue {queue.name}"
    async with connection.browse(queue.name) as deliveries:
        async for delivery in deliveries:
            if reading.count == _SAMPLE and not site.found.everything:
                reading.complete = False
                break
            await messages.check(delivery.envelope, subject, published=delivery.published)
            reading.count += 1
            site.found.progress(subject, reading.count, max(queue.waiting, reading.count))


def _check_subscriptions(site: Site, listed: list[str] | None) -> None:
    """Where the broker cannot list them, the endpoint's row has those of the code that runs now."""
    add, subject = site.found.add, f"Queue {site.name}"
    if listed is None:
        text = "The broker does not list subscriptions, so only those that its workers recorded were checked."
        add("note", "unread", subject, None, text, "Look for others with the broker's own tools.", count=0)
    subscribed = listed if listed is not None else site.own.subscriptions if site.own else ()
    for name in sorted(set(subscribed) - site.session.registry.subscriptions()):
        command = f"servicebus endpoints unsubscribe {shlex.join([site.name, name])} --bus MODULE:BUS"
        if name in site.forwarded:
            text = f"It is subscribed to {name!r} for a saga that has moved, and would forward each one."
            add("note", "subscription", subject, name, text, f"After the deploy, run {command}")
        else:
            text = f"It is subscribed to {name!r}, which no handler takes, so each one would be parked."
            remedy = f"Keep a handler, or the class's name with @message({name!r}), or run {command}"
            add("break", "subscription", subject, name, text, remedy)

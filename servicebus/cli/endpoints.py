"""`servicebus endpoints`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import Annotated, TypeVar

import typer

from servicebus.bus import view_of
from servicebus.cli.exits import Exit
from servicebus.cli.options import JsonOption, Yes, grouped, where_option
from servicebus.cli.printing import agreed, count, note, print_json, print_table, say
from servicebus.cli.target import Target, Where, existing
from servicebus.errors import ConfigurationError, UsageError
from servicebus.operations.endpoints import EndpointView, System, list_endpoints, opened
from servicebus.operations.retiring import Plan, Retirement
from servicebus.operations.subscriptions import forget_subscription
from servicebus.ports.transport import IUnsubscribingTransport

T = TypeVar("T")

app = typer.Typer(no_args_is_help=True, help="List endpoints, and end those that no code wants any more.")


@app.command("list")
@grouped
def list_all(
    target: Where,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="More names to look for. RabbitMQ cannot list its queues."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the endpoints, with what the broker and the store hold for each.

    Example:
      servicebus endpoints list --bus orders:bus
    """
    _check_names(*names or ())
    views = _on_system(target, lambda system: list_endpoints(system, names or ()))
    if as_json:
        print_json({"endpoints": views})
    elif views:
        columns = ["Endpoint", "Consumers", "Waiting", "Delayed", "Timers", "Outbox", "Held", "Subscriptions"]
        print_table([*columns, "Note"], map(_cells, views), whole="Endpoint")
    else:
        say("No endpoints found.")


@app.command()
@grouped
def retire(
    target: Where,
    endpoint: Annotated[str, typer.Argument(metavar="ENDPOINT", help="The endpoint's name.")],
    into: Annotated[
        str | None, typer.Option(metavar="OTHER", help="Hand its messages and timers to this endpoint.")
    ] = None,
    yes: Yes = False,
    as_json: JsonOption = False,
    error_queue: Annotated[
        str, where_option("--error-queue", "The poison queue, if no bus names it.")
    ] = "errors",
) -> None:
    """Delete a stopped endpoint's queue, subscriptions and timers, or hand them to another. Sagas stay.

    It shows what would go, and asks first. If it is cut short, run it again.

    Examples:
      servicebus endpoints retire billing --into subscriptions --bus subscriptions:bus
      servicebus endpoints retire newsletter --yes
    """
    _check_names(endpoint, *([] if into is None else [into]))
    existing((target.bus or target.wiring).store, "--store")
    error_queue = target.bus.error_queue if target.bus else error_queue

    plan = _on_system(target, lambda system: Retirement(system, endpoint, into, error_queue).plan())
    for line in _described(plan):
        (note if as_json else say)(line)
    if go_on := yes or agreed("This cannot be undone."):
        _on_system(target, lambda system: Retirement(system, endpoint, into, error_queue).carry_out())
    if as_json:
        print_json({"retired": go_on, "plan": plan})
    elif go_on:
        say(f"Retired {endpoint!r}{f' into {into!r}' if into else ''}.")
    if not go_on:
        note("Nothing was changed. Pass --yes to retire it without the question.")
        raise typer.Exit(Exit.FAILED)


@app.command()
@grouped
def unsubscribe(
    target: Where,
    endpoint: Annotated[str, typer.Argument(metavar="ENDPOINT", help="The endpoint's name.")],
    type_name: Annotated[str, typer.Argument(metavar="TYPE", help="The message type's wire name.")],
    as_json: JsonOption = False,
) -> None:
    """Stop an endpoint getting what is published as a type. Messages already in its queue stay.

    Example:
      servicebus endpoints unsubscribe orders PriceChanged --bus orders:bus
    """
    _check_names(endpoint, type_name)
    broker = target.transport()
    if not isinstance(broker, IUnsubscribingTransport):
        raise ConfigurationError(
            f"This command cannot change the subscriptions of a {type(broker).__name__}. "
            f"Remove the subscription of queue {endpoint!r} to {type_name!r} with that broker's own tools."
        )
    if target.bus and target.bus.name == endpoint:
        for handled in view_of(target.bus).subscriptions():
            if broker._topic_of(handled) == broker._topic_of(type_name):
                raise UsageError(
                    f"Endpoint {endpoint!r} still handles {handled!r}, so its workers would subscribe again. "
                    "Deploy it without that handler first."
                )

    removed = asyncio.run(broker._unsubscribe(endpoint, type_name))
    if removed is not True and target.bus:
        asyncio.run(forget_subscription(target.bus, endpoint, type_name, broker))

    if as_json:
        print_json({"endpoint": endpoint, "type": type_name, "removed": removed})
    elif removed:
        say(f"Unsubscribed {endpoint!r} from {type_name!r}. Messages already in its queue stay.")
    elif removed is None:
        say(
            f"{endpoint!r} is now not subscribed to {type_name!r}; the broker does not say whether it was. "
            "Messages already in its queue stay."
        )
    if removed is False:
        note(f"Error: Endpoint {endpoint!r} has no subscription to {type_name!r}. Check the wire name.")
        raise typer.Exit(Exit.NOT_FOUND)


def _check_names(*names: str) -> None:
    for name in names:
        if not (name.strip() and name.isprintable()):
            raise UsageError(f"The name {name!r:.80} is blank or not printable text. Check the command line.")


def _on_system(target: Target, work: Callable[[System], Awaitable[T]]) -> T:
    transport, bus = target.transport(), target.bus

    async def run() -> T:
        async with opened(transport, None if bus else target.wiring.store, bus) as system:
            return await work(system)

    return asyncio.run(run())


def _cells(it: EndpointView) -> list[object]:
    notes = {
        "no queue": not it.has_queue,
        "paused": it.paused,
        f"forwards to {it.forwards_to}": it.forwards_to,
    }
    numbers = (it.consumers, it.waiting, it.delayed, it.timers, it.outbox, it.held)
    return [
        it.name,
        *("?" if number is None else f"{number:,}" for number in numbers),
        "?" if it.subscriptions is None else ", ".join(it.subscriptions),
        ", ".join(text for text, applies in notes.items() if applies),
    ]


def _described(plan: Plan) -> Iterator[str]:
    it = plan.endpoint
    contents = [
        count(it.waiting, "queued message"),
        "any delayed messages" if it.delayed is None else count(it.delayed, "delayed message"),
        f"{count(it.held, 'message')} on waiting lists",
        count(it.timers, "timer"),
        count(it.outbox, "outbox row"),
    ]
    settings = ["any subscriptions"] if it.subscriptions is None else []
    settings += (f"the subscription to {name}" for name in it.subscriptions or ())
    settings += (f"the schedule {name!r}" for name in plan.schedules)
    settings += (f"the pause of the {name}" for name in plan.pauses)
    if plan.into is not None:
        yield f"These go from {it.name!r} to {plan.into!r}:"
        yield from (f"  {line}" for line in contents)
        yield f"The queue {it.name!r} stays as a forwarding address, for replies and parked messages."
        deleted = settings
    else:
        queue = f"the forwarding address to {it.forwards_to!r}" if it.forwards_to else "the queue"
        deleted = [*([queue] if it.has_queue else []), *contents, *settings]
    if deleted:
        yield f"These are deleted from {it.name!r}:"
        yield from (f"  {line}" for line in deleted)
    yield from (f"Warning: {text}" for text in plan.warnings)

"""`servicebus endpoints`."""

import asyncio
from typing import Annotated

import typer

from servicebus.bus import view_of
from servicebus.cli.exits import Exit
from servicebus.cli.options import JsonOption, grouped
from servicebus.cli.printing import note, print_json, say
from servicebus.cli.target import Where
from servicebus.errors import ConfigurationError, UsageError
from servicebus.operations.subscriptions import forget_subscription
from servicebus.ports.transport import IUnsubscribingTransport

app = typer.Typer(no_args_is_help=True, help="Look after endpoints' subscriptions.")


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
    for name in (endpoint, type_name):
        if not (name.strip() and name.isprintable()):
            raise UsageError(f"The name {name!r:.80} is blank or not printable text. Check the command line.")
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

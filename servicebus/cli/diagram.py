"""`servicebus diagram`."""

from typing import Annotated

import typer

from servicebus.cli.options import StoreOption, TransportOption
from servicebus.cli.target import Target
from servicebus.errors import UsageError
from servicebus.operations.definitions import Catalog
from servicebus.operations.diagrams import LONGEST_HISTORY, definition_diagram, history_diagram


def diagram(
    bus: Annotated[str, typer.Argument(metavar="MODULE:BUS", help="The bus that includes the saga.")],
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="The saga or workflow, if the bus has several.")
    ] = None,
    key: Annotated[str | None, typer.Option(help="Draw the history of the saga with this key.")] = None,
    transport: TransportOption = None,
    store: StoreOption = None,
) -> None:
    """Print a Mermaid diagram of a definition, or of one saga's history.

    Examples:
      servicebus diagram orders:bus Order
      servicebus diagram orders:bus --key A-17
    """
    target = Target(bus, transport, store)
    if key is not None:
        timeline = target.read_sagas(lambda sagas: sagas.history(key, data_type=name, limit=LONGEST_HISTORY))
        print(history_diagram(timeline), end="")
        return
    catalog = Catalog([target.needed_bus("A diagram")])
    drawn = [it for it in catalog if not it.style.internal]
    if name is None and len(drawn) != 1:
        names = ", ".join(it.definition.name for it in drawn)
        raise UsageError(
            f"Name one of: {names}." if drawn else f"{bus} has no saga to draw. Name another bus."
        )
    print(definition_diagram(drawn[0] if name is None else catalog.find(name)), end="")

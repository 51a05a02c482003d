"""Options that several commands take."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from servicebus.endpoint.wiring import DEFAULT_URL, STORE_VARIABLE, TRANSPORT_VARIABLE

WHERE = "Where"
FILTERS = "Filters"

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def _ago(age: str) -> datetime:
    part = r"(\d+(?:\.\d+)?) *([smhdw]) *"
    if not re.fullmatch(f"(?:{part})+", age.strip()):
        raise typer.BadParameter(f"{age!r} is not an age. Write it like 90s, 15m, 1h30m, 2d or 1w.")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(part, age))
    now = datetime.now(UTC)
    return now - timedelta(seconds=min(seconds, now.timestamp()))


def _age_option(name: str, help: str) -> object:
    return typer.Option(name, parser=_ago, metavar="AGE", help=help, rich_help_panel=FILTERS)


OlderThan = Annotated[datetime | None, _age_option("--older-than", "Only those older than this, such as 2h.")]
NewerThan = Annotated[
    datetime | None, _age_option("--newer-than", "Only those newer than this, such as 15m.")
]
SagaKey = Annotated[str, typer.Argument(metavar="KEY", help="The saga's correlation id.")]
SagaType = Annotated[
    str | None, typer.Option("--type", help="Only this saga type: orders.Order, or just Order.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
BusOption = Annotated[
    str | None,
    typer.Option(
        "--bus", metavar="MODULE:BUS", help="Take the settings from this bus.", rich_help_panel=WHERE
    ),
]
TransportOption = Annotated[
    str | None,
    typer.Option(
        "--transport",
        metavar="URL",
        help=f"The broker. Else the bus's, else ${TRANSPORT_VARIABLE}, else {DEFAULT_URL}.",
        rich_help_panel=WHERE,
    ),
]
StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="URL",
        help=f"The saga store. Else the bus's, else ${STORE_VARIABLE}, else {DEFAULT_URL}.",
        rich_help_panel=WHERE,
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]

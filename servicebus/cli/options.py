"""Options that several commands take."""

import getpass
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from servicebus.endpoint.wiring import DEFAULT_URL, STORE_VARIABLE, TRANSPORT_VARIABLE

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


@dataclass(frozen=True)
class Group:
    """In `Annotated[T, Group(make)]`, this stands for the options that `make` takes to give a `T`."""

    make: Callable[..., object]


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the options of each group, and call the command with what the groups make of them."""
    options: list[inspect.Parameter] = []
    groups: dict[str, Callable[..., object]] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        match getattr(parameter.annotation, "__metadata__", ()):
            case [Group(make)]:
                groups[name] = make
                options += inspect.signature(make).parameters.values()
            case _:
                options.append(parameter)

    @wraps(command)
    def call(**given: Any) -> None:
        for name, make in groups.items():
            given[name] = make(**{option: given.pop(option) for option in inspect.signature(make).parameters})
        command(**given)

    vars(call)["__signature__"] = inspect.Signature([it.replace(kind=it.KEYWORD_ONLY) for it in options])
    call.__annotations__ = {it.name: it.annotation for it in options}
    return call


def filter_option(name: str, help: str, **more: Any) -> object:
    return typer.Option(name, help=help, rich_help_panel="Filters", **more)


def where_option(name: str, help: str, metavar: str | None = None) -> object:
    return typer.Option(name, help=help, metavar=metavar, rich_help_panel="Where")


def actor_or_login(actor: str | None) -> str:
    try:
        return getpass.getuser() if actor is None else actor
    except (KeyError, OSError):
        raise typer.BadParameter(
            "This user has no login name. Say who you are.", param_hint="--actor"
        ) from None


def _ago(age: str) -> datetime:
    part = r"(\d+(?:\.\d+)?) *([smhdw]) *"
    if not re.fullmatch(f"(?:{part})+", age.strip()):
        raise typer.BadParameter(f"{age!r} is not an age. Write it like 90s, 15m, 1h30m, 2d or 1w.")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(part, age))
    now = datetime.now(UTC)
    return now - timedelta(seconds=min(seconds, now.timestamp()))


def _age_option(name: str, help: str) -> object:
    return filter_option(name, help, parser=_ago, metavar="AGE")


OlderThan = Annotated[datetime | None, _age_option("--older-than", "Only those older than this, such as 2h.")]
NewerThan = Annotated[
    datetime | None, _age_option("--newer-than", "Only those newer than this, such as 15m.")
]
SagaKey = Annotated[str, typer.Argument(metavar="KEY", help="The saga's correlation id.")]
SagaType = Annotated[
    str | None, typer.Option("--type", help="Only this saga type: orders.Order, or just Order.")
]
Actor = Annotated[str | None, typer.Option(help="Who, for the audit trail. Else your login name.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
BusOption = Annotated[str | None, where_option("--bus", "Take the settings from this bus.", "MODULE:BUS")]
_TRANSPORT_HELP = f"The broker or database. Else the bus's, else ${TRANSPORT_VARIABLE}, else {DEFAULT_URL}."
TransportOption = Annotated[str | None, where_option("--transport", _TRANSPORT_HELP, "URL")]
_STORE_HELP = (
    f"The saga store. Else the bus's, else ${STORE_VARIABLE}, else a PostgreSQL transport's database, "
    f"else {DEFAULT_URL}."
)
StoreOption = Annotated[str | None, where_option("--store", _STORE_HELP, "URL")]
BodyFile = Annotated[Path | None, typer.Option("--file", "-f", help="Read the body from this file.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]

"""Output. Whatever came from a message or a store passes through here, and stays text."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from typing import TypeVar

import msgspec
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from servicebus.drivers.urls import redact
from servicebus.hosting.output import printable

T = TypeVar("T")

_PIPE_WIDTH = 10_000
_CELL = 200


def say(line: str = "") -> None:
    print(printable(line))


def note(line: str) -> None:
    """Print to standard error, which leaves standard output fit for a pipe."""
    print(printable(line), file=sys.stderr)


def agreed(warning: str) -> bool:
    note(warning)
    try:
        return typer.confirm("Go on?", err=True)
    except typer.Abort:
        return False


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function of a title, the count so far and the total. Only a terminal is shown anything."""
    bar = Progress(
        *("{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
        redirect_stdout=False,
    )
    task = bar.add_task(title, total=None)
    with nullcontext() if bar.disable else bar:
        yield lambda title, done, total: bar.update(task, description=title, completed=done, total=total)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def print_json(value: object) -> None:
    print(json.dumps(_redacted(msgspec.to_builtins(value, enc_hook=str)), indent=2))


def print_result(value: T, as_json: bool, print_text: Callable[[T], None]) -> None:
    (print_json if as_json else print_text)(value)


def print_each(items: Iterable[T], print_one: Callable[[T], None]) -> None:
    for position, item in enumerate(items):
        if position:
            say()
        print_one(item)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], *, whole: str = "") -> None:
    """The `whole` column is never wrapped, so that it can be copied. In a pipe, none is."""
    table = Table(
        *(Column(name, overflow="fold", no_wrap=name == whole) for name in columns), box=None, pad_edge=False
    )
    for row in rows:
        cells = [_text(value) for value in row]
        table.add_row(
            *(
                Text(cell if name == whole or len(cell) <= _CELL else f"{cell[:_CELL]}...")
                for name, cell in zip(columns, cells, strict=True)
            )
        )
    Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH).print(table)


def print_fields(fields: Mapping[str, object]) -> None:
    shown = {name: value for name, value in fields.items() if value is not None}
    width = max(map(len, shown), default=0)
    for name, value in shown.items():
        say(f"{name:<{width}}  {_text(value)}")


def print_heading(title: str) -> None:
    Console().print(Text(f"\n{title}", style="bold"))


def print_block(title: str, text: str) -> None:
    print_heading(title)
    for line in text.rstrip("\n").split("\n"):
        say(f"  {line}")


def indented(text: str) -> str:
    """Lay JSON out with its numbers untouched, and leave anything else as it is."""
    with suppress(ValueError, msgspec.DecodeError, RecursionError):
        return msgspec.json.format(text, indent=2)
    return text


def _text(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%dT%H:%M:%SZ}"
    return "-" if value is None else printable(str(value))


def _redacted(value: object) -> object:
    if isinstance(value, dict):
        return {redact(name): _redacted(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(item) for item in value]
    return redact(value) if isinstance(value, str) else value

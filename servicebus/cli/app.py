"""The commands, and the one place where an error becomes a line and an exit code."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from servicebus.cli import endpoints, errors, sagas, schedules, workflows
from servicebus.cli.check import check
from servicebus.cli.dashboard import dashboard
from servicebus.cli.demo import demo
from servicebus.cli.diagram import diagram
from servicebus.cli.doctor import doctor
from servicebus.cli.exits import exit_code
from servicebus.cli.migrate import migrate
from servicebus.cli.pauses import pause, resume
from servicebus.cli.printing import note
from servicebus.cli.run import run
from servicebus.cli.send import send
from servicebus.errors import ServiceBusError
from servicebus.hosting.output import LogFormat, LogLevel, configure_logging

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
app.command()(check)
app.command()(dashboard)
app.command()(demo)
app.command()(diagram)
app.command()(doctor)
app.command()(migrate)
app.command()(pause)
app.command()(resume)
app.command()(run)
app.command()(send)
app.add_typer(endpoints.app, name="endpoints")
app.add_typer(errors.app, name="errors")
app.add_typer(sagas.app, name="sagas")
app.add_typer(schedules.app, name="schedules")
app.add_typer(workflows.app, name="workflows")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"servicebus {version('servicebus')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Run workers, send messages, and look after sagas, workflows and failed messages."""


def main(arguments: list[str] | None = None, prog_name: str = "servicebus") -> None:
    configure_logging(LogLevel.ERROR, LogFormat.TEXT)
    try:
        app(arguments, prog_name=prog_name)
    except ServiceBusError as error:
        note(f"Error: {error}")
        sys.exit(exit_code(error))

"""`servicebus run`."""

import asyncio
import os
import sys
from functools import partial
from typing import Annotated

import typer

from servicebus.cli.exits import Exit
from servicebus.cli.options import StoreOption, TransportOption
from servicebus.hosting.channel import Settings
from servicebus.hosting.host import Host
from servicebus.hosting.output import LogFormat, LogLevel, configure_logging
from servicebus.hosting.supervisor import Supervisor
from servicebus.telemetry.contexts import django_is_set_up


def run(
    bus: Annotated[str, typer.Argument(metavar="MODULE:BUS", help="The bus, such as shop.orders:bus.")],
    workers: Annotated[int, typer.Option("--workers", "-w", min=1, help="How many processes.")] = 1,
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart when a Python file under this directory changes.")
    ] = False,
    wait: Annotated[
        float,
        typer.Option(metavar="SECONDS", min=0, help="How long to keep trying a server that is not up yet."),
    ] = 0,
    health_port: Annotated[
        int | None, typer.Option(metavar="PORT", min=1, max=65535, help="Serve /live, /ready and /metrics.")
    ] = None,
    health_host: Annotated[
        str, typer.Option(metavar="HOST", help="The health port's address.")
    ] = "127.0.0.1",
    stuck_after: Annotated[
        float, typer.Option(metavar="SECONDS", min=2, help="How long a blocked event loop may pass as live.")
    ] = 30,
    log_level: Annotated[
        LogLevel, typer.Option(metavar="LEVEL", case_sensitive=False, help="debug, info, warning or error.")
    ] = LogLevel.INFO,
    log_format: Annotated[
        LogFormat, typer.Option(case_sensitive=False, help="auto is text on a terminal, else JSON lines.")
    ] = LogFormat.AUTO,
    transport: TransportOption = None,
    store: StoreOption = None,
) -> None:
    """Run a bus in worker processes, until Ctrl-C or SIGTERM.

    Examples:
      servicebus run shop.orders:bus --reload
      servicebus run shop.orders:bus --workers 4 --health-port 8080 --wait 60
    """
    configure_logging(log_level, log_format)
    under_django = django_is_set_up() and "DJANGO_SETTINGS_MODULE" in os.environ
    settings = Settings(
        target=bus,
        workers=workers,
        transport=transport,
        store=store,
        log_level=log_level,
        log_format=log_format,
        watched=health_port is not None,
        django_path=list(map(str, sys.path)) if under_django else None,
    )
    host = Host(partial(Supervisor, settings, wait=wait, stuck_after=stuck_after))
    if not asyncio.run(host.run(reload=reload, health=(health_host, health_port) if health_port else None)):
        raise typer.Exit(Exit.FAILED)

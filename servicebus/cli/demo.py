"""`servicebus demo`."""

import asyncio
import logging
import signal
import sys
from collections.abc import Awaitable
from dataclasses import asdict
from typing import Annotated, NoReturn, TypeVar

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table

from servicebus.cli.exits import Exit
from servicebus.cli.options import JsonOption, where_option
from servicebus.cli.printing import count, note, print_json, say
from servicebus.cli.target import refuse_memory
from servicebus.demo.day import Report, run_demo
from servicebus.demo.live import TOUR, open_showcase, trade
from servicebus.errors import UsageError
from servicebus.ports.transport import IDatabaseTransport
from servicebus.stores import store_from_url
from servicebus.transports import transport_from_url

T = TypeVar("T")

_ORDERS = 300
_TRANSPORT_HELP = "The broker or database. Else a temporary SQLite file."
_STORE_HELP = "The saga store. Else a PostgreSQL transport's database, else a temporary SQLite file."
_FAULTS_SHOWN = 20


def demo(
    orders: Annotated[int, typer.Option(metavar="N", min=10, help="How many orders.")] = _ORDERS,
    transport: Annotated[str | None, where_option("--transport", _TRANSPORT_HELP, "URL")] = None,
    store: Annotated[str | None, where_option("--store", _STORE_HELP, "URL")] = None,
    as_json: JsonOption = False,
    dashboard: Annotated[
        bool, typer.Option("--dashboard", help="Keep a shop open in the dashboard, with faults to mend.")
    ] = False,
    port: Annotated[
        int | None, typer.Option(min=0, max=65_535, help="The dashboard's port. Else any that is free.")
    ] = None,
) -> None:
    """Run a shop through declined cards, timeouts, duplicates and kill -9, then check its books.

    On your own servers it uses queues and sagas named servicebus_demo_*, and removes them afterwards.

    Examples:
      servicebus demo
      servicebus demo --dashboard
      servicebus demo --transport postgresql://localhost/shop
      servicebus demo --transport amqp://guest:guest@127.0.0.1 --store mongodb://127.0.0.1/shop
    """
    if dashboard:
        if as_json or (orders, transport, store) != (_ORDERS, None, None):
            raise UsageError("--dashboard runs its own shop, on a temporary file. Pass only --port with it.")
        asyncio.run(_unless_signalled(_show_dashboard(port or 0)))
    if port is not None:
        raise UsageError("--port is the dashboard's. Add --dashboard, or leave it out.")
    if transport is not None:
        broker = transport_from_url(transport)
        refuse_memory(broker, "--transport")
        if store is None and isinstance(broker, IDatabaseTransport):
            store = transport
    if store is not None:
        refuse_memory(store_from_url(store), "--store")
    with _Display(orders) as display:
        report = asyncio.run(_unless_signalled(run_demo(orders, display, transport=transport, store=store)))
    if as_json:
        summary = asdict(report)
        print_json({"ok": report.audit.ok, **summary.pop("audit"), **summary})
    else:
        _print_report(report)
    if not report.audit.ok:
        raise typer.Exit(Exit.FAILED)


async def _show_dashboard(port: int) -> NoReturn:
    from servicebus.dashboard.serving import serving  # Its libraries are an extra.

    # The faults that the shop opens with are meant, and their tracebacks would bury the address.
    logging.disable(logging.ERROR)
    async with open_showcase() as shop, serving(shop.bus, port=port) as url:
        logging.disable(logging.NOTSET)
        say(f"The dashboard is at {url} until Ctrl-C.")
        say()
        for line in TOUR:
            say(line)
        sys.stdout.flush()
        await trade(shop)


async def _unless_signalled(run: Awaitable[T]) -> T:
    task = asyncio.ensure_future(run)
    received: list[int] = []

    def stop(number: int) -> None:
        # Once only: a second Ctrl-C would cut the cleaning up short.
        if not received:
            received.append(number)
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    try:
        return await task
    except asyncio.CancelledError:
        note("Stopped, and cleaned up.")
        raise typer.Exit(128 + received[0]) from None


class _Display(Progress):
    """A bar on a terminal, and elsewhere a line for each quarter. Both go to standard error."""

    def __init__(self, orders: int) -> None:
        columns = ("Orders settled", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        console = Console(stderr=True, highlight=False, markup=False)
        super().__init__(*columns, console=console, transient=True, disable=not console.is_interactive)
        self._orders = orders
        self._quarters = 0
        self._bar = self.add_task("", total=orders)

    def note(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)

    def settled(self, orders: int) -> None:
        self.update(self._bar, completed=orders)
        if self.disable and (quarters := 4 * orders // self._orders) > self._quarters:
            self._quarters = quarters
            self.note(f"{orders:,} of {self._orders:,} orders settled.")


def _print_report(report: Report) -> None:
    numbers = (Column(title, justify="right") for title in ("Expected", "Found"))
    table = Table("", *numbers, "", box=None, pad_edge=False)
    for check in report.audit.checks:
        verdict = "[green]ok" if check.ok else "[bold red]WRONG"
        table.add_row(check.name, f"{check.expected:,}", f"{check.found:,}", verdict)
    say()
    Console().print(table)
    say()
    faults = report.audit.faults
    for fault in faults[:_FAULTS_SHOWN]:
        say(fault)
    if len(faults) > _FAULTS_SHOWN:
        say(f"... and {len(faults) - _FAULTS_SHOWN:,} more; --json lists them all.")
    say(
        f"{count(report.orders, 'order')} in {report.seconds} s, with {report.sent_twice:,} sent twice and "
        f"{count(report.workers_killed, 'worker')} killed. "
        + ("Every order is right." if report.audit.ok else "The books are WRONG.")
    )

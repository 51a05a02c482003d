"""`servicebus errors`."""

import asyncio
import getpass
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Annotated, TypeVar

import typer

from servicebus.cli import options, printing
from servicebus.cli.exits import Exit
from servicebus.cli.options import BodyFile, Group, JsonOption, Yes, filter_option, grouped, where_option
from servicebus.cli.printing import count, note, say
from servicebus.cli.send import read_body
from servicebus.cli.target import Target, existing
from servicebus.errors import ConfigurationError, UsageError
from servicebus.formats.retries import Place
from servicebus.messages import headers as h
from servicebus.operations.connections import Connections
from servicebus.operations.definitions import Catalog
from servicebus.operations.deliveries import read_deliveries
from servicebus.operations.poison_entries import Entry, FullEntry, Listing, Selection
from servicebus.operations.poison_queue import OnProgress, Outcome, PoisonQueue, Progress
from servicebus.operations.poison_sagas import SagaFinder
from servicebus.operations.recording import Recorder
from servicebus.operations.retries import Retries, fate_of, read_retries
from servicebus.operations.views import NotFoundError, error_text

T = TypeVar("T")

app = typer.Typer(no_args_is_help=True, help="Read, retry, edit and purge the messages in the poison queue.")

_KEPT_SHOWN = 20

Ids = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Message ids, or entries.")]
Everything = Annotated[bool, typer.Option("--all", help="Every entry that the filters match.")]
To = Annotated[str | None, typer.Option("--to", metavar="QUEUE", help="Send to this queue instead.")]
Name = Annotated[str, typer.Argument(metavar="ID", help="A message id, or an entry.")]
ErrorQueue = Annotated[
    str | None, where_option("--error-queue", "The poison queue. Else the bus's, else errors.")
]


def _filters(
    queue: Annotated[str | None, filter_option("--queue", "Only those that failed in this queue.")] = None,
    type_name: Annotated[str | None, filter_option("--type", "Only this message type.")] = None,
    error: Annotated[
        str | None, filter_option("--error", "Only errors whose type or reason has this text.")
    ] = None,
    error_type: Annotated[str | None, filter_option("--error-type", "Only errors of just this type.")] = None,
    handler: Annotated[
        str | None, filter_option("--handler", "Only those that failed in this handler.")
    ] = None,
    saga_key: Annotated[
        str | None, filter_option("--saga-key", "Only those that failed in this saga.")
    ] = None,
    related_key: Annotated[
        str | None, filter_option("--related-key", "Only those to or from this saga, in any service.")
    ] = None,
    older_than: options.OlderThan = None,
    newer_than: options.NewerThan = None,
) -> Selection:
    return Selection(
        None, queue, type_name, error, error_type, handler, saga_key, older_than, newer_than, related_key
    )


class _Source(Target):
    """These options say which poison queue is meant."""

    def __init__(
        self,
        bus: options.BusOption = None,
        transport: options.TransportOption = None,
        store: options.StoreOption = None,
        error_queue: ErrorQueue = None,
    ) -> None:
        super().__init__(bus, transport, store)
        self._error_queue = error_queue

    @cached_property
    def connections(self) -> Connections | None:
        """They lead to the notes on messages, which are in the bus's store."""
        if self.bus is not None:
            with suppress(ConfigurationError):
                for store in self.bus.saga_stores.values():
                    existing(store, "--store")
                return Connections([self.bus])
        return None

    def take(self, call: Callable[[PoisonQueue, OnProgress, Recorder | None], Awaitable[Outcome]]) -> Outcome:
        async def recorded(parked: PoisonQueue, draw: OnProgress) -> Outcome:
            done = 0

            def report(at: Progress) -> None:
                nonlocal done
                done = at.done
                if draw:
                    draw(at)

            recorder = Recorder(self.connections, _user()) if self.connections else None
            try:
                return await call(parked, report, recorder)
            except asyncio.CancelledError:
                note(f"Stopped after taking {count(done, 'message')} from the poison queue.")
                raise
            finally:
                if recorder:
                    await recorder.end()

        return self.ask(recorded)

    def ask(self, call: Callable[[PoisonQueue, OnProgress], Awaitable[T]]) -> T:
        name = self._error_queue or (self.bus.error_queue if self.bus else "errors")
        types = self.bus.message_types if self.bus else None
        finder = SagaFinder(Catalog([self.bus]) if self.bus else ())
        connections = self.connections

        def report(at: Progress) -> None:
            draw(f"{at.done:,} done; read" if at.done else "Reading", at.read, at.total)

        async def connected() -> T:
            async with self.transport().connect() as connection:
                try:
                    return await call(PoisonQueue(connection, name, types=types, finder=finder), report)
                finally:
                    if connections:
                        await connections.aclose()

        with printing.progress_bar("Reading") as draw:
            return asyncio.run(connected())


def _user() -> str | None:
    with suppress(KeyError, OSError):  # A container may run as a user that has no name.
        return getpass.getuser()
    return None


Filters = Annotated[Selection, Group(_filters)]
Source = Annotated[_Source, Group(_Source)]


@app.command("list")
@grouped
def list_(
    filters: Filters,
    source: Source,
    limit: Annotated[int, typer.Option(min=0, help="How many to show; 0 for all.")] = 50,
    offset: Annotated[int, typer.Option(min=0, help="How many to skip.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """List failed messages, oldest first. Endpoints share the poison queue.

    Examples:
      servicebus errors list
      servicebus errors list --queue orders --error timeout --json
    """
    listing = source.ask(
        lambda parked, report: parked.find(filters, limit=limit or None, offset=offset, progress=report)
    )
    if as_json:
        printing.print_json(listing)
    elif not listing.total:
        _say_none(filters)
    else:
        _print_listing(listing, offset)


@app.command()
@grouped
def groups(filters: Filters, source: Source, as_json: JsonOption = False) -> None:
    """Count failed messages by error type and handler, largest group first.

    Examples:
      servicebus errors groups
      servicebus errors groups --queue orders --newer-than 1h
    """
    found = source.ask(lambda parked, report: parked.groups(filters, progress=report))
    if as_json:
        printing.print_json(found)
    elif not found.total:
        _say_none(filters)
    else:
        printing.print_table(
            ["Count", "Error type", "Handler", "Queues", "Last failed", "Last reason"],
            (
                [f"{g.count:,}", g.error_type, g.handler, ", ".join(g.queues), g.last_failed_at, g.reason]
                for g in found.groups
            ),
        )
        say(f"{count(found.total, 'failed message')} in {count(len(found.groups), 'group')}.")
        say("To retry a group: servicebus errors retry --all --error-type TYPE --handler HANDLER")


@app.command()
@grouped
def show(name: Name, source: Source, as_json: JsonOption = False) -> None:
    """Show a failed message: its body, headers and traceback.

    With --bus, it says what became of a message id that is no longer parked.

    Example:
      servicebus errors show 3f9a1c07b2de
    """

    async def read(parked: PoisonQueue, _: OnProgress) -> list[FullEntry]:
        try:
            return await parked.show(name)
        except NotFoundError:
            if source.connections and (
                notes := (await read_deliveries(source.connections, [name])).get(name)
            ):
                fates = (
                    fate_of(Place(name, it.endpoint, it.handler), (), [it], behind=False) for it in notes
                )
                news = " ".join(dict.fromkeys(it.summary for it in fates))
                raise NotFoundError(f"Message {name!r} is no longer parked. {news}") from None
            raise

    entries = source.ask(read)
    printing.print_result(entries, as_json, lambda them: printing.print_each(them, _print_entry))


@app.command()
@grouped
def retry(
    filters: Filters,
    source: Source,
    ids: Ids = None,
    everything: Everything = False,
    to: To = None,
    include_told: Annotated[
        bool,
        typer.Option("--include-told", help="With --all, also those whose saga was told of the failure."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Send failed messages back to their queues, with all their attempts restored.

    Examples:
      servicebus errors retry 3f9a1c07b2de
      servicebus errors retry --all --queue orders --error ConnectionError
    """
    selection = replace(filters, ids=_chosen(ids, everything), include_told=include_told)
    outcome = source.take(
        lambda parked, report, recorder: parked.retry(selection, to=to, progress=report, recorder=recorder)
    )
    _warn(outcome)
    _report("retried", outcome, as_json)


@app.command()
@grouped
def retries(source: Source, as_json: JsonOption = False) -> None:
    """Show what came of the latest retries: how many were handled, or failed again.

    Example:
      servicebus errors retries --bus orders:bus
    """
    connections = Connections([bus := source.needed_bus("Following retries")])
    for store in bus.saga_stores.values():
        existing(store, "--store")

    async def read(parked: PoisonQueue, report: OnProgress) -> Retries:
        async def with_ids(ids: Collection[str]) -> tuple[Sequence[Entry], bool]:
            return (await parked.find(Selection(ids), progress=report)).entries, False

        return await read_retries(connections, with_ids)

    source.connections = connections
    printing.print_result(source.ask(read), as_json, _print_retries)


@app.command()
@grouped
def edit(
    name: Name,
    source: Source,
    body: Annotated[
        str | None, typer.Argument(metavar="[BODY]", help="The new body. Else --file, else standard input.")
    ] = None,
    file: BodyFile = None,
    to: To = None,
    as_json: JsonOption = False,
) -> None:
    """Retry one failed message with another body. With --bus it is checked against its class.

    Example:
      servicebus errors edit 3f9a1c07b2de '{"order_id": "A-18", "total": 12}' --bus orders:bus
    """
    edited = read_body(body, file)
    outcome = source.take(
        lambda parked, _, recorder: parked.edit_and_retry(name, edited, to=to, recorder=recorder)
    )
    _warn(outcome)
    _report("retried", outcome, as_json)


@app.command()
@grouped
def purge(
    filters: Filters,
    source: Source,
    ids: Ids = None,
    everything: Everything = False,
    yes: Yes = False,
    as_json: JsonOption = False,
) -> None:
    """Delete failed messages for good.

    Examples:
      servicebus errors purge 3f9a1c07b2de
      servicebus errors purge --all --type PriceChanged --yes
    """
    asked = selection = replace(filters, ids=_chosen(ids, everything))
    if not yes:
        listing = source.ask(lambda parked, report: parked.find(asked, progress=report))
        if listing.total:
            _confirm(listing)
        # Only what was counted: more may fail while the question waits.
        selection = Selection({entry.entry for entry in listing.entries})
    outcome = source.take(
        lambda parked, report, recorder: parked.discard(selection, progress=report, recorder=recorder)
    )
    outcome.missing = asked.missing_from(outcome.done)
    _report("purged", outcome, as_json)


def _say_none(selection: Selection) -> None:
    say("No failed messages." if selection == Selection() else "No failed message matches.")


def _chosen(ids: list[str] | None, everything: bool) -> set[str] | None:
    if bool(ids) == everything:
        raise UsageError("Give either message ids or --all. `servicebus errors list` shows the ids.")
    return set(ids) if ids else None


def _confirm(listing: Listing) -> None:
    if not printing.agreed(f"This deletes {count(listing.total, 'message')} for good ({_queues(listing)})."):
        note("Nothing was purged. Pass --yes to purge without the question.")
        raise typer.Exit(Exit.FAILED)


def _queues(listing: Listing) -> str:
    return ", ".join(f"{n:,} from {queue or 'an unknown queue'}" for queue, n in listing.by_queue.items())


def _print_listing(listing: Listing, offset: int) -> None:
    printing.print_table(
        ["Entry", "Message id", "Queue", "Type", "Failed", "Error"],
        (
            [e.entry, e.message_id, e.queue, e.type, e.failed_at, error_text(e.error_type, e.reason) or None]
            for e in listing.entries
        ),
        whole="Entry",
    )
    say(f"{count(listing.total, 'failed message')} ({_queues(listing)}).")
    if again := sum(bool(entry.former_names) for entry in listing.entries):
        say(f"{again:,} of those shown failed again after a retry.")
    if told := sum(entry.told is not None for entry in listing.entries):
        say(f"Sagas were told of {told:,} of those shown. `errors retry --all` leaves such ones out.")
    if (end := offset + len(listing.entries)) < listing.total:
        shown = f"{offset + 1:,} to {end:,}" if offset else f"the oldest {end:,}"
        say(f"These are {shown}; --offset {end} shows the next, and --limit 0 shows all.")


def _print_entry(entry: FullEntry) -> None:
    printing.print_fields(
        {
            "Entry": entry.entry,
            "Message id": entry.message_id,
            "Type": entry.type,
            "Queue": entry.queue,
            "Handler": entry.handler,
            "Saga key": entry.saga_key,
            **({"Told": f"{entry.told.saga} {entry.told.key!r}"} if entry.told else {}),
            **({"Sent back from": ", ".join(entry.former_names)} if entry.former_names else {}),
            "Attempts": entry.attempts,
            "Failed": entry.failed_at,
            "Error": error_text(entry.error_type, entry.reason) or None,
        }
    )
    printing.print_block(f"Body ({entry.body.encoding})", printing.indented(entry.body.content))
    printing.print_heading("Headers")
    shown_apart = h.FAILURE - {h.DROPPED_HEADERS}
    printing.print_fields({f"  {k}": value for k, value in entry.headers.items() if k not in shown_apart})
    if entry.traceback:
        printing.print_block("Traceback", entry.traceback)


def _print_retries(found: Retries) -> None:
    if not found.retries:
        say("No retry of the last day is on record. A command records one only if it is given --bus.")
    for it in found.retries:
        by = f" by {it.user}" if it.user else ""
        say(f"{it.at:%Y-%m-%d %H:%M:%S} UTC: {count(it.sent, 'message')} sent back{by}. {it.summary}")
        for message in it.messages:
            if message.state != "handled":
                say(f"  {message.type} {message.message_id}: {message.summary}")


def _warn(outcome: Outcome) -> None:
    if outcome.warning:
        note(f"Warning: {outcome.warning}")
    told = [entry.told for entry in outcome.done if entry.told is not None]
    for saga in told[:_KEPT_SHOWN]:
        note(f"Warning: {saga.warning()}")
    if len(told) > _KEPT_SHOWN:
        note(f"Warning: The same holds for {len(told) - _KEPT_SHOWN:,} more.")
    if outcome.left_told:
        note(
            f"Left out {count(outcome.left_told, 'message')} whose saga was told of the failure and may have "
            "moved on. Pass --include-told to retry those too."
        )


def _report(verb: str, outcome: Outcome, as_json: bool) -> None:
    if as_json:
        told = {"left_told": outcome.left_told} if outcome.left_told else {}
        printing.print_json({verb: outcome.done, "kept": outcome.kept, "missing": outcome.missing} | told)
    else:
        say(f"{verb.capitalize()} {count(len(outcome.done), 'message')}.")
    for kept in outcome.kept[:_KEPT_SHOWN]:
        note(f"Entry {kept.entry.entry} stays in the poison queue. {kept.why}")
    if outcome.kept:
        note(f"Error: {count(len(outcome.kept), 'message')} could not be sent. --to names another queue.")
    if outcome.missing:
        names = ", ".join(map(repr, outcome.missing))
        note(f"Error: No failed message matches {names}. `servicebus errors list` shows the ids.")
    if outcome.kept or outcome.missing:
        raise typer.Exit(Exit.FAILED if outcome.kept else Exit.NOT_FOUND)

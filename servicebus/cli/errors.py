"""`servicebus errors`."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Annotated

import typer

from servicebus.cli import options, printing
from servicebus.cli.exits import Exit
from servicebus.cli.options import BodyFile, Group, JsonOption, Yes, filter_option, grouped
from servicebus.cli.poison_output import (
    counts_by_queue,
    print_entry,
    print_listing,
    print_retries,
    print_warnings,
    report_outcome,
    say_none,
)
from servicebus.cli.poison_source import PoisonSource
from servicebus.cli.printing import count, note, say
from servicebus.cli.send import read_body
from servicebus.errors import UsageError
from servicebus.formats.retries import Place
from servicebus.operations.deliveries import read_deliveries
from servicebus.operations.poison_entries import Entry, FullEntry, Listing, Selection
from servicebus.operations.poison_queue import OnProgress, PoisonQueue
from servicebus.operations.retries import Retries, fate_of, read_retries
from servicebus.operations.views import NotFoundError

app = typer.Typer(no_args_is_help=True, help="Read, retry, edit and purge the messages in the poison queue.")

Ids = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Message ids, or entries.")]
Everything = Annotated[bool, typer.Option("--all", help="Every entry that the filters match.")]
To = Annotated[str | None, typer.Option("--to", metavar="QUEUE", help="Send to this queue instead.")]
Name = Annotated[str, typer.Argument(metavar="ID", help="A message id, or an entry.")]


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


Filters = Annotated[Selection, Group(_filters)]
Source = Annotated[PoisonSource, Group(PoisonSource)]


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
        say_none(filters)
    else:
        print_listing(listing, offset)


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
        say_none(filters)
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
    printing.print_result(entries, as_json, lambda them: printing.print_each(them, print_entry))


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
    print_warnings(outcome)
    report_outcome("retried", outcome, as_json)


@app.command()
@grouped
def retries(source: Source, as_json: JsonOption = False) -> None:
    """Show what came of the latest retries: how many were handled, or failed again.

    Example:
      servicebus errors retries --bus orders:bus
    """
    connections = source.needed_connections("Following retries")

    async def read(parked: PoisonQueue, report: OnProgress) -> Retries:
        async def with_ids(ids: Collection[str]) -> tuple[Sequence[Entry], bool]:
            return (await parked.find(Selection(ids), progress=report)).entries, False

        return await read_retries(connections, with_ids)

    printing.print_result(source.ask(read), as_json, print_retries)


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
    print_warnings(outcome)
    report_outcome("retried", outcome, as_json)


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
    report_outcome("purged", outcome, as_json)


def _chosen(ids: list[str] | None, everything: bool) -> set[str] | None:
    if bool(ids) == everything:
        raise UsageError("Give either message ids or --all. `servicebus errors list` shows the ids.")
    return set(ids) if ids else None


def _confirm(listing: Listing) -> None:
    if not printing.agreed(
        f"This deletes {count(listing.total, 'message')} for good ({counts_by_queue(listing)})."
    ):
        note("Nothing was purged. Pass --yes to purge without the question.")
        raise typer.Exit(Exit.FAILED)

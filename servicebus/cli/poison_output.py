"""What the `errors` commands print."""

import typer

from servicebus.cli import printing
from servicebus.cli.exits import Exit
from servicebus.cli.printing import count, note, say
from servicebus.messages import headers as h
from servicebus.operations.poison_entries import FullEntry, Listing, Selection
from servicebus.operations.poison_queue import Outcome
from servicebus.operations.retries import Retries
from servicebus.operations.views import error_text

_KEPT_SHOWN = 20


def say_none(selection: Selection) -> None:
    say("No failed messages." if selection == Selection() else "No failed message matches.")


def counts_by_queue(listing: Listing) -> str:
    return ", ".join(f"{n:,} from {queue or 'an unknown queue'}" for queue, n in listing.by_queue.items())


def print_listing(listing: Listing, offset: int) -> None:
    printing.print_table(
        ["Entry", "Message id", "Queue", "Type", "Failed", "Error"],
        (
            [e.entry, e.message_id, e.queue, e.type, e.failed_at, error_text(e.error_type, e.reason) or None]
            for e in listing.entries
        ),
        whole="Entry",
    )
    say(f"{count(listing.total, 'failed message')} ({counts_by_queue(listing)}).")
    if again := sum(bool(entry.former_names) for entry in listing.entries):
        say(f"{again:,} of those shown failed again after a retry.")
    if told := sum(entry.told is not None for entry in listing.entries):
        say(f"Sagas were told of {told:,} of those shown. `errors retry --all` leaves such ones out.")
    if (end := offset + len(listing.entries)) < listing.total:
        shown = f"{offset + 1:,} to {end:,}" if offset else f"the oldest {end:,}"
        say(f"These are {shown}; --offset {end} shows the next, and --limit 0 shows all.")


def print_entry(entry: FullEntry) -> None:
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


def print_retries(found: Retries) -> None:
    if not found.retries:
        say("No retry of the last day is on record. A command records one only if it is given --bus.")
    for it in found.retries:
        by = f" by {it.user}" if it.user else ""
        say(f"{it.at:%Y-%m-%d %H:%M:%S} UTC: {count(it.sent, 'message')} sent back{by}. {it.summary}")
        for message in it.messages:
            if message.state != "handled":
                say(f"  {message.type} {message.message_id}: {message.summary}")


def print_warnings(outcome: Outcome) -> None:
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


def report_outcome(verb: str, outcome: Outcome, as_json: bool) -> None:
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

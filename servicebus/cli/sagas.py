"""`servicebus sagas`."""

import asyncio
import json
import shlex
from contextlib import aclosing, suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from servicebus.bus import Bus, view_of
from servicebus.cli import printing, saga_calls
from servicebus.cli.erase import erase
from servicebus.cli.exits import Exit
from servicebus.cli.options import JsonOption, NewerThan, OlderThan, SagaKey, SagaType, filter_option, grouped
from servicebus.cli.printing import count, say
from servicebus.cli.target import Target, Where, with_bus
from servicebus.endpoint.takeover import NODE_TIMEOUTS
from servicebus.errors import ConfigurationError, UsageError
from servicebus.formats.record import ERASED
from servicebus.operations.connections import Connections
from servicebus.operations.followed import FollowedSaga, followed
from servicebus.operations.history import StateChange, Transition
from servicebus.operations.sagas import Backlog, Page, Saga, Sagas
from servicebus.operations.search import Search, Summary, search
from servicebus.operations.statuses import CLOSED, OPEN
from servicebus.operations.views import NotFoundError
from servicebus.ports.transport import ITransport
from servicebus.transports import InMemoryTransport

app = typer.Typer(
    no_args_is_help=True, help="Read, signal, cancel, replay and erase sagas, or take over a Node service's."
)

app.command()(grouped(saga_calls.signal))
app.command()(grouped(saga_calls.cancel))
app.command()(grouped(saga_calls.replay))
app.command()(grouped(erase))


@app.command("list")
@grouped
def list_(
    data_type: SagaType = None,
    status: Annotated[
        str | None, typer.Option(help="Only this status, such as running. For your own field, see --where.")
    ] = None,
    key: Annotated[str | None, filter_option("--key", "Only keys that begin so.", metavar="PREFIX")] = None,
    find: Annotated[
        str | None, filter_option("--find", "A key, its start, or a second key.", metavar="TEXT")
    ] = None,
    where: Annotated[
        list[str] | None,
        filter_option("--where", "Only this value of a searchable field. Repeatable.", metavar="FIELD=VALUE"),
    ] = None,
    older_than: OlderThan = None,
    newer_than: NewerThan = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="The size of a page.")] = 50,
    after: Annotated[str | None, typer.Option(metavar="MARKER", help="Where the last page ended.")] = None,
    as_json: JsonOption = False,
    *,
    target: Where,
) -> None:
    """List sagas by type and key, and count the effects that are not yet known to be sent.

    A search by field, key or age needs --bus. Without --where, it lists the newest first.

    Examples:
      servicebus sagas list
      servicebus sagas list --type Order --status running --json
      servicebus sagas list --bus orders:bus --status open --older-than 2h
      servicebus sagas list --bus orders:bus --where tenant=acme
    """
    if key and find:
        raise UsageError("--find takes the place of --key. Give only one of them.")

    async def read(sagas: Sagas) -> tuple[Page, Backlog, list[str]]:
        plain = key is None and find is None and not (where or older_than or newer_than)
        if plain and status not in ("open", "paused"):
            page = await sagas.page(data_type=data_type, status=status, after=after, limit=limit)
        else:
            wanted = Search(
                saga=data_type,
                status=status,
                prefix=key or "",
                find=find or "",
                created_since=newer_than,
                created_before=older_than,
                where=tuple(where or ()),
            )
            page = await _searched(target.needed_bus("This search"), sagas, wanted, after, limit)
        if not page.sagas and status is not None and status not in (*OPEN, *CLOSED, "open", "paused"):
            raise UsageError(
                f"{status!r} is no status that the bus gives a saga, as running and completed are. For a "
                f"field of the saga's own, make it searchable, and pass --bus MODULE:BUS and --where "
                f"{shlex.quote(f'status={status}')}."
            )
        return page, await sagas.backlog(datetime.now(UTC), data_type=data_type), sagas.types

    page, backlog, types = target.read_sagas(read)
    if as_json:
        printing.print_json({"sagas": page.sagas, "next": page.next, "backlog": backlog})
    else:
        _print_page(page, backlog, types)


@app.command()
@grouped
def show(key: SagaKey, target: Where, data_type: SagaType = None, as_json: JsonOption = False) -> None:
    """Show the sagas with a key: what each waits for, its state, and what became of its messages.

    Examples:
      servicebus sagas show A-17
      servicebus sagas show A-17 --type Order --json
    """
    bus = target.bus or _stand_in(target)

    async def read(sagas: Sagas) -> list[FollowedSaga]:
        found = await sagas.show(key, data_type=data_type)
        async with aclosing(Connections([bus])) as connections:
            return [await followed(connections, sagas.store_of(it.type), it) for it in found]

    found = target.read_sagas(read)
    printing.print_result(found, as_json, lambda them: printing.print_each(them, _print_saga))


@app.command()
@grouped
def history(
    key: SagaKey,
    target: Where,
    data_type: SagaType = None,
    limit: Annotated[int, typer.Option(min=0, help="How many of the latest to show; 0 for all.")] = 50,
    before: Annotated[str | None, typer.Option(metavar="MARKER", help="Where the last page began.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show what happened to a saga: each message in, the change it made, and what went out.

    Examples:
      servicebus sagas history A-17
      servicebus sagas history A-17 --type Order --limit 0 --json
    """
    timeline = target.read_sagas(
        lambda sagas: sagas.history(key, data_type=data_type, limit=limit or None, before=before)
    )
    if as_json:
        printing.print_json(timeline)
        return
    if not timeline.entries:
        say(f"{timeline.saga} {key!r} has no history{' before that' if before else ''}.")
    if timeline.next:
        say(f"For earlier entries, add --before {timeline.next}")
    generation = 1 if all(it.generation == 1 for it in timeline.entries) else None
    for entry in reversed(timeline.entries):
        if entry.generation != generation:
            say(f"Saga {(generation := entry.generation)} with this key:")
        _print_transition(entry)


@app.command("import-timeouts")
@grouped
def import_(
    target: Annotated[Target, with_bus("The bus that takes the sagas over.")],
    collection: Annotated[str, typer.Option(help="Where Node keeps its timeouts.")] = NODE_TIMEOUTS,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count and check, but write nothing.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Copy the timeouts that ServiceConnect for Node left pending to this bus's sagas. Safe to repeat.

    Examples:
      servicebus sagas import-timeouts --bus orders:bus --dry-run
      servicebus sagas import-timeouts --bus orders:bus --json
    """
    from servicebus.endpoint.takeover.stored import import_timeouts  # No other command needs its driver.

    loaded = target.needed_bus("An import")
    adapters = view_of(loaded).adapters()
    result = asyncio.run(import_timeouts(loaded.name, adapters, collection=collection, dry_run=dry_run))
    if as_json:
        printing.print_json(result)
    else:
        say(f"{'Would import' if result.dry_run else 'Imported'} {count(result.imported, 'timeout')}.")
        if result.already_imported:
            say(f"Skipped {result.already_imported:,} imported before.")
        if result.orphaned:
            say(f"Skipped {result.orphaned:,} whose saga has completed.")
        for it in result.refused:
            say(f"Cannot import {it.id} of {it.saga_type} {it.key!r}: {it.why}")
        if not (result.imported or result.already_imported or result.orphaned or result.refused):
            say(
                f"{collection} has none for {', '.join(result.saga_types)}. If you expected some, check the "
                "database, and that each process's data_type is the name that Node stores."
            )
    if result.refused:
        raise typer.Exit(Exit.FAILED)


def _stand_in(target: Target) -> Bus:
    """Give a bus with no code. If only a store is at hand, it has no queues to tell of."""
    try:
        transport: ITransport = target.transport()
    except ConfigurationError:
        transport = InMemoryTransport()
    return Bus("servicebus", transport=transport, store=target.wiring.store)


async def _searched(bus: Bus, sagas: Sagas, wanted: Search, after: str | None, limit: int) -> Page:
    async with aclosing(Connections([bus])) as connections:
        found = await search(connections, wanted, after=after, limit=limit)

    async def in_full(it: Summary) -> list[Saga]:
        with suppress(NotFoundError):  # It has just expired.
            return await sagas.show(it.key, data_type=it.saga)
        return []

    return Page(
        [saga for one in await asyncio.gather(*map(in_full, found.items)) for saga in one], found.next
    )


def _print_transition(entry: Transition) -> None:
    attempt = f", attempt {entry.attempt}" if entry.attempt > 1 else ""
    say(f"{entry.version}. {entry.at:%Y-%m-%dT%H:%M:%SZ}  {entry.handler}{attempt}: {entry.status}")
    say(f"   in      {entry.message_type} {entry.body or ''}  (id {entry.message_id})")
    for change in entry.changes or ():
        say(f"   change  {_change(change)}")
    for it in entry.effects:
        due = f" due {it.due_at:%Y-%m-%dT%H:%M:%SZ}" if it.due_at else ""
        kind = "out" if it.kind == "message" else it.kind
        say(f"   {kind:<7} {it.type} {it.body or ''}{f' to {it.to}' if it.to else ''}{due}")
    if entry.error:
        say(f"   error   {entry.error}")
    if entry.trimmed:
        say("   Part of this entry was too large to keep.")


def _change(change: StateChange) -> str:
    path = ".".join(map(str, change.path))
    old, new = _json(change.old), _json(change.new)
    forms = {"added": f"{path} = {new}", "removed": f"{path} removed (was {old})"}
    return forms.get(change.kind, f"{path}: {old} -> {new}")


def _json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=False, default=str)


def _print_page(page: Page, backlog: Backlog, types: list[str]) -> None:
    if page.sagas:
        printing.print_table(
            ["Type", "Key", "Status", "Updated", "Timeouts", "Unconfirmed"],
            (
                [s.type, s.key, _status(s), s.updated_at, len(s.timeouts), len(s.unsent_effects)]
                for s in page.sagas
            ),
        )
    else:
        say(f"No sagas found. The types here are: {', '.join(types) or 'none'}.")
    if backlog.unsent_effects:
        age = timedelta(seconds=round(backlog.oldest_age_seconds or 0))
        effects = count(backlog.unsent_effects, "effect")
        say(f"{effects} not yet known to be sent, and perhaps delivered; the oldest is {age} old.")
    else:
        say("Every effect is known to be sent.")
    if page.next:
        say(f"For the next page, add --after {page.next}")


def _status(saga: Saga) -> str | None:
    return "unreadable" if saga.problem else saga.status


def _print_saga(saga: FollowedSaga) -> None:
    if saga.waiting_for:
        say(saga.waiting_for)
    elif saga.status == ERASED:
        say("It was erased. Nothing is left but what stops a repeated message from starting it again.")
    printing.print_fields(
        {
            "Type": saga.type,
            "Key": saga.key,
            "Status": _status(saga),
            "Reason": saga.reason,
            "Compensation error": saga.compensation_error,
            "Problem": saga.problem,
            "State version": saga.state_version,
            "Created": saga.created_at,
            "Updated": saga.updated_at,
            "Closed": saga.closed_at,
            "Expires": saga.expires_at,
        }
    )
    if saga.status != ERASED:
        printing.print_block("State", _json(saga.state, indent=2))
    if saga.result is not None:
        printing.print_block("Result", _json(saga.result, indent=2))
    if saga.links:
        printing.print_heading("Second keys")
        printing.print_table(["Name", "Value"], map(list, saga.links))
    if saga.scatters:
        printing.print_heading("Open scatters")
        printing.print_table(
            ["Name", "Requests", "Unanswered", "Not yet sent"],
            ([it.name, it.requests, it.unanswered, it.unsent] for it in saga.scatters),
        )
    states = {it.id: it.text for it in saga.messages.timers if it.state != "scheduled"}
    if saga.timeouts:
        printing.print_heading("Pending timeouts")
        printing.print_table(
            ["Type", "Name", "Due", "Recurs", "State"],
            ([t.type, t.name, t.due_at, t.recurs, states.get(t.id)] for t in saga.timeouts),
        )
    delayed = {it.id: it.due_at for it in saga.messages.timers if it.kind == "delayed"}
    if delayed := delayed | {it.id: it.due_at for it in saga.delayed if it.due_at > datetime.now(UTC)}:
        printing.print_heading("Delayed messages")
        printing.print_table(["Id", "Due", "State"], ([id, at, states.get(id)] for id, at in delayed.items()))
    if fates := list(dict.fromkeys([*saga.parked, *saga.messages.failing, *saga.messages.sent])):
        printing.print_heading("Messages")
        printing.print_table(
            ["Type", "State", "News"], ([it.type, it.state, it.text] for it in fates), whole="News"
        )
    if saga.unsent_effects:
        printing.print_heading("Effects not yet known to be sent (sent ones stay for a few seconds)")
        printing.print_table(
            ["Id", "Kind", "Type", "To", "Saved"],
            ([e.id, e.kind, e.type, e.to or "(published)", e.created_at] for e in saga.unsent_effects),
        )

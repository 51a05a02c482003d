"""Finding the stored sagas that this code would leave to nobody."""

import re
from typing import Final

from servicebus.formats import record
from servicebus.formats.timers import saga_queue
from servicebus.operations.check.sampling import PAGE, sagas_of
from servicebus.operations.check.site import ListedStore, Site
from servicebus.operations.check.timers import timeout_stores
from servicebus.operations.statuses import OPEN
from servicebus.workflows.storing import OPEN_STATUSES

_GATE: Final = re.compile(r"([^:]+):v(\d+):([^:]+)")


async def check_orphans(site: Site) -> None:
    queues = [saga_queue(queue) for store in timeout_stores(site) for queue in await store._queues()]
    endpoints = {*site.others, *(it[1] for it in queues if it)}
    # The endpoint "billing.eu" has data types that begin like those of "billing".
    longer = tuple(f"{it}." for it in endpoints if it.startswith(f"{site.name}."))
    gone = site.ever_included - site.included.keys()
    for data_type, store in site.stored:
        if (storage := site.included.get(data_type)) is not None:
            if storage.store is not store and not any(it == (data_type, storage.store) for it in site.stored):
                text = "These open sagas are in another store than the one that this code gives their saga."
                await _report(site, store, data_type, text, "Keep its store=, or copy the sagas first.")
        elif data_type in gone or (
            data_type.startswith(f"{site.name}.") and not data_type.startswith(longer)
        ):
            gone.add(data_type)
            if not site.taken_by(data_type):
                remedy = (
                    f"If the saga was renamed, pass it data_type={data_type!r}. If it moves, start its new "
                    "endpoint first. Otherwise keep it until they have ended."
                )
                if _GATE.fullmatch(data_type):
                    remedy = "Keep the Participant of that version until its workflows have ended."
                await _report(site, store, data_type, "No endpoint would include these open sagas.", remedy)
        else:
            await _check_for_a_renamed_endpoint(site, store, data_type)
    await _check_participants(site, {it for it in gone if not site.taken_by(it)})


async def _check_for_a_renamed_endpoint(site: Site, store: ListedStore, data_type: str) -> None:
    for storage in site.included.values():
        definition = storage.definition
        if definition.data_type is not None or not data_type.endswith(f".{definition.name}"):
            continue
        # Two services may each have a saga of this name, so one that has run here is no sign of a rename.
        if storage.data_type in {*site.ever_included, *(name for name, _ in site.stored)}:
            continue
        takes = {step.codec.name for step in definition.steps if step.key_of}
        other = site.taken_by(data_type)
        if other is None or takes.issuperset(site.others[other].sagas[data_type].types):
            old = data_type.removesuffix(f".{definition.name}")
            text = f"This code would look under {storage.data_type}, and not see these open sagas."
            remedy = (
                f"If {old!r} was renamed, or its saga moves here, pass data_type={data_type!r}. "
                f"If it is another saga, say so with data_type={storage.data_type!r}."
            )
            await _report(site, store, data_type, text, remedy, certain=site.own is None)


async def _report(
    site: Site, store: ListedStore, data_type: str, text: str, remedy: str, *, certain: bool = True
) -> None:
    if counts := await store.count_by_status(data_type, OPEN):
        rows = await store.list_sagas(data_type=data_type, status=min(counts), limit=1)
    else:
        # A row that another program wrote has no status, and is open.
        rows = await store.list_sagas(data_type=data_type, limit=PAGE)
        rows = [row for row in rows if record.BOOKKEEPING not in row.data]
    if rows:
        key, count = rows[0].key.correlation_id, sum(counts.values()) or len(rows)
        site.found.add("break" if certain else "warning", "orphan", data_type, key, text, remedy, count=count)


async def _check_participants(site: Site, gone: set[str]) -> None:
    """A step that has ended, or has not begun, is still needed while its workflow is open."""
    digests = {(it.name, it.version): it.digest for it in site.session.registry.workflows.participating_in()}
    missing: dict[tuple[str, int], list[str]] = {}
    for data_type in sorted(gone):
        if gate := _GATE.fullmatch(data_type.removeprefix(f"{site.name}.")):
            missing.setdefault((gate[1], int(gate[2])), []).append(gate[3])
    unseen = {name for name, _ in (*digests, *missing)} - site.session.registry.workflows.orchestrators.keys()
    wanted = set(unseen)
    for data_type, store in site.stored if wanted else ():
        first = await store.list_sagas(data_type=data_type, limit=1)
        name = first[0].data.get("workflow") if first and "sagaId" in first[0].data else None
        if not isinstance(name, str) or name not in wanted:
            continue
        unseen.discard(name)
        async for row in sagas_of(store, data_type, OPEN_STATUSES, site.found):
            if not isinstance(version := row.data.get("version"), int):
                continue
            if steps := missing.get((name, version)):
                text = f"These need the Participant for {', '.join(steps)} of version {version}."
            elif digests.get((name, version)) not in (None, row.data.get("digest")):
                text = f"These began under version {version}, which has other steps here."
            else:
                continue
            remedy = f"Keep version {version} and its participants unchanged until its instances have ended."
            site.found.add("break", "version", data_type, row.key.correlation_id, text, remedy)
    for name, version in missing:
        if name in unseen:
            text = (
                f"This code has no Participant for version {version}, and its instances are in no store here."
            )
            remedy = "See with servicebus workflows list, on its orchestrator, that none is open."
            site.found.add("warning", "unread", f"Workflow {name}", None, text, remedy, count=0)

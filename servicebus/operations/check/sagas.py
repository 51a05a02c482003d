"""Loading the stored sagas that this code includes, with all that they hold."""

import re
from collections import Counter

from servicebus.engine.history import History
from servicebus.engine.pages import Pages
from servicebus.engine.replay import replay
from servicebus.engine.storage import Storage
from servicebus.errors import (
    InvalidMessageError,
    NewerStateError,
    StoredFormatError,
    UnavailableError,
)
from servicebus.formats import record
from servicebus.formats.record import Bookkeeping, Fields
from servicebus.formats.scatters import gather_codec, scatters_in
from servicebus.messages.codec.renames import renames_in
from servicebus.operations.check.messages import Messages
from servicebus.operations.check.report import Level
from servicebus.operations.check.sampling import sagas_of
from servicebus.operations.check.site import Site
from servicebus.patterns.aggregator import Buffer
from servicebus.ports.store import ISagaListing, ListedSaga
from servicebus.processes.gather import Gatherer
from servicebus.workflows.orchestrator import Orchestrator


class StoredSagas:
    """The sagas of one type."""

    def __init__(self, site: Site, storage: Storage, messages: Messages) -> None:
        self._site = site
        self._storage = storage
        self._messages = messages
        self._definition, self._type, self._add = storage.definition, storage.data_type, site.found.add
        self._versions: Counter[int] = Counter()

    async def check(self) -> None:
        store, definition = self._storage.store, self._definition
        if not isinstance(store, ISagaListing):
            text = f"{type(store).__name__} cannot list its sagas, so none was read."
            self._add("warning", "unread", self._type, None, text, "Implement ISagaListing.", count=0)
            return
        description = definition.style.description
        # An ended saga is loaded again only by the handlers that run after its end.
        ended_too = definition.handlers_after_complete and not (description.plans or description.internal)
        statuses = None if ended_too else definition.style.open_statuses
        indexed = definition.version + 1 if definition.searchable else 0
        example = None
        async for row in sagas_of(store, self._type, statuses, self._site.found, indexed):
            example = row.key.correlation_id
            await self._check(row)
        if self._versions and max(self._versions) < definition.version:
            self._add(
                *("note", "version", self._type, example),
                f"This code raises the version to {definition.version}. Older code cannot load a saga "
                "that it has saved, so a rollback would stall those.",
                "Deploy it wherever these sagas are read, web processes included.",
                count=self._versions.total(),
            )

    async def _check(self, row: ListedSaga) -> None:
        key, version = row.key.correlation_id, None
        try:
            stored, kept = record.split(self._type, row.data)
            if kept and kept.status == record.ERASED:
                return
            version = kept.state_version if kept else 1
            self._versions[version] += 1
            fields = self._storage.upgraded(key, stored, version)
            data = self._definition.read(fields, key)
        except Exception as error:
            text = f"The state cannot be loaded. {type(error).__name__}: {error}"
            # The codec's errors begin with the field. An index or a key would make each differ.
            field = re.split(r"[:\[]", str(error))[0] if isinstance(error, InvalidMessageError) else ""
            like = (type(error).__name__, version, field)
            self._add("break", "state", self._type, key, text, self._remedy(error, version), like=like)
            return
        for rename in renames_in(codec, fields) if (codec := self._definition.state) else ():
            remedy = (
                "If it was renamed, keep its stored name, or raise version and move the value in upgrade. "
                "If they are unrelated, go on declaring the old field."
            )
            self._add("break", "field", self._type, key, str(rename), remedy)
        if isinstance(data, Buffer):
            self._messages.check_batch(self._definition, data.messages, self._type, key)
        if kept is None:
            return
        for name in {it.type for it in kept.timeouts} | {
            gather_codec(it.name).name for it in scatters_in(kept.notes).values()
        }:
            self._messages.check_timeout_type(self._storage, name, key)
        await self._check_scatters(key, kept)
        for effect in kept.effects:
            if effect.kind == "command":
                self._messages.check_command(effect, self._type, key)
        if isinstance(style := self._definition.style, Orchestrator):
            if fault := style.pin_fault(key, data.version, data.digest):
                remedy = f"Include version {data.version} unchanged until its instances have ended."
                self._add("break", "version", self._type, key, fault, remedy, like=data.version)
        elif not style.does_io:
            await self._replay(key, stored, kept)

    def _remedy(self, error: Exception, version: int | None) -> str:
        if isinstance(error, NewerStateError):
            return "Newer code has saved these. Deploy code that knows their version."
        if isinstance(error, StoredFormatError):
            return "Mend or restore their rows."
        if version != self._definition.version and self._definition.upgrade is not None:
            return f"Have upgrade convert the state of version {version}."
        return "Let the class read the stored form, or raise version and convert it in upgrade."

    async def _check_scatters(self, key: str, kept: Bookkeeping) -> None:
        gatherers = {step.codec.name: step.decide for step in self._definition.steps}
        for scatter in scatters_in(kept.notes).values():
            if isinstance(gatherer := gatherers.get(gather_codec(scatter.name).name), Gatherer):
                pages = Pages(self._storage.store, self._type, key)
                try:
                    await gatherer.read(scatter, pages, self._site.session.runtime)
                except UnavailableError:
                    raise
                except Exception as error:
                    text = f"The scatter {scatter.name!r} cannot be gathered. {error}"
                    remedy = "Keep the classes of its requests and replies able to read the stored ones."
                    self._add("break", "message", self._type, key, text, remedy, like=scatter.name)

    async def _replay(self, key: str, stored: Fields, kept: Bookkeeping) -> None:
        try:
            history = await History(self._storage.store, self._type).read(key, stored, kept, None)
            difference = await replay(self._storage, history, self._site.session.runtime)
        except UnavailableError:
            raise
        except Exception:  # An upgrade function may not take the earliest states of a history.
            text = "These were not replayed, since their history is off, partial or unreadable."
            self._add("note", "unread", self._type, key, text, "A saga needs its history from its start.")
            return
        if difference is None:
            return
        entry, what = difference.entry, difference.what
        # The state is stored, so another outcome harms no running saga. A handler that now raises would.
        raises = what == "error" and entry.error is None
        unreadable = str(difference.replayed).startswith(InvalidMessageError.__name__)
        breaks = raises and not unreadable and not self._site.has_middleware
        text = f"A replay departs from the history in the {what} of {entry.handler}."
        if what == "error":
            text += f" It is now {difference.replayed}."
        remedy = "Mend the handler." if breaks else "If that is meant, nothing needs doing."
        remedy += " To see the difference, run servicebus sagas replay."
        if self._site.has_middleware:
            remedy += " That runs the middleware too, which this check leaves out."
        level: Level = (
            "break" if breaks else "note" if self._site.has_middleware and not raises else "warning"
        )
        self._add(level, "replay", self._type, key, text, remedy, like=(what, entry.handler))

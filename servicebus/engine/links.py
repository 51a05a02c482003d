"""Second keys. Each is a small row of its own in the saga's store, kept through the four methods."""

from collections.abc import Awaitable, Iterable
from functools import partial

from servicebus.engine.storage import Storage
from servicebus.errors import ConcurrencyError, DuplicateSagaError, LinkTakenError
from servicebus.formats.erasure import erasures_type, link_digest
from servicebus.formats.links import CODEC, Link
from servicebus.formats.record import KEY, side_type
from servicebus.messages import headers as h
from servicebus.messages.envelope import Envelope
from servicebus.messages.identity import SagaAddress
from servicebus.pipeline.incoming import Incoming
from servicebus.pipeline.outages import Outages
from servicebus.pipeline.retry import RetryPolicy
from servicebus.ports.store import FoundSaga


class Links:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._store = storage.store

    async def find(self, name: str, value: str) -> SagaAddress | None:
        found = await self._row(name, value)
        if found is None:
            return None
        return SagaAddress(found.data["instance"], self._storage.data_type, found.data["key"])

    def follow(self, name: str, value: str, outages: Outages) -> Awaitable[SagaAddress | None]:
        return outages.retry_during_outage(partial(self.find, name, value))

    async def was_erased(self, name: str, value: str) -> bool:
        data_type = erasures_type(self._storage.data_type)
        return await self._store.find_by_correlation_id(data_type, link_digest(name, value)) is not None

    async def claim(self, link: Link) -> None:
        """Raises `LinkTakenError` if it leads to another saga."""
        row = {KEY: link.value, "key": link.key, "instance": link.instance}
        while True:
            try:
                if (found := await self._row(link.name, link.value)) is None:
                    await self._store.insert(self._data_type(link.name), row)
                elif found.data["instance"] != link.instance and await self._may_replace(link, found):
                    await self._store.update(self._data_type(link.name), row, found.concurrency_token)
            except (DuplicateSagaError, ConcurrencyError):
                continue  # The next look shows who won.
            return

    async def release(self, links: Iterable[Link]) -> None:
        housekeeping = self._storage.housekeeping
        for link in links:
            found = await self._row(link.name, link.value)
            if found is None or found.data["instance"] != link.instance:
                continue
            if housekeeping is None:
                await self._store.delete(self._data_type(link.name), link.value)
            else:
                token = found.concurrency_token
                await housekeeping.delete_if_unchanged(self._data_type(link.name), link.value, token)

    async def _may_replace(self, link: Link, found: FoundSaga) -> bool:
        key = found.data["key"]
        holder = await self._storage.load(key)
        if holder is not None and holder.erased:
            return True
        if not (holder and holder.bookkeeping and holder.bookkeeping.instance == found.data["instance"]):
            return True
        if key == link.key:  # A repeat, from before the key was reused.
            return False
        raise LinkTakenError(
            f"Saga {link.saga} {link.key!r} cannot be linked to {link.name} {link.value!r}, which leads to "
            f"saga {link.saga} {key!r}. Find out which is right; retry this once the other has expired."
        )

    def _row(self, name: str, value: str) -> Awaitable[FoundSaga | None]:
        return self._store.find_by_correlation_id(self._data_type(name), value)

    def _data_type(self, name: str) -> str:
        return side_type("link", f"{self._storage.data_type}:{name}")


class LinkInbox:
    """Takes a refused link that an operator has sent back from the poison queue."""

    name = "link"
    codec = CODEC

    def __init__(self, storage: Storage, retry: RetryPolicy) -> None:
        self.retry = retry
        self._storage = storage

    def accepts(self, envelope: Envelope) -> bool:
        return envelope.text(h.SAGA_LINK) == self._storage.data_type

    async def handle(self, incoming: Incoming) -> None:
        await Links(self._storage).claim(incoming.take())

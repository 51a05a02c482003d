"""Delayed messages. Each waits in the timeout store, and leaves unless it is due after its saga's retention.

Only retention drops them, and it does so before it removes the record. So a row whose saga is gone was in
time, however late this worker is.
"""

from collections.abc import Iterable
from datetime import timedelta

import msgspec

from servicebus.engine.relay import Again, send_stored
from servicebus.engine.storage import Storage
from servicebus.errors import StoredFormatError
from servicebus.messages.identity import SagaAddress
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.store import TimeoutRecord

_WAIT_FOR_RETENTION = timedelta(seconds=30)


class _Payload(msgspec.Struct, rename="camel"):
    origin: str | None = None
    due_at: int = 0


class DelayedMessages:
    def __init__(self, storages: Iterable[Storage], runtime: Runtime) -> None:
        self._storages = {storage.data_type: storage for storage in storages}
        self._runtime = runtime

    async def carry_out(self, row: TimeoutRecord) -> Again | None:
        if await self._is_past_retention(row):
            # A late message may yet move the deadline.
            return Again(self._runtime.clock.now() + _WAIT_FOR_RETENTION, row.payload)
        await send_stored(self._runtime.sender, row)
        return None

    async def _is_past_retention(self, row: TimeoutRecord) -> bool:
        try:
            payload = msgspec.json.decode(row.payload, type=_Payload)
            origin = SagaAddress.parse(payload.origin)
            if origin is None or origin.data_type not in self._storages:
                return False
            loaded = await self._storages[origin.data_type].load(origin.key)
        except (msgspec.DecodeError, StoredFormatError):
            return False  # Sending parks a damaged row, and a record that cannot be read holds nothing back.
        if loaded is None or (books := loaded.bookkeeping) is None or books.instance != origin.instance:
            return False
        return books.expires_at is not None and payload.due_at > books.expires_at

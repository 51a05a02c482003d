"""Delayed messages. Each waits in the timeout store, and leaves unless it is due after its saga's retention.

Only retention drops them, and it does so before it removes the record. It also keeps the record for a little
while after one falls due. So a saga that is gone sooner than that was deleted by hand, or lost in a restore.
"""

from collections.abc import Iterable
from datetime import timedelta

import msgspec

from servicebus.engine.relay import Again, send_stored
from servicebus.engine.storage import Storage
from servicebus.errors import SagaNotFoundError, StoredFormatError
from servicebus.messages.identity import SagaAddress
from servicebus.pipeline.runtime import Runtime
from servicebus.ports.clock import to_millis
from servicebus.ports.store import TimeoutRecord

_WAIT_FOR_RETENTION = timedelta(seconds=30)


class _Payload(msgspec.Struct, rename="camel"):
    origin: str | None = None
    due_at: int = 0


class _PastRetention(Exception):
    pass


class DelayedMessages:
    def __init__(self, storages: Iterable[Storage], runtime: Runtime) -> None:
        self._storages = {storage.data_type: storage for storage in storages}
        self._runtime = runtime

    async def carry_out(self, row: TimeoutRecord) -> Again | None:
        try:
            await self._check_origin(msgspec.json.decode(row.payload, type=_Payload))
        except (msgspec.DecodeError, StoredFormatError):
            pass  # Sending parks a damaged row, and a record that cannot be read holds nothing back.
        except _PastRetention:
            # A late message may yet move the deadline.
            return Again(self._runtime.clock.now() + _WAIT_FOR_RETENTION, row.payload)
        except SagaNotFoundError as error:
            await send_stored(self._runtime.sender, row, parked_for=error)
            return None
        await send_stored(self._runtime.sender, row)
        return None

    async def _check_origin(self, payload: _Payload) -> None:
        origin = SagaAddress.parse(payload.origin)
        if origin is None or (storage := self._storages.get(origin.data_type)) is None:
            return
        loaded = await storage.load(origin.key)
        if loaded is not None and (books := loaded.bookkeeping) and books.instance == origin.instance:
            if books.expires_at is not None and payload.due_at > books.expires_at:
                raise _PastRetention
        elif 0 <= to_millis(self._runtime.clock.now()) - payload.due_at < storage.grace_for_delayed_ms:
            raise SagaNotFoundError(
                f"Saga {origin.data_type} {origin.key!r} scheduled this message, and was then deleted, or "
                "lost in a restore. Retry it if it should still leave, or else discard it."
            )

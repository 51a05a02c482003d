"""A worker whose limited handler writes down each call, and hangs in those that it is told to."""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path

from servicebus import Bus, Limit, Process, ProcessData


@dataclass
class Charge:
    account: str
    number: int


@dataclass
class Account(ProcessData):
    charges: int = 0


account = Process("Account", Account, correlate_by="account")


@account.starts_with(limit=Limit("provider", rate=100, concurrency=2))
async def charge(message: Charge, data: Account, context) -> None:
    if message.number in (50, 51) and not Path("released").exists():
        Path(f"hung-{message.number}").write_text(str(os.getpid()))
        await asyncio.Event().wait()
    data.charges += 1


bus = Bus("billing")
bus.include(account)

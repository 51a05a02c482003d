"""A service whose handlers write rows of their own, and a view of those rows on each kind of store."""

import os
import signal
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from servicebus import Bus, Process, ProcessData

CREATE = "CREATE TABLE entries (name TEXT)"


@dataclass
class Post:
    name: str


@dataclass
class Deposit:
    account: str
    name: str


@dataclass
class Counted:
    count: int


@dataclass
class Account(ProcessData):
    deposits: int = 0


async def write(transaction, name):
    if isinstance(transaction, sqlite3.Connection):
        transaction.execute("INSERT INTO entries VALUES (?)", [name])
    elif hasattr(transaction, "cursor"):
        await transaction.execute("INSERT INTO entries VALUES (%s)", [name])
    else:
        entries = transaction.client.get_default_database().entries
        await entries.insert_one({"name": name}, session=transaction)


def entries(url, *, create=False):
    """The names, sorted."""
    if url.startswith("mongodb"):
        from pymongo import MongoClient

        with MongoClient(url) as client:
            if create:
                client.get_default_database().create_collection("entries")
            return sorted(row["name"] for row in client.get_default_database().entries.find())
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
    else:
        import psycopg

        connection = psycopg.connect(url, autocommit=True)
    with closing(connection):
        if create:
            connection.execute(CREATE)
        return sorted(name for (name,) in connection.execute("SELECT name FROM entries"))


def ledger(hook=None, **options):
    """`hook` runs in each handler, after its write."""
    bus, account = Bus("ledger", **options), Process("Account", Account, correlate_by="account")

    @bus.handler(transactional=True)
    async def post(message: Post, context):
        await write(context.transaction, message.name)
        context.publish(Counted(0))
        if hook:
            await hook(message, context)

    @account.starts_with(transactional=True)
    async def deposit(message: Deposit, data, context):
        await write(context.transaction, message.name)
        data.deposits += 1
        context.publish(Counted(data.deposits))
        if hook:
            await hook(message, context)

    bus.include(account)
    return bus, account


def die_once(moment):
    if not (flag := Path(f"died {moment}")).exists():
        flag.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def dying_bus():
    """A worker that is killed after the handler's write, after the save, and after the commit."""
    from servicebus.engine.commit import Committer
    from servicebus.engine.outbox import Outbox

    save, carry_out = Committer._save, Outbox.carry_out

    async def in_handler(message, context):
        die_once("in the handler")

    async def save_and_die(*arguments, **options):
        await save(*arguments, **options)
        die_once("before the commit")

    async def die_and_carry_out(*arguments):
        die_once("after the commit")
        await carry_out(*arguments)

    Committer._save, Outbox.carry_out = save_and_die, die_and_carry_out
    return ledger(in_handler)[0]

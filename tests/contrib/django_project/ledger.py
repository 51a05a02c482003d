import asyncio
import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from asgiref.sync import async_to_sync
from django.db import DatabaseError, connection, transaction
from django.utils import translation
from structlog.contextvars import get_contextvars

from servicebus import Bus, Process, ProcessData, RetryPolicy
from servicebus.contrib.django import DjangoDatabase
from tests.contrib.django_project.models import Entry


@dataclass
class Post:
    name: str
    then: str = ""


@dataclass
class Posted:
    name: str


@dataclass
class Note:
    name: str


@dataclass
class AsyncNote:
    name: str


@dataclass
class ThreadNote:
    name: str


@dataclass
class Slow:
    name: str


@dataclass
class Speak:
    name: str


@dataclass
class Open:
    name: str


@dataclass
class Account(ProcessData):
    opened: int = 0


# One attempt, so that whatever is charged to a message shows in the poison queue.
bus = Bus(
    "ledger",
    transport=DjangoDatabase(),
    outbox=True,
    retry=RetryPolicy(attempts=1),
    threads=int(os.environ.get("THREADS", 4)),
)
released, both_hold_a_lock, met = threading.Event(), threading.Barrier(2), set()


def note_the_commit():
    Entry.objects.create(
        name=f"committed {get_contextvars().get('message_type')} {translation.get_language()}"
    )


async def note_the_loop():
    is_workers = threading.current_thread() is threading.main_thread()
    await Entry.objects.acreate(name="the worker's loop" if is_workers else "its own loop")


@bus.handler(transactional=True)
def post(message: Post, context):
    Entry.objects.create(name=message.name)
    context.publish(Posted(message.name))
    match message.then:
        case "raise":
            raise ValueError("It failed after its write.")
        case "mark for rollback":
            transaction.set_rollback(True)
        case "catch an error":
            with suppress(DatabaseError):
                Entry.objects.create(name=None)
        case "catch an error around a savepoint":
            with suppress(DatabaseError), transaction.atomic():
                Entry.objects.create(name=None)
        case "commit":
            transaction.commit()
        case "close":
            connection.close()
        case "note the commit":
            translation.activate("de")
            transaction.on_commit(note_the_commit)
        case "fail after the commit":
            transaction.on_commit(lambda: 1 / 0)
        case "leave a block open":
            transaction.atomic().__enter__()
        case "await":
            async_to_sync(note_the_loop)()
        case "send in the transaction":
            bus.blocking().send(Note("sent"), transaction=context.transaction, immediate=True)
        case "lock 1 2" | "lock 2 1":
            first, second = message.then.split()[1:]
            with connection.cursor() as cursor:
                cursor.execute(f"SELECT pg_advisory_xact_lock({first})")
                if first not in met:
                    met.add(first)
                    both_hold_a_lock.wait(30)
                cursor.execute(f"SELECT pg_advisory_xact_lock({second})")


@bus.handler(transactional=True)
def count(message: Posted, context):
    Entry.objects.create(name=f"posted {message.name}")


@bus.handler(transactional=True, timeout=timedelta(milliseconds=200))
def slow(message: Slow, context):
    released.wait(30)
    Entry.objects.create(name=message.name)


@bus.handler
def note(message: Note, context):
    if message.name == "release":
        released.set()
    if message.name == "left open":
        transaction.atomic().__enter__()
    Entry.objects.create(name=message.name)


@bus.handler
async def async_note(message: AsyncNote, context):
    await Entry.objects.acreate(name=message.name)


@bus.handler
async def thread_note(message: ThreadNote, context):
    await asyncio.to_thread(Entry.objects.create, name=message.name)


@bus.incoming
async def in_german(message, context, proceed):
    if not isinstance(message, Speak):
        await proceed()
        return
    translation.activate("de")
    await proceed()
    await Entry.objects.acreate(name=f"middleware {translation.get_language()}")


@bus.handler
def speak(message: Speak, context):
    Entry.objects.create(name=f"handler {translation.get_language()}")
    translation.activate("fr")


account = Process("Account", Account, correlate_by="name")


@account.starts_with(transactional=True)
def opened(message: Open, data: Account, context):
    data.opened += 1
    Entry.objects.create(name=f"opened {message.name}")


@account.on_cancel(transactional=True)
def closed(reason: str, data: Account, context):
    Entry.objects.create(name=reason)


bus.include(account)

"""Every kind of transaction, behind one face. A blocking kind's methods are async only in form."""

import asyncio
import inspect
import sqlite3
import threading
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, replace
from functools import partial

import psycopg
import pymongo

_SETTING_UP = threading.Lock()


@dataclass
class Placed:
    id: str


class Undo(Exception):
    """Raised to roll back."""


async def done(result):
    return await result if inspect.isawaitable(result) else result


@asynccontextmanager
async def entered(manager):
    async with AsyncExitStack() as stack:
        asynchronous = hasattr(manager, "__aenter__")
        yield await done((stack.enter_async_context if asynchronous else stack.enter_context)(manager))


@dataclass
class App:
    native: object
    begin: object
    execute: object = None
    savepoint: object = None
    bus: object = None

    def transaction(self):
        return entered(self.begin())

    def nested(self):
        return entered(self.savepoint())

    async def save(self, id):
        await done(self.execute(f"INSERT INTO orders VALUES ('{id}')"))

    async def send(self, id, **options):
        await done(self.bus.send(Placed(id), transaction=self.native, **options))

    async def place(self, id):
        await self.save(id)
        await self.send(id)


class MongoApp(App):
    async def save(self, id):
        await done(
            self.native.client.get_default_database().orders.insert_one({"_id": id}, session=self.native)
        )


def path_of(url):
    return url.removeprefix("sqlite:///")


@asynccontextmanager
async def with_sqlite3(url, autocommit):
    with closing(sqlite3.connect(path_of(url), isolation_level=None if autocommit else "")) as db:
        db.row_factory = lambda cursor, row: {"row": row}

        @asynccontextmanager
        async def savepoint():
            db.execute("SAVEPOINT inner_one")
            try:
                yield
            except Undo:
                db.execute("ROLLBACK TO inner_one")
                raise

        yield App(db, lambda: db, db.execute, savepoint)


@asynccontextmanager
async def with_psycopg(cls, url, autocommit):
    connection = await done(cls.connect(url, autocommit=autocommit, row_factory=psycopg.rows.dict_row))
    async with entered(connection):
        yield App(connection, connection.transaction, connection.execute, connection.transaction)


@asynccontextmanager
async def with_sqlalchemy(asynchronous, session, url, autocommit):
    from sqlalchemy import create_engine, orm, text
    from sqlalchemy.ext import asyncio as aio

    url = url.replace("postgresql:", "postgresql+psycopg:")
    options = {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
    if asynchronous:
        engine = aio.create_async_engine(url.replace("sqlite:", "sqlite+aiosqlite:"), **options)
    else:
        engine = create_engine(url, **options)
    try:
        manager = (aio.AsyncSession if asynchronous else orm.Session)(engine) if session else engine.connect()
        async with entered(manager) as it:
            yield App(it, it.begin, lambda sql: it.execute(text(sql)), it.begin_nested)
    finally:
        await done(engine.dispose())


@asynccontextmanager
async def with_django(alias, url, autocommit):
    from django import db, setup
    from django.conf import settings
    from django.db.transaction import atomic

    with _SETTING_UP:  # Callers on several threads come here together.
        if not settings.configured:
            settings.configure()
            setup()
    if url.startswith("sqlite"):
        config = {"ENGINE": "django.db.backends.sqlite3", "NAME": path_of(url)}
    else:
        options = psycopg.conninfo.conninfo_to_dict(url)
        config = {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": options.pop("dbname"),
            "OPTIONS": options,
        }
    db.connections[alias] = db.ConnectionHandler({"default": {}, alias: config})[alias]
    with closing(db.connections[alias]) as it:
        block = partial(atomic, using=alias)
        yield App(db.connection if alias == "default" else it, block, lambda s: it.cursor().execute(s), block)


@asynccontextmanager
async def with_mongo(driver, url, autocommit):
    from motor.motor_asyncio import AsyncIOMotorClient

    client = {"sync": pymongo.MongoClient, "async": pymongo.AsyncMongoClient, "motor": AsyncIOMotorClient}
    client = client[driver](url)

    @asynccontextmanager
    async def begin():
        async with entered(await done(session.start_transaction())):
            yield

    try:
        async with entered(await done(client.start_session())) as session:
            yield MongoApp(session, begin)
    finally:
        await done(client.close())


@dataclass
class Kind:
    server: str
    blocking: bool
    open: object

    async def run(self, bus, url, script, *, autocommit=False, blocking=None):
        """Run `script(app)` as such an application would: on the event loop, or in a thread without one."""

        async def main():
            async with self.open(url, autocommit) as app:
                app.bus = bus.blocking() if (self.blocking if blocking is None else blocking) else bus
                await script(app)

        await (asyncio.to_thread(lambda: list(main().__await__())) if self.blocking else main())


KINDS = {
    "sqlite3": Kind("sqlite", True, with_sqlite3),
    "psycopg": Kind("postgres", True, partial(with_psycopg, psycopg.Connection)),
    "psycopg-async": Kind("postgres", False, partial(with_psycopg, psycopg.AsyncConnection)),
    "pymongo": Kind("mongo", True, partial(with_mongo, "sync")),
    "pymongo-async": Kind("mongo", False, partial(with_mongo, "async")),
    "motor": Kind("mongo", False, partial(with_mongo, "motor")),
}
for server in ("sqlite", "postgres"):
    KINDS |= {
        f"django-{server}": Kind(server, True, partial(with_django, "default")),
        f"django-alias-{server}": Kind(server, True, partial(with_django, "shop")),
        f"session-{server}": Kind(server, True, partial(with_sqlalchemy, False, True)),
        f"connection-{server}": Kind(server, True, partial(with_sqlalchemy, False, False)),
        f"async-session-{server}": Kind(server, False, partial(with_sqlalchemy, True, True)),
        f"async-connection-{server}": Kind(server, False, partial(with_sqlalchemy, True, False)),
    }
POOLED = {
    f"{name}-pgbouncer": replace(kind, server="pgbouncer")
    for name, kind in KINDS.items()
    if kind.server == "postgres"
}
KINDS |= POOLED


def and_pooled(names):
    return [*names, *(pooled for name in names if (pooled := f"{name}-pgbouncer") in POOLED)]


def query(url, statement):
    connect = (
        partial(sqlite3.connect, path_of(url)) if url.startswith("sqlite") else partial(psycopg.connect, url)
    )
    with closing(connect()) as db, db:
        cursor = db.execute(statement)
        return [row[0] for row in cursor] if cursor.description else []


def column(url, table, name="id"):
    """What is committed."""
    if not url.startswith("mongodb"):
        return sorted(query(url, f"SELECT {name} FROM {table}"))
    with pymongo.MongoClient(url) as client:
        rows = client.get_default_database()[table.replace("_", ".")].find()
        return sorted(row["_id" if name == "id" else name] for row in rows)


def orders(url):
    return column(url, "orders")


def waiting(url):
    return column(url, "servicebus_timeouts")

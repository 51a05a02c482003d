"""A service whose handlers write with SQLAlchemy."""

from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from servicebus import Bus
from servicebus.contrib.sqlalchemy import session_of


class Base(DeclarativeBase): ...


class Entry(Base):
    """Nothing in the table stops a double."""

    __tablename__ = "entries"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


class Tag(Base):
    __tablename__ = "tags"
    name: Mapped[str] = mapped_column(primary_key=True)
    uses: Mapped[int] = mapped_column(default=0)


@dataclass
class Post:
    name: str


@dataclass
class Posted:
    name: str


@contextmanager
def connected(url):
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    try:
        with engine.begin() as connection:
            yield connection
    finally:
        engine.dispose()


def with_tables(url):
    with connected(url) as connection:
        Base.metadata.create_all(connection)
        connection.execute(Tag.__table__.insert(), [{"name": "taken"}, {"name": "other"}])
    return url


def names(url):
    with connected(url) as connection:
        return sorted(connection.scalars(select(Entry.name)))


def books(then=None, *, timeout=None, **options):
    """The handler adds an entry that it never flushes, and then awaits `then(session, context)`."""
    bus = Bus("books", **options)

    @bus.handler(transactional=True, timeout=timeout)
    async def post(message: Post, context):
        session_of(context).add(Entry(name=message.name))
        context.publish(Posted(message.name))
        if then:
            await then(session_of(context), context)

    return bus

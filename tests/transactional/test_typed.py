"""What the typed forms do when they run. tests/core/test_registration.py has mypy's view of them."""

import sqlite3
from contextlib import nullcontext
from typing import Any

import pytest
from psycopg import AsyncConnection

from servicebus import Bus, UsageError
from servicebus.stores import SqliteSagaStore
from servicebus.testing import Harness
from tests.transactional.ledger import Post


async def test_a_transaction_is_given_only_as_its_own_class(tmp_path):
    bus = Bus("ledger")

    @bus.handler(transactional=True)
    async def post(message: Post, context):
        assert context.transaction_as(sqlite3.Connection) is context.transaction
        context.transaction_as(AsyncConnection[Any])

    async with Harness(bus, store=SqliteSagaStore(tmp_path / "ledger.db")) as harness:
        with pytest.raises(UsageError, match=r"is a sqlite3\.Connection, not a psycopg\.AsyncConnection"):
            await harness.deliver(Post("a"))


async def test_only_the_replaced_resources_have_stand_ins():
    bus, seen = Bus("ledger"), []
    first, second, third = (bus.resource(lambda: nullcontext("real")) for _ in range(3))

    @bus.handler
    async def post(message: Post, context):
        seen.extend(it.get() for it in (first, second, third))

    async with Harness(bus, resources=first.replaced_by("one") | third.replaced_by("three")) as harness:
        await harness.deliver(Post("a"))

    assert seen == ["one", "real", "three"]

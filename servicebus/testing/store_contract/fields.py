"""The contract of `IFieldIndex`."""

import asyncio
from typing import Any, Protocol

import pytest

from servicebus.ports.store import FieldValue, IFieldIndex, ISagaStore
from servicebus.testing.store_contract.documents import ODD_FIELDS, ODD_KEYS, ORDER, REFUND, record

TENANT = ("tenant",)


class Store(ISagaStore, IFieldIndex, Protocol): ...


async def keys(store: Store, *values: FieldValue, **query: Any) -> list[str]:
    found = await store.find_keys(ORDER, TENANT, values, **query)
    assert found is not None, "the index was built, and find_keys gave None"
    return list(found)


@pytest.mark.asyncio
class FieldIndexContract:
    """Subclass it with a `store` fixture."""

    async def test_an_index_has_the_rows_from_before_and_after_it_was_built(self, store: Store) -> None:
        await store.insert(ORDER, record("before", tenant="acme"))
        await store.insert(ORDER, record("other", tenant="zeta"))
        await store.insert(REFUND, record("refund", tenant="acme"))
        early = await store.find_keys(ORDER, TENANT, ["acme"])
        assert early is None or list(early) == ["before"]

        await asyncio.gather(store.build_index(ORDER, TENANT), store.build_index(ORDER, TENANT))
        await store.insert(ORDER, record("after", tenant="acme"))

        assert await keys(store, "acme") == ["after", "before"]
        assert await keys(store, "zeta", "acme", "zeta") == ["after", "before", "other"]
        assert await keys(store, "none") == await keys(store, "acme", limit=0) == []

    async def test_an_index_follows_a_new_value_a_new_status_and_a_delete(self, store: Store) -> None:
        await store.build_index(ORDER, TENANT)
        token = await store.insert(ORDER, record("1", tenant="acme"))

        token = await store.update(ORDER, record("1", tenant="acme", total=1), token)
        assert await keys(store, "acme") == ["1"]
        token = await store.update(ORDER, record("1", tenant="zeta"), token)
        assert (await keys(store, "acme"), await keys(store, "zeta", statuses=["open"])) == ([], ["1"])
        await store.update(ORDER, record("1", tenant="zeta", status="it's $odd"), token)
        assert await keys(store, "zeta", statuses=["open"]) == []
        assert await keys(store, "zeta", statuses=["it's $odd"]) == await keys(store, "zeta") == ["1"]
        await store.delete(ORDER, "1")
        assert await keys(store, "zeta") == []

    async def test_pages_of_keys_cover_every_row_once(self, store: Store) -> None:
        await store.build_index(ORDER, TENANT)
        for number, key in enumerate(ODD_KEYS):
            await store.insert(ORDER, record(key, tenant="abc"[number % 3], status="xy"[number % 2]))

        listed = await keys(store, *"abc", limit=4)
        while page := await keys(store, *"abc", start=f"{listed[-1]}\0", limit=4):
            assert len(page) == min(4, len(ODD_KEYS) - len(listed))
            listed += page

        assert listed == sorted(ODD_KEYS)
        assert await keys(store, *"abc", start="a.b", limit=1) == ["a.b"]

    async def test_none_finds_a_missing_field_and_no_status_passes_any_filter(self, store: Store) -> None:
        version = ("_saga", "stateVersion")
        await store.insert(ORDER, record("null", tenant=None))
        await store.insert(ORDER, record("text", tenant="null"))
        await store.insert(ORDER, {"correlationId": "foreign"})
        await store.build_index(ORDER, TENANT)
        await store.build_index(ORDER, version)

        assert await keys(store, None) == await keys(store, None, statuses=["open"]) == ["foreign", "null"]
        assert await keys(store, None, statuses=[]) == ["foreign"]
        assert list(await store.find_keys(ORDER, version, [None]) or ()) == ["foreign"]
        assert list(await store.find_keys(ORDER, version, [1]) or ()) == ["null", "text"]

    async def test_a_value_is_never_read_as_a_query(self, store: Store) -> None:
        texts = [key for key in ODD_KEYS if "\0" not in key]
        values: list[FieldValue] = [*texts, "", "%s", "$.tenant", "x\0y", "\1", False, -7, 2**63 - 1, 10**40]
        await store.build_index(ORDER, TENANT)
        for number, value in enumerate(values):
            await store.insert(ORDER, record(str(number), tenant=value))

        for number, value in enumerate(values):
            assert await keys(store, value) == [str(number)], value

    async def test_an_index_refuses_no_save(self, store: Store) -> None:
        await store.build_index(ORDER, TENANT)
        long = "".join(str(number**7) for number in range(5000))
        for name, fields in ODD_FIELDS.items():
            await store.insert(ORDER, record(name, tenant=fields))
        await store.insert(ORDER, record("list", tenant=[1, [2], {}]))
        await store.insert(ORDER, record("long", tenant=long))

        assert await keys(store, long) == ["long"]

"""`bus.search` gives what `bus.find` would, on every store."""

import random
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from uuid import UUID

import pytest

from servicebus import Bus, ConfigurationError, StoredFormatError, StoreUnavailableError, UsageError
from servicebus.dsl import Context, Saga, complete, define_saga
from servicebus.engine import search as engine
from servicebus.stores import InMemorySagaStore, store_from_url
from servicebus.testing import Harness
from tests.search.billing import FIELDS, TYPE, Account, Open, Plan, billing, build, built, insert, saved
from tests.waiting import eventually

OWNER = UUID(int=0xABC)


@pytest.fixture(params=["memory", "sqlite", "postgres", "mongodb"])
def url(request, tmp_path):
    here = {"memory": "memory://", "sqlite": f"sqlite:///{tmp_path}/sagas.db"}
    fixtures = {"postgres": "postgres_url", "mongodb": "mongo_url"}
    return here.get(request.param) or request.getfixturevalue(fixtures[request.param])


@asynccontextmanager
async def searching(url, documents, fields=("tenant",), **options):
    """Gives a function that follows a search through all its pages, and gives the keys."""
    async with store_from_url(url) as store:
        bus, process = billing(store, fields, **options)
        await insert(store, *documents)

        async def keys(limit=50, include_completed=False, **where):
            found, after = [], None
            while True:
                page = await bus.search(
                    process, where=where, after=after, limit=limit, include_completed=include_completed
                )
                assert [it.correlation_id for it in page.instances] == page.keys
                assert len(page.keys) == limit if page.next else page.keys or not found
                found += page.keys
                if (after := page.next) is None:
                    return found

        async with bus:
            await build(bus)
            yield keys


async def test_each_type_of_value_finds_its_equals_and_no_other(url):
    long = "x" * 5000
    stored = {"plan": "gold", "seats": 2**70, "trial": True, "owner": str(OWNER), "renews": "2030-01-31"}
    documents = [
        saved("a", tenant=f"{long}a", price="1.50", coupon=None, code=1, **stored),
        saved("b", tenant=f"{long}b", price="1.5", coupon="null", code="1"),
        saved("c", tenant="a\0b", price="1E+2", code=True),
        saved("d", tenant="a\0c", price="-0.00", seats=1),
    ]
    async with searching(url, documents, FIELDS) as keys:
        assert await keys(plan=Plan.GOLD) == await keys(plan="gold") == ["a"]
        assert await keys(owner=OWNER) == await keys(owner=str(OWNER).upper()) == ["a"]
        assert await keys(seats=2**70, trial=True, renews=date(2030, 1, 31)) == ["a"]
        assert await keys(seats=2**70 + 1) == []
        assert [await keys(code=it) for it in (1, "1", True)] == [["a"], ["b"], ["c"]]
        assert [await keys(price=Decimal(it)) for it in ("1.500", "100", "0")] == [["a", "b"], ["c"], ["d"]]
        assert [await keys(coupon=it) for it in (None, "null", "welcome")] == [["a"], ["b"], ["c", "d"]]
        assert [await keys(tenant=it) for it in (f"{long}b", long, "a\0c")] == [["b"], [], ["d"]]
        for query in ('{"$ne": null}', "' OR '1'='1", "%", ".*", "$tenant", "%s"):
            assert await keys(tenant=query) == []


async def test_a_record_is_found_by_what_it_loads_as(url, caplog):
    def upgrade(fields, version):
        return fields | {"tenant": fields["customer"].lower()} if "customer" in fields else fields

    now = {"stateVersion": 3}
    documents = [
        saved("current", now, tenant="acme", seats=7),
        saved("upgraded", customer="ACME"),
        saved("upgraded away", {"stateVersion": 2}, customer="ZETA", tenant="acme"),
        {"correlationId": "node", "Tenant": "acme", "seats": "7.0"},
        saved("before the field", now),
        saved("other types", now, tenant=42, seats="7"),
        saved("ended", now | {"status": "completed", "closedAt": 1}, tenant="acme"),
        saved("expired", now | {"status": "completed", "closedAt": 1, "expired": True}, tenant="acme"),
        saved("damaged", now, tenant="acme", seats="many"),
    ]
    async with searching(url, documents, ["tenant", "seats"], version=3, upgrade=upgrade) as keys:
        assert await keys(tenant="acme", limit=1) == ["current", "node", "upgraded"]
        assert await keys(tenant="acme", include_completed=True) == ["current", "ended", "node", "upgraded"]
        assert await keys(tenant="") == ["before the field"]
        assert await keys(tenant="42") == ["other types"]
        assert await keys(seats=7) == ["current", "node", "other types"]
    assert "left out a saga" in caplog.text


async def test_a_search_that_passes_many_earlier_records_warns(monkeypatch, caplog):
    monkeypatch.setattr(engine, "_SLOW", 3)
    async with searching("memory://", [saved(key, tenant="zeta") for key in "abcd"], version=2) as keys:
        assert await keys(tenant="acme") == []
    assert caplog.text.count("A search is slow") == 1


async def test_a_record_of_newer_code_fails_the_search_as_it_fails_find():
    async with searching("memory://", [saved("new", {"stateVersion": 2}, tenant="acme")]) as keys:
        with pytest.raises(StoredFormatError, match="Deploy the newer code"):
            await keys(tenant="acme")


async def test_the_pages_of_any_mix_of_fields_have_each_match_once(monkeypatch):
    monkeypatch.setattr(engine, "_BATCH", 8)
    dice = random.Random(16)
    states = {
        f"{number:03}": {
            "tenant": dice.choices("abc", (70, 25, 5))[0],
            "seats": dice.randrange(3),
            "trial": dice.random() < 0.1,
        }
        for number in range(300)
    }
    documents = [
        {"correlationId": key, **state} if dice.random() < 0.05 else saved(key, **state)
        for key, state in states.items()
    ]
    async with searching("memory://", documents, ["tenant", "seats", "trial"]) as keys:
        for state in dice.sample(list(states.values()), 60):
            where = dict(dice.sample(list(state.items()), dice.randint(1, 3)))
            expected = [key for key, it in states.items() if where.items() <= it.items()]
            assert await keys(limit=dice.choice((1, 5, 50)), **where) == expected


async def test_a_page_reads_no_more_than_it_shows(monkeypatch):
    loaded, load = [], InMemorySagaStore.find_by_correlation_id
    documents = [saved(str(n), tenant="rare" if n % 400 == 0 else "common", seats=1) for n in range(1200)]
    async with searching("memory://", documents, ["tenant", "seats"]) as keys:
        await keys(tenant="nobody")  # This opens the store, which costs a read of its own.
        monkeypatch.setattr(
            InMemorySagaStore, "find_by_correlation_id", lambda *it: loaded.append(it[2]) or load(*it)
        )
        assert await keys(seats=1, tenant="rare") == loaded == ["0", "400", "800"]


async def test_a_worker_indexes_what_is_there_and_what_earlier_code_goes_on_saving(url, monkeypatch):
    monkeypatch.setattr(engine, "_FEW", 2)
    monkeypatch.setattr("servicebus.stores.sqlite.fields._ROWS_IN_A_COMMIT", 2)
    store = store_from_url(url)
    old, _ = billing(store if url == "memory://" else url, ())
    new, process = billing(store)

    async def keys():
        return (await new.search(process, where={"tenant": "acme"})).keys

    async def save(key, tenant):
        await old.send(Open(key, tenant))
        await eventually(lambda: has(key, tenant))

    async def has(key, tenant):
        return await new.find(process, key) == Account(correlation_id=key, tenant=tenant)

    async with old.consuming(), new:
        await save("1", "acme")
        assert await keys() == ["1"]
        for key in "2345":
            await save(key, "acme")
        assert not await built(new)
        with pytest.raises(StoreUnavailableError, match=rf"index {TYPE}\.\S+ is not built"):
            await keys()

        async with new.consuming():
            await eventually(lambda: built(new))
        await save("2", "zeta")
        await save("6", "acme")

        assert await keys() == ["1", "3", "4", "5", "6"]


async def test_the_harness_follows_a_saga_from_its_start_to_its_expiry():
    bus, process = billing(None)
    async with Harness(bus) as harness:

        async def found(**options):
            return (await bus.search(process, where={"tenant": "acme"}, **options)).instances

        assert await found() == []
        await harness.deliver(Open("1", "acme"))
        assert await harness.store.find_keys(TYPE, ("tenant",), ["acme"]) == ["1"]
        assert await found() == [Account(correlation_id="1", tenant="acme")]
        await harness.deliver(Open("1", "acme", ends=True))
        assert (len(await found()), len(await found(include_completed=True))) == (0, 1)
        await harness.advance(timedelta(days=8))
        assert await found(include_completed=True) == []


@dataclass
class Trip:
    tenant: str = "class default"
    region: str = "class default"


@pytest.mark.parametrize("initial", [Trip(region="eu"), {"tenant": "", "region": "eu"}])
async def test_a_pure_sagas_page_has_its_keys(initial):
    def opened(saga: Saga, message: Open, context: Context):
        saga.state = {"tenant": 1} if isinstance(initial, dict) else Trip(message.tenant, "us")
        return [complete()] if message.ends else []

    builder = define_saga("Account").state(initial).correlate("key").searchable("tenant", "region")
    bus, trip = Bus("billing"), builder.on(Open, opened).build()
    bus.include(trip)
    async with Harness(bus) as harness:
        await insert(harness.store, saved("old"))
        await harness.deliver(Open("open", "1"))
        await harness.deliver(Open("ended", "1", ends=True))

        async def keys(**where):
            return (await bus.search(trip, where=where)).keys

        if isinstance(initial, dict):
            assert [await keys(tenant=it) for it in (1, "1", True, None)] == [["open"], [], [], ["old"]]
        else:
            assert (await keys(tenant="1"), await keys(region="eu")) == (["open"], ["old"])


@pytest.mark.parametrize(
    ("where", "complaint"),
    [
        ({"tenat": "acme"}, "not a searchable field of Account. Did you mean 'tenant'?"),
        ({"plan": "gold"}, "Its searchable fields are: tenant, seats"),
        ({"tenant.$ne": "x"}, "not a searchable field"),
        ({"$where": "true"}, "not a searchable field"),
        ({"tenant": {"$ne": None}}, "Account.tenant cannot have the value"),
        ({"tenant": ["a", "b"]}, "expected text"),
        ({"tenant": None}, "expected text"),
        ({"tenant": "\ud800"}, "lone surrogate"),
        ({"seats": True}, "expected a whole number"),
        ({"seats": "many"}, "expected a whole number"),
        ({}, "needs a field and a value"),
        ("tenant=acme", "needs a field and a value"),
    ],
)
async def test_a_wrong_search_says_why(where, complaint):
    bus, process = billing("memory://", ["tenant", "seats"])
    async with bus:
        with pytest.raises(UsageError) as refusal:
            await bus.search(process, where=where)
    assert complaint in str(refusal.value)


@pytest.mark.parametrize(
    ("searchable", "complaint"),
    [
        (["tenat"], "Did you mean 'tenant'?"),
        ("tenant", "Make it a list of names, such as ['tenant']"),
        (None, "Make it a list"),
        ([["tenant"]], "each field's name by itself"),
        (["address.city"], "A field inside another"),
        (["correlation_id"], "use bus.find"),
        *(([name], "cannot compare for equality") for name in ("tags", "rate", "seen")),
    ],
)
def test_a_wrong_registration_names_the_saga(searchable, complaint):
    with pytest.raises(ConfigurationError, match="Account") as refusal:
        billing(None, searchable)
    assert complaint in str(refusal.value)


def test_start_up_refuses_what_cannot_be_indexed():
    class OwnStore:
        find_by_correlation_id = insert = update = delete = print

    with pytest.raises(ConfigurationError, match="Account has searchable fields, and OwnStore cannot index"):
        billing(OwnStore())[0].check()
    with pytest.raises(ConfigurationError, match="Account has searchable fields and version 2030"):
        billing("memory://", version=2030)[0].check()

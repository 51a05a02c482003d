"""Whose fault each of MongoDB's errors is."""

import socket
from contextlib import suppress
from types import SimpleNamespace

import dns.asyncresolver
import dns.name
import dns.resolver
import pytest
from mongomock_motor import AsyncMongoMockClient
from pymongo import AsyncMongoClient, WriteConcern, errors

from servicebus import Process, ProcessData
from servicebus.errors import (
    ConcurrencyError,
    ConfigurationError,
    InvalidMessageError,
    StoreUnavailableError,
    UsageError,
)
from servicebus.stores import MongoSagaStore
from servicebus.stores.mongodb.failures import Server
from servicebus.testing.store_contract.documents import ORDER, record
from servicebus.transports import InMemoryTransport
from tests.field.site import open_site, quickly
from tests.hosting.project import assert_one_line, project_in
from tests.servers.mongodb import MongoDb, ReplicaSet, failing, fresh_name
from tests.transactional.ledger import Counted, Post
from tests.waiting import eventually, wait_until

OUTAGE, SET_UP, ROW = StoreUnavailableError, ConfigurationError, InvalidMessageError
RACE, HANDLER, ITS_OWN = ConcurrencyError, UsageError, errors.OperationFailure
SERVER = Server("MongoDB at db:27017", 1)
QUOTA = "you are over your space quota, using 513 MB of 512 MB"

# The code, its name or words, and what it means at start-up, for a call later on, and for one row of a batch.
STORES_OWN_CALLS = [
    (13, "Unauthorized", SET_UP, OUTAGE, OUTAGE),
    (18, "AuthenticationFailed", SET_UP, OUTAGE, OUTAGE),
    (391, "ReauthenticationRequired", SET_UP, OUTAGE, OUTAGE),
    (8000, "bad auth : authentication failed", SET_UP, OUTAGE, OUTAGE),
    (8000, QUOTA, OUTAGE, OUTAGE, OUTAGE),
    (14031, "OutOfDiskSpace", OUTAGE, OUTAGE, OUTAGE),
    (371, "UserWritesBlocked", OUTAGE, OUTAGE, OUTAGE),
    (10107, "NotWritablePrimary", OUTAGE, OUTAGE, OUTAGE),
    (11602, "InterruptedDueToReplStateChange", OUTAGE, OUTAGE, OUTAGE),
    (91, "ShutdownInProgress", OUTAGE, OUTAGE, OUTAGE),
    (50, "MaxTimeMSExpired", OUTAGE, OUTAGE, OUTAGE),
    (64, "WriteConcernTimeout", OUTAGE, OUTAGE, OUTAGE),
    (79, "UnknownReplWriteConcern", SET_UP, OUTAGE, OUTAGE),
    (100, "UnsatisfiableWriteConcern", SET_UP, OUTAGE, OUTAGE),
    (13388, "StaleConfig", OUTAGE, OUTAGE, OUTAGE),
    (133, "FailedToSatisfyReadPreference", OUTAGE, OUTAGE, OUTAGE),
    (187, "LinearizableReadConcernError", OUTAGE, OUTAGE, OUTAGE),
    (61, "ShardKeyNotFound", OUTAGE, OUTAGE, OUTAGE),
    (365, "TemporarilyUnavailable", OUTAGE, OUTAGE, OUTAGE),
    (462, "IngressRequestRateLimitExceeded", OUTAGE, OUTAGE, OUTAGE),
    (999_999, "a code from the future", OUTAGE, OUTAGE, OUTAGE),
    (59, "CommandNotFound", SET_UP, OUTAGE, OUTAGE),
    (85, "IndexOptionsConflict", SET_UP, OUTAGE, OUTAGE),
    (166, "CommandNotSupportedOnView", SET_UP, OUTAGE, OUTAGE),
    (13297, "DatabaseDifferCase", SET_UP, OUTAGE, OUTAGE),
    (2, "BadValue", SET_UP, OUTAGE, ROW),
    (15, "Overflow", OUTAGE, OUTAGE, ROW),
    (121, "DocumentValidationFailure", OUTAGE, OUTAGE, ROW),
    (171, "CannotIndexParallelArrays", OUTAGE, OUTAGE, ROW),
    (10334, "BSONObjectTooLarge", OUTAGE, OUTAGE, ROW),
    (11000, "DuplicateKey", OUTAGE, OUTAGE, ROW),
]

# The code, its name, and what it means for a handler's statement, and for the save or the commit.
IN_A_TRANSACTION = [
    (18, "AuthenticationFailed", OUTAGE, OUTAGE),
    (8000, "AtlasError", OUTAGE, OUTAGE),
    (371, "UserWritesBlocked", OUTAGE, OUTAGE),
    (14031, "OutOfDiskSpace", OUTAGE, OUTAGE),
    (189, "PrimarySteppedDown", OUTAGE, OUTAGE),
    (112, "WriteConflict", RACE, RACE),
    (24, "LockTimeout", RACE, RACE),
    (246, "SnapshotUnavailable", RACE, RACE),
    (272, "MigrationConflict", RACE, RACE),
    (251, "NoSuchTransaction, as after an election", RACE, RACE),
    (290, "TransactionExceededLifetimeLimitSeconds", HANDLER, HANDLER),
    (257, "TransactionTooLarge", HANDLER, HANDLER),
    (388, "TransactionTooLargeForCache", HANDLER, HANDLER),
    (50, "MaxTimeMSExpired", ITS_OWN, OUTAGE),
    (263, "OperationNotSupportedInTransaction", ITS_OWN, OUTAGE),
]


def raised_by(error, **options):
    with pytest.raises((OUTAGE, SET_UP)) as raised, SERVER.bounded(**options):
        raise error
    assert "MongoDB at db:27017" in str(raised.value)
    return raised.value


@pytest.mark.parametrize(("code", "words", "at_start_up", "later", "for_a_row"), STORES_OWN_CALLS)
def test_each_code_is_charged_to_its_cause(code, words, at_start_up, later, for_a_row):
    error = errors.OperationFailure(words, code, {"errmsg": words})

    verdicts = [raised_by(error, starting=True), raised_by(error), SERVER.refused(code, words)]

    assert [type(verdict) for verdict in verdicts] == [at_start_up, later, for_a_row]
    assert all(f": {words}. " in str(verdict) for verdict in verdicts)


@pytest.mark.parametrize(
    ("error", "at_start_up"),
    [
        (errors.ServerSelectionTimeoutError("no primary"), OUTAGE),
        (errors.AutoReconnect("connection closed"), OUTAGE),
        (errors.NetworkTimeout("timed out"), OUTAGE),
        (errors.WaitQueueTimeoutError("the pool is full"), OUTAGE),
        (errors.ConfigurationError("wire version 7 is too old"), SET_UP),
        (errors.InvalidName("collection names must not contain '$'"), SET_UP),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_drivers_own_errors_are_never_a_messages_fault(error, at_start_up):
    assert (type(raised_by(error, starting=True)), type(raised_by(error))) == (at_start_up, OUTAGE)


@pytest.fixture(scope="module")
def replica_set(mongodb):
    with ReplicaSet(1) as servers:
        yield servers


@pytest.mark.parametrize(("code", "name", "in_the_handler", "in_the_save"), IN_A_TRANSACTION)
async def test_each_code_in_a_transaction_is_charged_to_its_cause(
    replica_set, code, name, in_the_handler, in_the_save
):
    async def verdict(command):
        with failing(replica_set.members, "failCommand", failCommands=[command], errorCode=code):
            try:
                async with store.transaction() as session:
                    await session.client.shop.entries.find_one(session=session)
                    await store.insert(ORDER, record(fresh_name()))
            except Exception as error:
                return error

    async with MongoSagaStore(replica_set.url("shop")) as store:
        assert isinstance(await verdict("find"), in_the_handler)
        assert type(await verdict("insert")) is in_the_save
        if code != 189:  # The driver tries that commit again until its deadline.
            assert type(await verdict("commitTransaction")) is in_the_save


async def test_blocked_writes_are_an_outage_in_a_handlers_bulk_write_too(replica_set):
    async with MongoSagaStore(replica_set.url("shop")) as store:
        blocked = {"errmsg": "User writes blocked", "code": 371, "index": 0}
        with pytest.raises(StoreUnavailableError, match="takes no writes: User writes blocked"):
            async with store.transaction():
                raise errors.BulkWriteError({"writeErrors": [blocked], "writeConcernErrors": []})


@pytest.mark.parametrize(
    ("index", "fields"),
    [
        ([("data.a", 1), ("data.b", 1)], {"a": [1], "b": [2]}),
        ([("data.a", "text")], {"a": "words", "language": "klingon"}),
        ([("data.a", "2dsphere")], {"a": "nowhere"}),
        ([("data.a", "hashed")], {"a": [1]}),
    ],
    ids=["parallel arrays", "text", "geo", "hashed"],
)
async def test_a_row_that_an_index_of_the_users_cannot_take_is_that_rows_fault(mongo_url, index, fields):
    async with MongoSagaStore(mongo_url) as store:
        await store._connector.current().sagas.create_index(index)

        with pytest.raises(InvalidMessageError, match="refused the row"):
            await store.insert(ORDER, record("1", **fields))


@pytest.fixture(scope="module")
def guarded(mongodb):
    with MongoDb(user="root", password="root") as server:
        yield server


@pytest.fixture
def admin(guarded):
    """A new database, as root."""
    with guarded.client() as client:
        yield client[fresh_name()]


def url_of_app(server, database, *roles):
    database.command("createUser", "app", pwd="hunter2", roles=roles)
    return f"mongodb://app:hunter2@{server.address}/{database.name}"


@pytest.mark.parametrize("change", ["password", "role"])
async def test_a_login_that_stops_working_is_an_outage_and_spends_no_attempt(guarded, admin, change):
    store = MongoSagaStore(url_of_app(guarded, admin, "readWrite") + "?heartbeatFrequencyMS=500")
    account, attempts, outages = Process("Account", ProcessData, correlate_by="name"), [], []
    find = store.find_by_correlation_id

    async def watched_find(*arguments):
        try:
            return await find(*arguments)
        except Exception as error:
            outages.append(error)
            raise

    @account.starts_with
    async def post(message: Post, data, context):
        attempts.append(context.attempt)
        context.publish(Counted(1))

    store.find_by_correlation_id = watched_find
    async with (
        open_site(InMemoryTransport(), store) as site,
        (bus := site.bus(account, retry=quickly(1))).consuming(),
    ):
        if change == "role":
            admin.command("updateUser", "app", roles=[])
        else:
            admin.command("updateUser", "app", pwd="rotated")
            # Connections that are open stay logged in.
            guarded.restart()
            with suppress(errors.AutoReconnect):
                admin.command("ping")
        for name in "abc":
            await bus.send(Post(name))
        await eventually(lambda: sum("refused access" in str(error) for error in outages) >= 3)

        assert {type(error) for error in outages} == {StoreUnavailableError}
        assert f"MongoDB at {guarded.address} refused access" in str(outages[-1])
        assert ("not authorized" if change == "role" else "Authentication failed") in str(outages[-1])
        assert "hunter2" not in repr(outages)

        admin.command("updateUser", "app", pwd="hunter2", roles=["readWrite"])
        assert await site.counts(3) == [1, 1, 1]
        assert (attempts, await site.poisoned()) == ([1, 1, 1], [])


def grant(database, **actions):
    names = {"sagas": "serviceconnect.sagas", "marks": "servicebus.marks", "timeouts": "servicebus.timeouts"}
    privileges = [
        {
            "resource": {"db": database.name, "collection": names[each]},
            "actions": ["createIndex", *granted.split()],
        }
        for each, granted in actions.items()
    ]
    database.command("createRole", "narrow", privileges=privileges, roles=[])
    return "narrow"


async def test_a_user_with_just_enough_privileges_is_accepted_and_nothing_is_written(guarded, admin):
    every = "find insert update remove"
    role = grant(admin, sagas=every, timeouts=every, marks="find insert remove")

    async with MongoSagaStore(url_of_app(guarded, admin, role)) as store:
        await store._check_for_worker("orders")

    assert [admin[name].count_documents({}) for name in admin.list_collection_names()] == [0, 0, 0]


async def test_a_worker_whose_user_lacks_privileges_is_refused_with_all_of_them(guarded, admin):
    role = grant(admin, sagas="find insert", timeouts="find remove", marks="insert remove")
    account = Process("Account", ProcessData, correlate_by="name")

    @account.starts_with
    async def post(message: Post, data, context): ...

    async with open_site(InMemoryTransport(), url_of_app(guarded, admin, role)) as site:
        with pytest.raises(ConfigurationError, match="readWrite role") as raised:
            async with site.bus(account).consuming():
                pass

    assert (
        f"lacks update, remove on {admin.name}.serviceconnect.sagas; insert, update on "
        f"{admin.name}.servicebus.timeouts; find on {admin.name}.servicebus.marks."
    ) in str(raised.value)


@pytest.mark.parametrize(
    ("sagas", "timeouts", "unused"),
    [
        ("find insert update", "", "servicebus.timeouts"),
        ("", "find update remove", "serviceconnect.sagas"),
    ],
    ids=["only sagas", "only an outbox"],
)
async def test_a_role_for_one_use_of_the_store_is_only_warned(
    guarded, admin, caplog, sagas, timeouts, unused
):
    role = grant(admin, sagas=sagas, timeouts=timeouts, marks="")

    async with MongoSagaStore(url_of_app(guarded, admin, role)) as store:
        await store._check_for_worker("orders")

    [warning] = [it for it in caplog.records if it.levelname == "WARNING"]
    assert f"find, insert, update, remove on {admin.name}.{unused}" in warning.advice


async def test_a_handlers_denied_statement_is_an_outage_only_if_the_store_is_denied_too(mongodb, tmp_path):
    async def use_another_collection():
        async with store.transaction() as session:
            await session.client.shop.secrets.find_one(session=session)

    async def save():
        async with store.transaction():
            await store.insert(ORDER, record("1"))

    (key := tmp_path / "key").write_text("members")
    key.chmod(0o600)
    with ReplicaSet(1, options=["--keyFile", key]) as servers:
        [server] = servers.members
        server.command("createUser", "root", pwd="root", roles=["root"])
        server.user = server.password = "root"
        with server.client() as root:
            role = grant(root.shop, sagas="find insert update", timeouts="", marks="")
            async with MongoSagaStore(url_of_app(server, root.shop, role)) as store:
                with pytest.raises(ITS_OWN, match="not authorized"):
                    await use_another_collection()

                root.shop.command("updateUser", "app", roles=[])
                for call in (use_another_collection, save):
                    with pytest.raises(OUTAGE, match="refused access"):
                        await call()


async def test_a_capped_collection_is_refused(mongo_url):
    async with AsyncMongoClient(mongo_url) as client:
        database = client.get_default_database()
        await database.create_collection("servicebus.timeouts", capped=True, size=4096)

        async with MongoSagaStore(database) as store:
            with pytest.raises(ConfigurationError, match=r"servicebus\.timeouts is capped"):
                await store._check_for_worker("orders")


async def test_mongomock_has_nothing_to_refuse():
    async with MongoSagaStore(AsyncMongoMockClient()["shop"]) as store:
        assert await store._check_for_worker("orders") is None


@pytest.mark.parametrize("w", [3, "nowhere"])
async def test_a_write_concern_that_cannot_be_met_is_refused_at_start_up(mongodb, replica_set, w):
    for servers in (mongodb, replica_set):
        with pytest.raises(ConfigurationError, match="a write_concern that this server can meet"):
            async with MongoSagaStore(servers.url(fresh_name()), write_concern=WriteConcern(w=w)):
                pass


SRV_URL = "mongodb+srv://app:hunter2@db.cluster.test/shop?tls=false"


def fail_dns(monkeypatch, error):
    async def resolve(*arguments, **options):
        raise error

    monkeypatch.setattr(dns.asyncresolver, "resolve", resolve)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (dns.resolver.LifetimeTimeout(timeout=20.0, errors=[]), OUTAGE),
        (dns.resolver.NoNameservers(), OUTAGE),
        (dns.resolver.NXDOMAIN(), OUTAGE),
        (dns.resolver.NoAnswer(), OUTAGE),
        (dns.resolver.NoResolverConfiguration(), OUTAGE),
        (OSError("Network is unreachable"), OUTAGE),
        (dns.name.EmptyLabel(), SET_UP),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_dns_that_fails_at_start_up_is_an_outage_unless_the_name_is_malformed(
    monkeypatch, error, expected
):
    fail_dns(monkeypatch, error)

    with pytest.raises(expected, match=r"MongoDB at db\.cluster\.test ") as raised:
        async with MongoSagaStore(SRV_URL):
            pass

    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("source", ["URL", "database"])
async def test_a_store_opens_once_dns_is_back(mongodb, monkeypatch, source):
    class Answer(list):
        rrset = SimpleNamespace(ttl=60)

    async def resolve(name, kind, **options):
        if kind == "TXT":
            raise dns.resolver.NoAnswer
        return Answer([SimpleNamespace(target=dns.name.from_text("one.cluster.test"), port=mongodb.port)])

    look_up = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *rest, **more: look_up("127.0.0.1", *rest, **more)
    )
    url = f"mongodb+srv://db.cluster.test/{fresh_name()}?tls=false"
    fail_dns(monkeypatch, dns.resolver.NoNameservers())
    client = AsyncMongoClient(url)
    try:
        store = MongoSagaStore(url if source == "URL" else client.get_default_database())
        with pytest.raises(StoreUnavailableError, match=r"db\.cluster\.test was not found in DNS"):
            await store.__aenter__()

        monkeypatch.setattr(dns.asyncresolver, "resolve", resolve)

        async with store:
            assert await store.find_by_correlation_id(ORDER, "1") is None
    finally:
        await client.close()


DNS_IS_DOWN = """
import dns.asyncresolver, dns.resolver

async def resolve(*arguments, **options):
    raise dns.resolver.NoNameservers

dns.asyncresolver.resolve = resolve
"""


@pytest.mark.slow
def test_run_waits_for_dns(tmp_path):
    with project_in(tmp_path) as project:
        with (tmp_path / "app.py").open("a") as module:
            module.write(DNS_IS_DOWN)

        assert_one_line(project.cli("run", "app:bus", "--store", SRV_URL), 4, "not found in DNS")

        service = project.start("--store", SRV_URL, "--wait", "60", ready=False)
        wait_until(lambda: len(service.logged("restarting")) >= 2)
        assert (service.status("/live"), service.status("/ready")) == (200, 503)
        assert service.stop() == 0

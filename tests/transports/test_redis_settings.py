"""Redis URLs, logins, TLS, and the check of the server's own settings."""

import re
import subprocess
import sys
from urllib.parse import quote

import pytest
import trustme

from servicebus import BrokerUnavailableError, Bus, ConfigurationError
from servicebus.errors import StoredFormatError
from servicebus.testing.transport_contract.support import consuming, drain, fill, numbers
from servicebus.transports import RedisTransport, transport_from_url
from servicebus.transports.redis import queues, rights
from tests.servers.programs import free_port
from tests.waiting import eventually


async def use(url):
    async with transport_from_url(url).connect() as connection:
        await connection.declare("q")
        await fill(connection, "q", 2)
        assert numbers(await drain(connection, "q")) == [0, 1]


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("redis://:hunter2@h/orders", "cannot be read"),
        ("redis://:hunter2/x@h", "cannot be read"),
        ("redis://:12?hunter2@h", "cannot be read"),
        ("redis://:12#hunter2@h", "cannot be read"),
        ("redis://:hunter2@h;redis://other", "cannot be read"),
        ("redis://:hunter2@h?visibility_timeout=5", "unknown option"),
        ("redis://:hunter2@h?lease=0", "from 1 up to a day"),
        ("redis://:hunter2@h?ca_file=ca.pem", "rediss://"),
        ("rediss://:hunter2@h?key_file=key.pem", "cert_file"),
        ("rediss://:hunter2@h?ssl_cert_reqs=maybe", "required, optional, none"),
        ("redis://:hunter2@h?ssl_cert_reqs=required", "rediss://"),
        ("rediss://:hunter2@h?ssl=false", "Change one"),
    ],
)
def test_a_wrong_url_is_explained_without_its_password(url, reason):
    with pytest.raises(ConfigurationError, match=reason) as raised:
        transport_from_url(url)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("name", ["redis", "packaging"])
def test_a_missing_driver_says_what_to_install(name):
    code = (
        f"import sys; sys.modules[{name!r}] = None; import servicebus as s; s.Bus('a', transport='redis://h')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ConfigurationError: The Redis transport needs the redis and packaging packages" in done.stderr


async def test_logins_and_databases(start_redis):
    password = "hunter2;/@ #"
    server = start_redis({"requirepass": password})
    login = server.url.replace("//", f"//:{quote(password, safe='')}@")
    await use(f"{login}/3")
    assert set(server.client.info("keyspace")) == {"db3"}
    for url, reason in [
        (server.url, "refused the login"),
        (server.url.replace("//", "//:hunter2@"), "refused the login"),
        (f"{login}/99", "no database"),
    ]:
        with pytest.raises(ConfigurationError, match=reason) as raised:
            await use(url)
        assert "hunter2" not in str(raised.value)


async def test_the_rights_that_an_error_asks_for_are_enough(redis_server):
    url = redis_server.url.replace("//", "//shop:secret@")
    redis_server.client.execute_command("ACL SETUSER shop on >secret +@all")
    with pytest.raises(ConfigurationError, match="Give the user") as raised:
        await use(url)
    rights = str(raised.value).partition("Give the user")[2].rstrip(".")
    redis_server.client.execute_command(f"ACL SETUSER shop reset on >secret {rights}")
    await use(url)
    [advice] = await RedisTransport(url).unsafe_settings()
    assert "does not show its settings" in advice


async def test_tls_checks_the_authority_and_the_name(start_redis, tmp_path):
    authority, port = trustme.CA(), free_port()
    ca, ours, theirs = tmp_path / "ca.pem", tmp_path / "client.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(ours)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(theirs)
    start_redis({"tls-port": port, "tls-cert-file": theirs, "tls-key-file": theirs, "tls-ca-cert-file": ca})

    await use(f"rediss://127.0.0.1:{port}?ca_file={ca}&cert_file={ours}")
    pasted = f"ssl_certfile={ours}&ssl_keyfile={ours}"
    for url in [
        f"rediss://127.0.0.1:{port}?{pasted}&ssl_ca_certs={ca}&ssl_cert_reqs=CERT_REQUIRED",
        f"redis://127.0.0.1:{port}?{pasted}&ssl_ca_certs={ca}&ssl=True",
        f"rediss://localhost:{port}?{pasted}&ssl_ca_certs={ca}&ssl_check_hostname=false",
        *(f"rediss://localhost:{port}?{pasted}&ssl_cert_reqs={it}" for it in ("none", "CERT_NONE", "None")),
    ]:
        await use(url)
    remarks = (await RedisTransport(url)._examine_queues({})).remarks
    assert ["certificate is not checked" in it.text for it in remarks if it.level == "warning"] == [True]
    for url, reason in [
        (f"rediss://127.0.0.1:{port}?{pasted}&ssl_cert_reqs=required", "not trusted"),
        (f"rediss://127.0.0.1:{port}?{pasted}&ssl_cert_reqs=optional", "not trusted"),
        (f"rediss://127.0.0.1:{port}?{pasted}&ssl_check_hostname=false", "not trusted"),
        (f"rediss://127.0.0.1:{port}?cert_file={ours}", "not trusted"),
        (f"rediss://localhost:{port}?ca_file={ca}&cert_file={ours}", "mismatch"),
        (f"rediss://127.0.0.1:{port}?ca_file={tmp_path}/none.pem", "cannot be loaded"),
    ]:
        with pytest.raises(ConfigurationError, match=reason):
            await use(url)


async def test_servers_that_cannot_be_used_say_why(start_redis, redis_server):
    with pytest.raises(BrokerUnavailableError, match="cannot be reached"):
        await use(f"redis://127.0.0.1:{free_port()}")
    with pytest.raises(ConfigurationError, match="cluster mode"):
        await use(start_redis({"cluster-enabled": "yes", "cluster-port": free_port()}).url)
    redis_server.client.set("servicebus:format", 2)
    with pytest.raises(StoredFormatError, match="Upgrade"):
        await use(redis_server.url)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({}, None),
        ({"maxmemory": "1gb", "maxmemory-policy": "volatile-lru"}, None),
        ({"appendonly": "no"}, "appendonly yes"),
        ({"appendfsync": "everysec"}, "appendfsync always"),
        ({"no-appendfsync-on-rewrite": "yes"}, "no-appendfsync-on-rewrite no"),
        ({"maxmemory": "1gb", "maxmemory-policy": "allkeys-lru"}, "maxmemory-policy noeviction"),
    ],
)
async def test_each_unsafe_setting_is_found(start_redis, settings, advice):
    found = await RedisTransport(start_redis(settings).url).unsafe_settings()
    assert [sentence.partition(" Set ")[2] for sentence in found] == ([f"{advice}."] if advice else [])


async def test_a_replica_is_refused_and_its_primary_warns_of_failover(start_redis):
    primary, replica = start_redis(), start_redis()
    replica.client.replicaof("127.0.0.1", primary.port)
    with pytest.raises(BrokerUnavailableError, match="is a replica"):
        await use(replica.url)
    [advice] = await eventually(RedisTransport(primary.url).unsafe_settings)
    assert "failover" in advice


@pytest.mark.parametrize(("settings", "count"), [({}, 0), ({"appendonly": "no", "appendfsync": "no"}, 1)])
async def test_a_worker_warns_once_and_a_sender_never(start_redis, caplog, settings, count):
    bus = Bus("orders", transport=start_redis(settings).url)
    async with bus:
        assert caplog.messages == []
        async with bus.consuming():
            assert caplog.messages == ["Redis may lose messages that it has confirmed"] * count


@pytest.mark.parametrize("database", [0, 2])
async def test_a_sentinel_or_a_cluster_node_is_a_mistake_and_no_outage(start_redis, database):
    with pytest.raises(ConfigurationError, match="Sentinel's port, name the primary"):
        await use(f"{start_redis(sentinel=True).url}/{database}")
    node = start_redis({"cluster-enabled": "yes", "cluster-port": free_port()})
    with pytest.raises(ConfigurationError, match="cluster-enabled no"):
        await use(f"{node.url}/{database}")


async def test_only_consumers_of_the_same_database_are_counted(redis_server):
    ours, theirs = (RedisTransport(f"{redis_server.url}/{number}") for number in (1, 2))

    async def counted(transport):
        return (await transport._examine_queues({"q": ()})).queues["q"].consumers

    async with ours.connect() as idle, theirs.connect() as busy:
        await idle.declare("q")
        await busy.declare("q")
        async with consuming(busy, "q"):
            await eventually(lambda: counted(theirs))
            assert (await counted(ours), await counted(theirs)) == (0, 1)
            # A worker of the first release listens to the bell alone, so it could be in either.
            with redis_server.client.pubsub() as older:
                older.subscribe("servicebus:bell:q")
                assert older.get_message(timeout=30)
                assert (await counted(ours), await counted(theirs)) == (None, 1)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("-hdel", "HDEL servicebus:messages:"),
        ("-zadd", "refused a command"),
        ("resetchannels", "SUBSCRIBE servicebus:bell:orders"),
        ("resetkeys ~servicebus:[^h]*", "servicebus:held:"),
    ],
)
async def test_a_worker_does_not_start_without_a_right_that_it_needs_later(redis_server, change, named):
    advised = "ACL SETUSER shop on >secret ~servicebus:* &servicebus:* +@all -@dangerous"
    redis_server.client.execute_command(advised)
    bus = Bus("orders", transport=redis_server.url.replace("//", "//shop:secret@"))
    async with bus.consuming():
        pass
    redis_server.client.execute_command(f"ACL SETUSER shop {change}")
    with pytest.raises(ConfigurationError, match=f"{named}.*Give the user"):
        async with bus.consuming():
            pass


def test_the_check_of_rights_covers_every_command_of_the_script():
    checked = {use.split()[0] for uses in rights.USES.values() for use in uses}
    # Connecting runs TIME. What the script runs with `pcall` it can do without.
    assert checked | {"TIME"} == set(re.findall(r"\bcall\('(\w+)'", queues._SOURCE))

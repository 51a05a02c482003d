"""What the first release stored is moved by the command, and runs to its end on another stack."""

import asyncio

import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.release import dumps
from tests.release.test_stored import STORED, run_to_the_end, servers  # noqa: F401

PROGRAM = """
from tests.release.program import buses
shop, warehouse = buses(set(), mended=True, outbox={outbox}, transport={transport!r}, store={store!r})
"""


@pytest.mark.slow
def test_the_first_releases_data_moves_and_runs_to_its_end(servers, cli, request, tmp_path, monkeypatch):  # noqa: F811
    fixture = request.getfixturevalue
    if isinstance(servers[0], dumps.Sqlite):
        targets = [
            dumps.RabbitMq(fixture("amqp_url"), fixture("rabbitmq")),
            dumps.Postgres(fixture("postgres_url")),
        ]
    elif isinstance(servers[0], dumps.Redis):
        targets = [dumps.Sqlite(f"sqlite:///{tmp_path}/new.db")]
    else:
        targets = [dumps.Redis(fixture("redis_url")), dumps.Sqlite(f"sqlite:///{tmp_path}/new.db")]
    for server in servers:
        server.load((STORED / "1" / server.suffix).read_text(encoding="utf-8"))
    outbox, name = not isinstance(servers[-1], dumps.Mongo), f"moved_from_{type(servers[0]).__name__}"
    (tmp_path / f"{name}.py").write_text(
        PROGRAM.format(outbox=outbox, transport=servers[0].url, store=servers[-1].url)
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("tests.release.test_stored.has_outbox", lambda _: outbox)
    before = servers[-1].dump()

    for bus in ("shop", "warehouse"):
        moved = cli(
            "migrate",
            f"{name}:{bus}",
            "--to-transport",
            targets[0].url,
            "--to-store",
            targets[-1].url,
            "--yes",
        )
        assert moved.returncode == 0, moved.stderr

    after = servers[-1].dump()
    asyncio.run(run_to_the_end(targets))
    assert after == before

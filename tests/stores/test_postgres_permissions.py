"""What a worker and `doctor` say of who may use the tables. Each remedy is run as it is given."""

import pytest

from servicebus import ConfigurationError
from servicebus.stores import PostgresSagaStore
from tests.stores.postgres_support import grant_as_documented, new_role, sql
from tests.transactional.ledger import Deposit, entries, ledger
from tests.waiting import eventually


@pytest.fixture
async def url(postgres_url):
    async with PostgresSagaStore(postgres_url):
        return postgres_url


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        (
            "REVOKE UPDATE, DELETE ON servicebus_timeouts FROM {0}",
            "GRANT UPDATE, DELETE ON public.servicebus_timeouts TO {0};",
        ),
        ("REVOKE INSERT ON servicebus_marks FROM {0}", "GRANT INSERT ON public.servicebus_marks TO {0};"),
        (
            "REVOKE ALL ON FUNCTION servicebus_write FROM PUBLIC",
            "GRANT EXECUTE ON FUNCTION public.servicebus_write TO {0};",
        ),
        (
            "ALTER TABLE servicebus_sagas ENABLE ROW LEVEL SECURITY",
            "CREATE POLICY servicebus ON public.servicebus_sagas TO {0} USING (true);",
        ),
    ],
)
async def test_a_worker_that_lacks_a_right_is_refused_with_the_statement_that_gives_it(url, change, remedy):
    entries(url, create=True)
    role, as_role = new_role(url)
    grant_as_documented(url, "postgresql.md", role, "worker")
    sql(url, f"GRANT INSERT ON entries TO {role}; {change.format(role)}")
    bus, _ = ledger(transport="memory://", store=as_role)

    with pytest.raises(ConfigurationError) as refusal:
        await bus.consuming().__aenter__()
    assert str(refusal.value).endswith(f"run: {remedy.format(role)}")

    sql(url, remedy.format(role))
    async with bus.consuming():
        await bus.send(Deposit("x", "a"))
        await eventually(lambda: entries(url) == ["a"])


@pytest.mark.parametrize("mend", ["as advised", "row security"])
async def test_doctor_tells_of_tables_that_are_open_to_the_web(url, mend):
    async def warnings():
        return [it for it in (await PostgresSagaStore(url)._examine_sagas()).remarks if it.level == "warning"]

    for role in ("anon", "authenticated"):
        sql(url, f"DO $$ BEGIN CREATE ROLE {role}; EXCEPTION WHEN duplicate_object THEN END $$")
    assert await warnings() == []
    sql(url, "GRANT ALL ON ALL TABLES IN SCHEMA public TO anon, authenticated")

    [warning] = await warnings()
    assert "open to anon and authenticated" in warning.text

    if mend == "as advised":
        sql(url, warning.advice.removeprefix("Run: "))
    else:
        for table in ("sagas", "marks", "timeouts", "schema"):
            sql(url, f"ALTER TABLE servicebus_{table} ENABLE ROW LEVEL SECURITY")
    assert await warnings() == []

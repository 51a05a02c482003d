"""What trouble and operators leave in the second release's stores. test_stored_2.py records and opens it.

Each `leave_` function has an `open_` function, which checks what was left and runs it to its end.
"""

from contextlib import aclosing, asynccontextmanager

import pytest

from servicebus.endpoint.migrations import PAUSED_WORKERS
from servicebus.endpoint.predecessors import read_endpoints
from servicebus.errors import ConfigurationError
from servicebus.operations.connections import Connections
from servicebus.operations.deliveries import read_deliveries
from servicebus.operations.endpoints import opened
from servicebus.operations.migrate.stores import StoreMigration
from servicebus.operations.pauses import limits_of, pauses_of
from servicebus.operations.poison_queue import PoisonQueue, Selection
from servicebus.operations.recording import Recorder
from servicebus.operations.retiring import Retirement
from servicebus.operations.retries import read_retries
from servicebus.pipeline.shared_store import SharedStore
from servicebus.stores import SqliteSagaStore, store_from_url
from servicebus.workflows import Succeeded
from tests.field.site import saga
from tests.release import program_2_bank as program
from tests.release.program import HOUR
from tests.release.program_2_bank import ERRORS, box, loan, payout
from tests.release.test_stored import THEN, ClockFrom
from tests.waiting import eventually

LATER = THEN + 2 * HOUR


def on(servers, at):
    return {"transport": servers[0].url, "store": servers[-1].url, "clock": ClockFrom(at)}


def by(operation_id):
    return {"actor": "on-call", "reason": "The clerk said so", "operation_id": operation_id}


async def states(bus, *ids):
    async with aclosing(Connections([bus])) as connections:
        found = await read_deliveries(connections, ids)
    return {id: deliveries[0].state for id, deliveries in found.items()}


async def until(read, expected):
    async def is_so():
        return await read() == expected

    await eventually(is_so)


async def stopped_at(bus, key, step):
    async def place():
        it = await bus.workflow(payout).get(key)
        return it.status, it.current_step

    await until(place, ("manual_intervention", step))


async def leave_a_move_and_an_operators_work(servers):
    """A saga has moved, an endpoint is retired, another is paused, and parked work has been dealt with."""
    branch = program.branch(has_loans=True, **on(servers, THEN - HOUR))
    async with branch.consuming():
        for key in ("ada", "bob"):
            await branch.send(program.Borrowed(key))
            await saga(branch, loan, key)
        await branch.cancel(loan, "bob", "A mistake")

    loans = program.loans([], mended=False, **on(servers, THEN))
    async with loans, loans.transport.connect() as connection:
        store, payouts = SharedStore.of(loans.store), loans.workflow(payout)

        async def took_over_from():
            row = (await read_endpoints(store)).get("loans")
            return row and row.took_over_from

        async with loans.consuming():
            for house in ("mill", "ruin"):
                await loans.send(program.Appraise(house), message_id=house)
            for key in ("settled", "closed"):
                await payouts.start(key)
                await stopped_at(loans, key, "approve")
            await payouts.close("closed", **by("1"))
            await payouts.settle("settled", Succeeded("approved by hand"), **by("2"))
            await stopped_at(loans, "settled", "pay")
            await saga(loans, loan, "ada", lambda data: data.charges == 1)
            await until(took_over_from, ["branch"])
            await until(lambda: states(loans, "mill", "ruin"), {"mill": "parked", "ruin": "parked"})
        await payouts.settle("settled", Succeeded("paid by hand"), **by("3"))

        async with aclosing(Connections([loans])) as connections:
            parked, recorder = PoisonQueue(connection, ERRORS), Recorder(connections, "on-call")
            await parked.retry(Selection(["mill"]), recorder=recorder)
            await parked.discard(Selection(["ruin"]), recorder=recorder)
            await recorder.end()

        await connection.declare("kiosk")
        async with opened(loans.transport, None, loans) as system:
            await Retirement(system, "kiosk", "loans", ERRORS).carry_out()
        await loans.send(program.Repaid("ada", 1), to="kiosk")

        branch, waiting = (
            program.branch(has_loans=False, **on(servers, THEN)),
            await connection.depth("loans"),
        )
        async with branch.consuming():
            await branch.send(program.Repaid("ada", 20), to="branch")
            await until(lambda: connection.depth("loans"), waiting + 1)
            await branch.pause(actor="on-call", reason="It is closing")
            await eventually(lambda: store.rows.find_by_correlation_id(PAUSED_WORKERS, "branch"))


async def open_a_move_and_an_operators_work(servers):
    notes = []
    loans = program.loans(notes, mended=True, **on(servers, LATER))

    async def none_parked(ids):
        return [], False

    async def retries():
        async with aclosing(Connections([loans])) as connections:
            return [
                (it.user, it.types, it.states)
                for it in (await read_retries(connections, none_parked)).retries
            ]

    async with loans, loans.store:
        store, payouts = SharedStore.of(loans.store), loans.workflow(payout)
        rows = await read_endpoints(store)
        assert rows["branch"].had == ["Loan"]
        assert (rows["loans"].took_over_from, rows["loans"].forwarded_from) == (["branch"], ["kiosk"])
        assert [(it.kind, it.reason) for it in await pauses_of(store, "branch")] == [
            ("endpoint", "It is closing")
        ]
        assert await store.rows.find_by_correlation_id(PAUSED_WORKERS, "branch")
        assert await states(loans, "mill", "ruin") == {"mill": "sent_back", "ruin": "discarded"}
        assert await retries() == [("on-call", ["Appraise"], {"sent_back": 1})]

        async with loans.consuming(), loans.transport.connect() as connection:
            await saga(loans, loan, "ada", lambda data: (data.repaid, data.charges) == (21, 3))
            await until(retries, [("on-call", ["Appraise"], {"handled": 1})])
            await until(lambda: connection.depth("loans"), 0)
            assert await connection.depth(ERRORS) == 0
        assert notes == ["appraised mill"]
        assert [it.status for it in await loans.history(loan, "bob")] == ["running", "cancelled"]
        for key, status, actions in (("settled", "completed", 2), ("closed", "manually_closed", 1)):
            instance = await payouts.get(key)
            assert (instance.status, [it.actor for it in instance.actions]) == (status, ["on-call"] * actions)
            assert await loans.replay(payout, await loans.history(payout, key)) is None


class OldStore(SqliteSagaStore):
    def __repr__(self):
        """A migration records this, and a path would be this machine's."""
        return "the old store"


@asynccontextmanager
async def copied(servers, path):
    old = program.vault(transport="memory://", store=OldStore(path), clock=ClockFrom(THEN))
    async with old, store_from_url(servers[-1].url) as target:
        async with old.consuming():
            await old.send(program.Deposited("7"))
            await saga(old, box, "7")
        migration = StoreMigration(old, target)
        await migration.survey()
        await migration.copy(lambda _: None)
        yield migration


async def leave_a_migration(servers, folder):
    async with copied(servers, folder / "old.db"):
        pass


async def open_a_migration(servers, folder):
    with pytest.raises(ConfigurationError, match="the migration from the old store has not finished"):
        async with program.vault(**on(servers, LATER)).consuming():
            pass
    async with copied(servers, folder / "old again.db") as migration:
        await migration.verify()
        await migration.finish()
    vault = program.vault(**on(servers, LATER))
    async with vault.consuming():
        assert (await vault.find(box, "7")).correlation_id == "7"


WAITING = {"statement": "postponed", "audit": "retrying"}


async def limit_states(bank):
    return [it.state for it in await limits_of(SharedStore.of(bank.store), bank)]


async def leave_messages_waiting(servers):
    """One is behind a tripped limit, one is postponed, and one waits for a worker that has its handler."""
    bank = program.bank([], mended=False, **on(servers, THEN))
    async with bank.consuming():
        await bank.send(program.Transfer(1))
        await until(lambda: limit_states(bank), ["tripped"])
        await bank.send(program.Transfer(2))
        await bank.send(program.Audit(2025), to="bank", message_id="audit")
        await bank.send(program.FetchStatement("May"), message_id="statement")
        await until(lambda: states(bank, *WAITING), WAITING)


async def open_messages_waiting(servers):
    notes = []
    bank = program.bank(notes, mended=True, **on(servers, LATER))
    async with bank, bank.store:
        [limit] = await limits_of(SharedStore.of(bank.store), bank)
        [tripped] = limit.tripped
        assert "tripped at 2026-01-01 00:00:" in tripped
        assert "Clearing is closed" in tripped
        assert await states(bank, *WAITING) == WAITING

        async with bank.consuming():
            await eventually(lambda: len(notes) >= 4)
            await until(lambda: states(bank, *WAITING), dict.fromkeys(WAITING, "handled"))
        assert sorted(notes) == ["audited 2025", "fetched May", "transferred 1", "transferred 2"]
        assert await limit_states(bank) == ["open"]

import asyncio

from servicebus.formats.record import LiveTimeout
from servicebus.stores import store_from_url
from tests.hosting.project import assert_one_line
from tests.operations.records import saga


def insert(*documents):
    async def inserting():
        async with store_from_url("sqlite:///servicebus.db") as store:
            for document in documents:
                await store.insert("orders.Order", document)

    asyncio.run(inserting())


def test_show_gives_the_state_the_timeouts_and_the_unsent_effects(cli):
    deadline = LiveTimeout("t", "Overdue", 86_400_000, "deadline")
    insert(saga("A-17", effects_at=[1000], timeouts=[deadline], note="[red]\x9b2J"))

    words = " ".join(cli("sagas", "show", "A-17").stdout.split())

    assert "Status running" in words
    assert r'"note": "[red]\x9b2J"' in words
    assert "Overdue deadline 1970-01-02T00:00:00Z" in words
    assert "e1000 message Charge payments" in words
    assert_one_line(cli("sagas", "show", "A-18"), 5, "'A-18'")


def test_list_gives_the_backlog_and_the_way_to_the_next_page(cli):
    insert(saga("a", effects_at=[1000, 2000]), saga("b"), saga("c", status="completed"))

    first = cli("sagas", "list", "--limit", "1", "--status", "running").stdout
    second = cli.json("sagas", "list", "--status", "running", *first.split()[-2:])

    assert "2 effects not yet known to be sent, and perhaps delivered; the oldest is" in first
    assert ([saga["key"] for saga in second["sagas"]], second["next"]) == (["b"], None)
    assert second["backlog"]["oldest_at"] == "1970-01-01T00:00:01Z"


def test_show_begins_with_what_the_saga_waits_for_and_does_not_call_a_saved_effect_unsent(cli):
    insert(saga("A-17", effects_at=[1000]))

    sentence = cli("sagas", "show", "A-17").stdout.splitlines()[0]

    assert sentence == (
        "It is waiting on Charge, which was saved at 1970-01-01 00:00:01 UTC, "
        "and is not known to have been sent."
    )
    assert cli.json("sagas", "show", "A-17")[0]["waiting_for"] == sentence

import os
import subprocess
from contextlib import suppress

import pytest

from servicebus.messages.envelope import Envelope
from tests.hosting.project import COMMAND, assert_one_line
from tests.operations.parking import failed, park, waiting_in

NASTY = "[bold]x[/nope] :smile: \x1b]0;title\x07 \x9b2J \u202e amqp://shop:hunter2@localhost"


def test_a_message_is_shown_as_text_whatever_it_holds(cli, broker):
    broker(
        park,
        failed(
            NASTY, queue=NASTY, type_name=NASTY, error=ValueError(NASTY), body=NASTY.encode(), **{NASTY: 1}
        ),
        Envelope(b"\xff", {}),
    )
    first, second = (entry["entry"] for entry in cli.json("errors", "list")["entries"])

    for command in (["list"], ["show", first], ["show", first, "--json"], ["purge", "--all"]):
        result = cli("errors", *command)
        output = result.stdout + result.stderr
        assert "[bold]x[/nope] :smile:" in output
        assert output.replace("\n", "").isprintable()
        assert "hunter2" not in output
    assert "Body (base64)\n  /w==" in cli("errors", "show", second).stdout


@pytest.mark.parametrize(("answer", "code", "left"), [("y\n", 0, 1), ("n\n", 1, 3), ("", 1, 3)])
def test_purge_asks_first(cli, broker, answer, code, left):
    broker(park, failed("a"), failed("b"), failed("c", queue="stock"))

    result = cli("errors", "purge", "--all", "--queue", "orders", stdin=answer)

    assert "2 messages for good (2 from orders)" in result.stderr
    assert (result.returncode, cli.json("errors", "list")["total"]) == (code, left)


def test_purge_spares_a_message_that_fails_while_it_asks(cli, broker, monkeypatch):
    broker(park, failed("counted"))
    monkeypatch.setattr("typer.confirm", lambda *_, **__: broker(park, failed("late")) or True)

    assert cli("errors", "purge", "--all").stdout == "Purged 1 message.\n"

    assert [envelope.message_id for envelope in broker(waiting_in, "errors")] == ["late"]


def test_a_retry_that_leaves_something_undone_says_what_and_fails(cli, broker):
    broker(park, failed("a"), failed("b", queue="gone"), failed("c"))

    assert_one_line(cli("errors", "retry", "a", "typo"), 5, "'typo'")
    result = cli("errors", "retry", "--all")

    assert (result.returncode, result.stdout) == (1, "Retried 1 message.\n")
    assert "'gone' does not exist" in result.stderr
    assert len(cli.json("errors", "retry", "b", "--to", "stock")["retried"]) == 1


@pytest.mark.parametrize(
    ("arguments", "code", "word"),
    [
        (["retry"], 2, "--all"),
        (["purge", "--queue", "orders", "--yes"], 2, "--all"),
        (["purge", "a", "--all", "--yes"], 2, "either"),
        (["purge", "typo"], 5, "'typo'"),
        (["show", "typo"], 5, "'typo'"),
        (["list", "--error-queue", "erors"], 5, "'erors'"),
        (["list", "--transport", "memory://"], 3, "one process"),
        (["purge", "--all", "--yes", "--transport", ""], 3, "URL"),
        (["list", "--transport", "rabbit://shop:hunter2@localhost"], 3, "scheme"),
    ],
)
def test_a_mistake_gives_one_line_and_loses_nothing(cli, broker, arguments, code, word):
    broker(park, failed("a"))

    assert_one_line(cli("errors", *arguments), code, word)

    assert len(broker(waiting_in, "errors")) == 1


@pytest.mark.parametrize(
    "arguments",
    [["errors", "list"], ["sagas", "list"], ["sagas", "show", "1"], ["send", "A", "{}", "--publish"]],
)
def test_in_the_wrong_directory_no_database_is_made(cli, tmp_path, arguments):
    assert_one_line(cli(*arguments), 3, f"no database at {tmp_path}/servicebus.db")

    assert list(tmp_path.iterdir()) == []


def test_a_group_is_counted_paged_and_retried_by_its_error_and_handler(cli, broker):
    broker(park, failed("a"), failed("b", error=KeyError("\x1b[2J")), failed("c"))

    shown = cli("errors", "groups")
    assert [line.split()[:3] for line in shown.stdout.splitlines()[1:3]] == [
        ["2", "ValueError", "paid"],
        ["1", "KeyError", "paid"],
    ]
    assert ("\x1b" in shown.stdout, shown.stderr) == (False, "")
    assert [it["message_id"] for it in cli.json("errors", "list", "--offset", "2")["entries"]] == ["c"]
    group = ("errors", "retry", "--all", "--error-type", "ValueError", "--handler", "paid")
    assert cli(*group, "--saga-key", "A-18").stdout == "Retried 0 messages.\n"
    assert cli(*group, "--older-than", "5200w").stdout == "Retried 0 messages.\n"
    assert cli(*group, "--newer-than", "5200w").stdout == "Retried 2 messages.\n"


def test_a_terminal_is_shown_progress_apart_from_the_output(project, broker):
    broker(park, failed("a"))
    ours, theirs = os.openpty()
    command = [*COMMAND, "errors", "retry", "--all"]
    environment = project.env | {"TERM": "xterm"}

    result = subprocess.run(command, cwd=project.path, env=environment, stdout=subprocess.PIPE, stderr=theirs)

    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        shown = b""
        with suppress(OSError):  # How Linux says that the other end has closed.
            while piece := terminal.read(4096):
                shown += piece
    assert (result.stdout, b"1 done" in shown) == (b"Retried 1 message.\n", True)


def test_a_bulk_retry_leaves_out_what_a_saga_was_told_of_and_a_single_one_warns(cli, broker):
    told = {"SagaTold": "saga:1-1/a.0:shop.Trip:T%1B%5B2J"}
    broker(park, failed("plain"), failed("a", **told), failed("b", **told))
    assert "Sagas were told of 2" in cli("errors", "list").stdout
    assert "shop.Trip 'T" in cli("errors", "show", "a").stdout

    bulk = cli("errors", "retry", "--all")
    assert (bulk.returncode, bulk.stdout) == (0, "Retried 1 message.\n")
    assert "Left out 2 messages" in bulk.stderr

    for arguments in (["a"], ["--all", "--include-told"]):
        result = cli("errors", "retry", *arguments)
        assert (result.returncode, result.stdout) == (0, "Retried 1 message.\n")
        assert "Warning: Saga shop.Trip 'T" in result.stderr
        assert "\x1b" not in result.stderr
    assert [envelope.message_id for envelope in broker(waiting_in, "orders")] == ["plain", "a", "b"]


def test_a_saga_key_selects_only_what_failed_in_that_saga_and_a_related_key_more(cli, broker):
    broker(park, failed("own"), failed("sent", RequestMessageId="saga:i-1:orders.Order:42"))

    for key in ("42", " A-17 ", ""):
        assert cli.json("errors", "purge", "--all", "--yes", "--saga-key", key)["purged"] == []
    assert cli.json("errors", "purge", "--all", "--yes", "--related-key", "")["purged"] == []
    listed = cli.json("errors", "list", "--related-key", " 42")["entries"]
    assert [it["message_id"] for it in listed] == ["sent"]
    assert cli.json("errors", "purge", "--all", "--yes", "--related-key", " 42")["purged"] == listed

"""Both Django's runner and pytest-django run these."""

from dataclasses import dataclass

import pytest
from django.db import connection
from django.test import SimpleTestCase, TestCase, TransactionTestCase
from django.utils import translation

from servicebus import Bus, ConfigurationError, UsageError
from servicebus.contrib.django import DjangoDatabase, DjangoHarness
from tests.contrib.django_project.ledger import AsyncNote, Note, Open, Post, Posted, Speak, account, bus
from tests.contrib.django_project.models import Entry


def names():
    return sorted(Entry.objects.values_list("name", flat=True))


class WithNoHarness(TestCase):
    def test_a_view_sends_to_the_test_database(self):
        self.client.post("/post/a")
        # On disk, SQLite has one writer, and it is this test's transaction.
        if connection.settings_dict["NAME"] != "on_disk.sqlite3":
            self.client.post("/note/b")

        with connection.cursor() as cursor:
            cursor.execute("SELECT count(*) FROM servicebus_timeouts")
            assert cursor.fetchall() == [(1,)]


class WithAHarness:
    def setUp(self):
        self.harness = self.enterContext(DjangoHarness(bus))

    def test_what_a_view_sent_is_seen_at_once_and_handled_when_asked(self):
        for path in ("/post/undone?undo", "/post/a", "/note/b"):
            self.client.post(path)
        assert (self.harness.sent_of(Post), self.harness.sent_of(Note), names()) == (
            [Post("a")],
            [Note("b")],
            [],
        )

        self.harness.settle()

        assert (names(), self.harness.published_of(Posted)) == (["a", "b", "posted a"], [Posted("a")])
        assert self.client.get("/ping").content == b"pong"

    def test_async_handlers_and_processes_use_the_tests_connection(self):
        self.harness.deliver(AsyncNote("a"))
        for _ in range(2):
            self.harness.deliver(Open("b"), message_id="once")
        assert self.harness.find(account, "b").opened == 1

        self.harness.wait_for(bus.cancel(account, "b", "closed b"))

        assert names() == ["a", "closed b", "opened b"]

    def test_a_handler_that_fails_leaves_no_row_and_raises_in_the_test(self):
        with self.assertLogs("servicebus"), pytest.raises(ValueError, match="after its write"):
            self.harness.deliver(Post("a", "raise"))
        with self.assertLogs("servicebus"), pytest.raises(UsageError, match="marked for rollback"):
            self.harness.deliver(Post("b", "catch an error"))

        assert (names(), self.harness.sent, len(self.harness.poisoned)) == ([], [], 2)

    def test_the_language_follows_a_message_and_stays_there(self):
        self.harness.deliver(Speak("a"))

        assert (names(), translation.get_language()) == (["handler de", "middleware fr"], "en-us")

    def test_shared_code_may_send_in_a_handlers_transaction(self):
        self.harness.deliver(Post("a", "send in the transaction"))

        assert names() == ["a", "posted a", "sent"]


class InATransaction(WithAHarness, TestCase):
    pass


class WithRealCommits(WithAHarness, TransactionTestCase):
    def test_on_commit_callbacks_run(self):
        self.harness.deliver(Post("a", "note the commit"))

        assert names() == ["a", "committed Post de", "posted a"]


@dataclass
class Ping: ...


class WithNoDatabase(SimpleTestCase):
    def test_a_harness_touches_none(self):
        other, got = Bus("other", transport=DjangoDatabase(), outbox=True), []

        @other.handler
        def ping(message: Ping, context):
            got.append(message)

        with DjangoHarness(other) as harness:
            harness.deliver(Ping())
        assert got == [Ping()]
        with pytest.raises(UsageError, match="not running"):
            harness.settle()

    def test_a_wrong_alias_is_refused_with_the_right_ones(self):
        with pytest.raises(ConfigurationError, match=r"Name one of \['default'\]"):
            Bus("other", transport=DjangoDatabase("defualt")).check()


@pytest.mark.django_db
def test_a_plain_function_under_pytest_django(client):
    with DjangoHarness(bus) as harness:
        client.post("/post/a")
        harness.settle()

    assert names() == ["a", "posted a"]

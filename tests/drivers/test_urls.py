import pytest

from servicebus.drivers.urls import redact
from servicebus.stores import SqliteSagaStore, store_from_url
from servicebus.transports import transport_from_url

SPELLINGS = ["{upper}://{rest}", " {scheme}://{rest}", "{scheme}://{rest}\n", "\t{upper}://{rest} \r\n"]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("opener", "scheme", "rest"),
    [
        (store_from_url, "sqlite", "/Bus.db"),
        (store_from_url, "postgresql", "127.0.0.1/Shop"),
        (store_from_url, "postgres", "127.0.0.1/Shop"),
        (store_from_url, "mongodb", "127.0.0.1/Shop"),
        (SqliteSagaStore, "sqlite", "/Bus.db"),
        (transport_from_url, "sqlite", "/Bus.db"),
        (transport_from_url, "amqp", "127.0.0.1/Shop"),
        (transport_from_url, "rediss", "127.0.0.1/3"),
    ],
)
def test_a_schemes_case_and_the_space_around_a_url_change_nothing(opener, scheme, rest, spelling):
    found = opener(spelling.format(scheme=scheme, upper=scheme.upper(), rest=rest))
    assert repr(found) == repr(opener(f"{scheme}://{rest}"))


@pytest.mark.parametrize("opener", [store_from_url, transport_from_url])
def test_memory_is_read_like_any_scheme(opener):
    assert type(opener(" MEMORY://\n")) is type(opener("memory://"))


def test_a_secret_option_is_starred_out():
    assert redact("redis://h?ssl.key_password_2=hunter2&db=1") == "redis://h?ssl.key_password_2=***&db=1"


def test_a_large_body_that_looks_like_an_endless_option_passes_through():
    """A pattern that backtracks would take hours over it."""
    body = ";" + "token" * 400_000
    assert redact(body) == body

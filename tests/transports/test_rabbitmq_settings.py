import time
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servicebus.errors import ConfigurationError, MessageRefusedError
from servicebus.transports.rabbitmq import RabbitMqTransport, delays
from servicebus.transports.rabbitmq.settings import Address, read_settings

DAY = 86_400


def test_a_url_gives_addresses_and_options():
    settings = read_settings(
        "amqps://ann:p%40ss;word@a/eu%2Fshop;amqps://[::1]:1234?queue_type=quorum&heartbeat=5",
        {"heartbeat": timedelta(seconds=7), "queue_type": None},
    )
    assert settings.addresses == (
        Address("a", 5671, True, "eu/shop", "ann", "p@ss;word"),
        Address("::1", 1234, True, "/", "guest", "guest"),
    )
    assert (settings.queue_type, settings.heartbeat) == ("quorum", 7)


def test_its_repr_tells_virtual_hosts_apart_and_has_no_password():
    """The dashboard takes transports with one repr for one broker."""
    shop, same, billing = (
        repr(RabbitMqTransport(f"amqp://{rest}"))
        for rest in ("a:hunter2@h/shop", "b:other@h:5672/shop?heartbeat=5", "a:hunter2@h/billing")
    )
    assert shop == same == "<RabbitMqTransport h:5672 vhost 'shop'>"
    assert billing != shop


@pytest.mark.parametrize("path", ["", "/", "//", "/%2F"])
def test_the_default_virtual_host_has_several_spellings(path):
    assert read_settings(f"amqp://localhost{path}", {}).addresses[0].vhost == "/"


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("amqp://u:hunter2@h?queuetype=quorum", "unknown option, 'queuetype'.*queue_type"),
        ("amqp://u:hunter2@h?queue_type=stream", "'classic' or 'quorum'"),
        ("amqp://u:hunter2@h?heartbeat=soon", "heartbeat must be a number"),
        ("amqp://u:hunter2@h?confirm_timeout=nan", "confirm_timeout must be"),
        ("amqp://u:hunter2@h?ca_file=ca.pem", "Use amqps://"),
        ("amqps://u:hunter2@h?key_file=key.pem", "Set cert_file too"),
        ("amqp://u:hunter2@h:port", "cannot be read"),
        ("amqp://u:hunter2/x@h", "percent-encode"),
        ("amqp://u:12?hunter2@h", "percent-encode"),
        ("amqp://u:hunter2@h;redis://h", "cannot be read"),
    ],
)
def test_a_wrong_url_is_explained_without_its_password(url, complaint):
    with pytest.raises(ConfigurationError, match=complaint) as raised:
        RabbitMqTransport(url)
    assert "hunter2" not in str(raised.value)


def test_a_transport_does_not_show_its_password():
    transport = RabbitMqTransport("amqp://u:hunter2@h")
    assert "hunter2" not in f"{transport!r} {vars(transport)}"


@given(st.timedeltas(timedelta(0), timedelta(days=730)))
def test_the_rungs_add_up_to_the_delay_and_never_less(delay):
    rungs = delays.rungs_for(delay)
    assert delay <= timedelta(milliseconds=sum(rungs)) < delay + timedelta(milliseconds=10)
    assert list(rungs) == sorted(set(rungs), reverse=True)


def test_a_delay_beyond_the_ladder_is_refused():
    with pytest.raises(MessageRefusedError, match="731 days"):
        delays.rungs_for(timedelta(days=731))


@pytest.mark.parametrize(
    ("waited", "sender_ahead", "receiver_ahead", "left"),
    [
        (16, 0, 0, None),
        (4, 0, 0, 12),
        (16, 0, -DAY, None),
        (16, -DAY, 0, None),
        (4, 0, -DAY, 11),
        (16, DAY, DAY, None),
        (16, DAY, 0, 16),
    ],
)
def test_a_wrong_clock_costs_a_delay_one_more_round_at_most(
    monkeypatch, waited, sender_ahead, receiver_ahead, left
):
    start = 1_800_000_000
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: start + sender_ahead)
        headers = delays.headers_for("orders", (16_000,))
        headers["x-death"] = [{"time": datetime.fromtimestamp(start + waited, UTC).replace(tzinfo=None)}]
        patch.setattr(time, "time", lambda: start + waited + receiver_ahead)
        early = delays.how_early(headers)
    assert (early and early.left) == left

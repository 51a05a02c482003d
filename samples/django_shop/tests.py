"""Run these with `python -m samples.django_shop test samples.django_shop`."""

from datetime import timedelta

from django.test import TestCase

from samples.django_shop.models import Order
from samples.django_shop.orders import OrderPlaced, bus
from servicebus.contrib.django import DjangoHarness


class OrderTests(TestCase):  # type: ignore[misc]  # Django has no type annotations.
    def place(self, cents: int) -> int:
        body = {"order_id": "A-17", "cents": cents}
        return int(self.client.post("/orders", body, content_type="application/json").status_code)

    def test_a_second_order_with_the_same_id_sends_nothing(self) -> None:
        with DjangoHarness(bus) as harness:
            assert [self.place(4200), self.place(1)] == [201, 409]
            assert harness.sent == [OrderPlaced("A-17", 4200)]

    def test_an_unpaid_order_is_cancelled(self) -> None:
        with DjangoHarness(bus) as harness:
            self.place(4200)
            harness.advance(timedelta(minutes=15))

        assert Order.objects.get().cancelled

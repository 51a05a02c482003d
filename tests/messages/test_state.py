"""Saga data, to its stored fields and back."""

import copy
from dataclasses import dataclass, field, make_dataclass
from decimal import Decimal
from typing import Any
from uuid import UUID

import pydantic
import pytest

from servicebus.errors import ConfigurationError, InvalidMessageError, LimitExceededError
from servicebus.messages import limits
from servicebus.messages.codec import StateCodec


@dataclass
class Base:
    correlation_id: str = field(default="", kw_only=True)


@dataclass
class Line:
    sku: str
    quantity: int = 1


class Parcel(pydantic.BaseModel):
    id: str
    is_sent: bool = pydantic.Field(default=False, alias="sent")


@dataclass
class Order(Base):
    grand_total: Decimal = Decimal(0)
    first_line: Line | None = None
    lines: list[Line] = field(default_factory=list)
    parcels: list[Parcel] = field(default_factory=list)
    by_id: dict[UUID, Line] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    saga: str | UUID = ""


codec = StateCodec(Order)


def saved(previous, change):
    untouched = copy.deepcopy(previous)
    data = codec.load(previous, "7")
    change(data)
    fields = codec.dump(data, previous)
    assert previous == untouched
    return fields


def test_state_is_plain_json_under_the_declared_names():
    data = Order(Decimal("1.50"), Line("a"), parcels=[Parcel(id="p", sent=True)], correlation_id="7")
    fields = codec.dump(data, {})
    assert fields == {
        "grand_total": "1.50",
        "first_line": {"sku": "a", "quantity": 1},
        "lines": [],
        "parcels": [{"id": "p", "is_sent": True}],
        "by_id": {},
        "notes": {},
        "saga": "",
    }
    assert codec.load(fields, "7") == data


def test_the_key_and_the_bookkeeping_are_not_state():
    previous = {"correlationId": "other", "_saga": {"format": 1}}
    assert codec.load(previous, "7") == Order(correlation_id="7")
    assert codec.dump(Order(), previous) == codec.dump(Order(), {})


def test_nothing_mutable_is_shared():
    previous = {"notes": {"a": [1]}, "newer": [1]}
    data = codec.load(previous, "7")
    data.notes["a"].append(2)
    fields = codec.dump(data, previous)
    data.notes["a"].append(3)
    fields["newer"].append(2)
    assert (previous, fields["notes"]) == ({"notes": {"a": [1]}, "newer": [1]}, {"a": [1, 2]})


def test_unknown_fields_are_kept_and_other_spellings_are_not():
    guid = "0F8FAD5B-D9CB-469F-A165-70867728950E"
    previous = {
        "grandTotal": 0.1,
        "newer": 1,
        "firstLine": {"Sku": "a", "gift": True},
        "byId": {guid: {"sku": "b", "gift": True}},
        "notes": {"gone": 1},
    }
    fields = saved(previous, lambda data: data.notes.clear())
    assert fields == codec.dump(Order(), {}) | {
        "grand_total": "0.1",
        "newer": 1,
        "first_line": {"sku": "a", "quantity": 1, "gift": True},
        "by_id": {guid.lower(): {"sku": "b", "quantity": 1, "gift": True}},
    }
    assert saved(previous, lambda data: setattr(data, "first_line", None))["first_line"] is None


def test_an_items_unknown_fields_never_move_to_another_item():
    previous = {"lines": [{"sku": "a", "gift": True}, {"sku": "b"}]}
    grown = saved(previous, lambda data: data.lines.append(Line("c")))
    assert [line.get("gift") for line in grown["lines"]] == [True, None, None]
    assert saved(previous, lambda data: data.lines.pop(0))["lines"] == [{"sku": "b", "quantity": 1}]


def test_a_changed_item_is_known_by_its_id():
    previous = {"parcels": [{"id": "p", "weight": 2}]}
    fields = saved(previous, lambda data: setattr(data.parcels[0], "is_sent", True))
    assert fields["parcels"] == [{"id": "p", "is_sent": True, "weight": 2}]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (Order(lines=[Line("a", "2")]), r"Order.lines\[0\].quantity: expected a whole number, got str"),
        (Order(grand_total=None), "Order.grand_total"),
        (Order(notes={"price": Decimal(1)}), "in place of Any"),
        (Order(saga=str(UUID(int=1))), "would be loaded as UUID"),
    ],
)
def test_state_that_would_not_load_as_it_is_cannot_be_saved(data, cause):
    with pytest.raises(InvalidMessageError, match=cause):
        codec.dump(data, {})


def test_state_that_breaks_its_own_check_cannot_be_saved():
    @dataclass
    class Account(Base):
        balance: int = 0

        def __post_init__(self):
            if self.balance < 0:
                raise ValueError(f"{self.correlation_id} is overdrawn")

    data = StateCodec(Account).load({}, "ada")
    data.balance -= 1
    with pytest.raises(InvalidMessageError, match="ada is overdrawn"):
        StateCodec(Account).dump(data, {})


def test_state_of_another_shape_is_refused_on_load():
    with pytest.raises(InvalidMessageError, match=r"Cannot load Order\.lines: expected an array"):
        codec.load({"lines": "a"}, "7")


def test_state_has_limits():
    with pytest.raises(LimitExceededError, match="Saga state Order has"):
        codec.dump(Order(), {"newer": "x" * limits.STATE_BYTES})
    deep = {}
    for _ in range(limits.NESTING):
        deep = {"a": deep}
    with pytest.raises(LimitExceededError, match="64 levels"):
        codec.dump(Order(notes=deep), {})


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (("total", int), "Data.total .*has none"),
        (("_saga", int, 0), "Data._saga .*Rename"),
        (("correlationId", str, ""), "Data.correlationId.*Rename"),
    ],
)
def test_a_field_without_a_default_or_with_a_reserved_name_is_refused(spec, cause):
    with pytest.raises(ConfigurationError, match=cause):
        StateCodec(make_dataclass("Data", [spec], bases=(Base,)))

"""A misspelt optional field is named, and a spelling that the codec reads is not."""

import json
from dataclasses import dataclass, field
from typing import Any

import msgspec
import pydantic
import pytest

from servicebus.errors import InvalidMessageError
from servicebus.operations.ignored import IgnoredFieldsError, ignored_fields


class Card(msgspec.Struct, tag=True):
    last_four: str = msgspec.field(default="", name="digits")


class Cash(msgspec.Struct, tag=True):
    change: int = 0


class Open(pydantic.BaseModel, extra="allow"): ...


class Legacy(pydantic.BaseModel):
    cents: int = 0

    @pydantic.model_validator(mode="before")
    @classmethod
    def from_euros(cls, given):
        return {"cents": given["euros"] * 100} if "euros" in given else given


@dataclass
class Order:
    gift_note: str = ""
    paid: list[Card | Cash] = field(default_factory=list)
    by_shop: dict[str, Cash | None] = field(default_factory=dict)
    anything: Any = None
    open: Open | None = None
    legacy: Legacy | None = None


def warning(body, **options):
    return ignored_fields(Order, json.dumps(body).encode(), **options)


def test_all_that_is_read_passes():
    paid = [{"type": "Card", "digits": "1"}, {"Type": "Card", "LastFour": "2"}]
    body = {"Gift-Note": "", "paid": paid, "anything": {"a": 1}, "open": {"b": 1}, "legacy": {"euros": 2}}
    assert warning(body, strict=True) is None


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"gift_nte": "x"}, '"gift_nte" (did you mean gift_note?)'),
        ({"Paid": [{"type": "Cash"}, {"type": "Cash", "digits": "1"}]}, '"Paid[1].digits"'),
        ({"by_shop": {"a": None, "b": {"chnge": 1}}}, '"by_shop.b.chnge" (did you mean change?)'),
        ({"legacy": {"euros": 2, "pounds": 1}}, '"legacy.pounds"'),
        ({"\x1b[2J": 1}, r'"\x1b[2J"'),
    ],
)
def test_what_is_dropped_is_named(body, named):
    assert warning(body) == f"Order has no field for {named}, and ignores what it lacks."
    with pytest.raises(IgnoredFieldsError, match="Correct the spelling"):
        warning(body, strict=True)


def test_many_are_counted_and_an_unreadable_body_is_an_error():
    assert '"9" and 5 more' in warning(dict.fromkeys(range(15)))
    with pytest.raises(InvalidMessageError, match="line 2 column 1"):
        ignored_fields(Order, b'{"paid":\n}')

"""Seeded round trips of what JSON alone would lose: unset fields, zones, generics and subclasses."""

import json
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import IntEnum, StrEnum
from typing import Any, Generic, NewType, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, model_validator

from servicebus.dsl.state import StateForm
from servicebus.errors import ConfigurationError, InvalidMessageError
from servicebus.messages.codec import StateCodec, details, message_codec
from tests.messages.everything import seeded

T = TypeVar("T")
BERLIN, PARIS, LONDON = map(ZoneInfo, ["Europe/Berlin", "Europe/Paris", "Europe/London"])
NINE = datetime(2030, 3, 30, 9, tzinfo=BERLIN)
quick = settings(seeded, max_examples=50)


def sent(message, hint=None):
    headers = {}
    body = message_codec(type(message)).encode(message, headers)
    assert body == message_codec(type(message)).encode(message)
    return message_codec(hint or type(message)).decode(body.encode(), headers)


def saved(state, hint=None):
    codec = StateCodec(hint or type(state), holds_key=False)
    stored = json.loads(json.dumps(codec.dump(state, {}), sort_keys=True))
    return codec.load(stored)


def box(style, hint):
    if style == "model":
        return pydantic.create_model("Box", value=(hint, ...))
    return (make_dataclass if style == "dataclass" else msgspec.defstruct)("Box", [("value", hint)])


styles = pytest.mark.parametrize("style", ["dataclass", "struct", "model"])
trips = pytest.mark.parametrize("trip", [sent, saved])


class Address(BaseModel):
    city: str | None = None
    zip: str | None = Field(None, alias="postCode")
    id: UUID = Field(default_factory=uuid4)


class Patch(BaseModel):
    name: str | None = None
    price: Decimal = Decimal("1.5")
    home: Address | None = None
    others: list[Address | int] = []
    named: dict[str, tuple[Address, ...]] = {}


def some_of(cls, **values):
    return st.fixed_dictionaries({}, optional=values).map(lambda given: cls(**given))


words = st.none() | st.sampled_from(["a", "b"])
addresses = some_of(Address, city=words, postCode=words, id=st.just(UUID(int=1)))
patches = some_of(
    Patch,
    name=words,
    price=st.just(Decimal("1.50")),
    home=st.none() | addresses,
    others=st.lists(addresses | st.just(1), max_size=6),
    named=st.dictionaries(st.sampled_from("ba"), st.lists(addresses, max_size=2).map(tuple)),
)


@styles
@trips
def test_unset_fields_stay_unset_and_the_senders_defaults_arrive(style, trip):
    cls = box(style, list[Patch])

    @quick
    @given(st.lists(patches, max_size=3))
    def check(value):
        for back, patch in zip(trip(cls(value=value)).value, value, strict=True):
            assert back.model_dump(exclude_unset=True) == patch.model_dump(exclude_unset=True)
            assert back == patch

    check()


def test_a_validator_sees_what_the_sender_set():
    class Rename(BaseModel):
        name: str | None = None

        @model_validator(mode="after")
        def not_cleared(self):
            assert self.name or "name" not in self.model_fields_set
            return self

    assert sent(Rename()).model_fields_set == set()


def test_the_senders_default_arrives_where_the_reader_has_another():
    class Newer(BaseModel):
        price: Decimal = Decimal(9)
        name: str | None = "nobody"

    back = sent(Patch(), Newer)
    assert (back.price, back.name, back.model_fields_set) == (Decimal("1.5"), None, set())


def test_a_long_list_has_a_short_header_and_too_many_details_are_warned_of(caplog):
    headers = {}
    message_codec(Patch).encode(Patch(others=[Address(city="a")] * 5000), headers)
    assert len(headers["BodyDetails"]) < 200
    uneven = Patch(others=[Address(city="a" if n % 3 else None) for n in range(12_000)])
    assert sent(uneven) == uneven
    assert "Too many zones and unset fields" in caplog.text


@pytest.mark.parametrize(
    "entries",
    [
        "7",
        '[[["Name"],[[0,99999999999]]]]',
        '[[["Name"],[-1]]]',
        '[[["Name"],[900]]]',
        '[["Europe/Paris",[0]]]',
    ],
)
def test_a_damaged_header_is_ignored(entries):
    headers, codec = {}, message_codec(Patch)
    body = codec.encode(Patch(), headers).encode()
    header = f'["{json.loads(headers["BodyDetails"])[0]}",{entries}]'
    for damaged in (header, header.encode(), 7, "\ud800"):
        assert codec.decode(body, {"BodyDetails": damaged}).model_fields_set == set(Patch.model_fields)


def test_a_model_with_every_field_set_and_a_time_in_utc_have_no_details():
    headers, cls = {}, box("model", datetime)
    message_codec(cls).encode(cls(value=NINE.astimezone(UTC)), headers)
    assert headers == {}
    stored = StateCodec(cls, holds_key=False).dump(cls(value=NINE.astimezone(UTC)), {})
    assert stored == {"value": "2030-03-30T08:00:00Z"}


# The hour that is skipped, the hour that is repeated, and a year whose offsets had seconds.
clocks = [(2030, 3, 31, 2, 30), (2030, 10, 27, 2, 30), (2030, 10, 27, 1, 30), (2030, 1, 1), (1880, 1, 1)]
zones = [BERLIN, PARIS, LONDON, UTC, timezone(timedelta(hours=1)), None]
moments = st.builds(
    lambda clock, zone, fold: datetime(*clock, tzinfo=zone, fold=fold),
    *map(st.sampled_from, [clocks, zones, [0, 1]]),
)


def exactly(moment):
    return moment.isoformat(), moment.tzinfo


@styles
@trips
def test_a_time_keeps_its_zone_and_fold_at_any_depth(style, trip):
    cls = box(style, tuple[list[datetime | int], dict[str, set[datetime]], dict[datetime, int]])

    @quick
    @given(st.lists(moments, max_size=5), moments, moments, moments)
    def check(many, b, a, key):
        back = trip(cls(value=(many, {"b": {b}, "a": {a}}, {key: 1}))).value
        found = [*back[0], *back[1]["b"], *back[1]["a"], *back[2]]
        for got, wanted in zip(found, [*many, b, a, key], strict=True):
            assert exactly(got) == exactly(wanted)

    check()


@dataclass
class Meeting:
    at: datetime | None = None


MEETING = StateCodec(Meeting, holds_key=False)


def stored_as(text, zone):
    return {"at": text, details.FIELD: [[text, zone]]}


def test_a_zone_is_not_put_on_a_time_that_older_code_has_changed():
    stored = MEETING.dump(Meeting(NINE), {}) | {"at": "2030-03-31T09:00:00+01:00"}
    assert exactly(MEETING.load(stored).at) == ("2030-03-31T09:00:00+01:00", timezone(timedelta(hours=1)))


def test_changed_rules_keep_the_instant():
    at = MEETING.load(stored_as("2030-07-01T09:00:00+01:00", "Europe/Berlin")).at
    assert exactly(at) == ("2030-07-01T10:00:00+02:00", BERLIN)


@pytest.mark.parametrize("zone", ["Mars/Olympus", "../zone", "Europe"])
def test_a_zone_that_this_machine_lacks_leaves_the_offset_and_stays_stored(zone):
    stored = stored_as("2030-07-01T09:00:00+01:00", zone)
    loaded = MEETING.load(stored)
    assert loaded.at.isoformat() == stored["at"]
    assert MEETING.dump(loaded, stored) == stored


def test_a_zone_that_is_taken_off_stays_off():
    form = StateForm("Meeting", Meeting(datetime(2030, 1, 1, tzinfo=LONDON)))
    assert form.load(form.initial()).at.tzinfo is form.load({}).at.tzinfo is LONDON
    stored = form.dump(Meeting(datetime(2030, 1, 1, tzinfo=UTC)), form.initial())
    assert form.load(stored).at.tzinfo is UTC


def test_the_zone_of_a_field_that_this_code_does_not_declare_is_kept():
    older = StateCodec(make_dataclass("Older", [("n", int, field(default=0))]), holds_key=False)
    stored = MEETING.dump(Meeting(NINE), {})
    assert MEETING.load(older.dump(older.load(stored), stored)).at.tzinfo is BERLIN


def test_a_model_that_takes_any_key_never_sees_the_details():
    class Open(BaseModel):
        model_config = ConfigDict(extra="allow")
        at: datetime

    back = saved(Open(at=NINE))
    assert (back.at.tzinfo, back.model_extra) == (BERLIN, {})


@trips
def test_a_time_of_day_in_a_named_zone_is_refused(trip):
    with pytest.raises(InvalidMessageError, match="a named zone has no offset without a date"):
        trip(box("dataclass", time)(time(9, tzinfo=BERLIN)))


@dataclass
class Item:
    sku: str
    price: Decimal


@dataclass(frozen=True)
class DataPage(Generic[T]):
    items: list[T]


class StructPage(msgspec.Struct, Generic[T]):
    items: list[T]


class ModelPage(BaseModel, Generic[T]):
    items: list[T]


@pydantic.dataclasses.dataclass
class CheckedPage(Generic[T]):
    items: list[T]


@dataclass
class Holder(Generic[T]):
    page: ModelPage[T]


@pytest.mark.parametrize("page", [DataPage, StructPage, ModelPage, CheckedPage])
@trips
@settings(quick, max_examples=15)
@given(st.lists(st.builds(Item, st.text("ab"), st.decimals(0, 9, places=2)), max_size=3))
def test_a_generic_class_has_typed_items_alone_and_in_a_field(page, trip, items):
    assert trip(page[Item](items=items), page[Item]).items == items
    assert trip(box("dataclass", page[Item])(page[Item](items=items))).value.items == items


def test_a_generic_model_takes_its_type_from_the_dataclass_that_holds_it():
    items = [Item("a", Decimal(1))]
    assert sent(Holder(ModelPage[Item](items=items)), Holder[Item]).page.items == items


def test_a_type_argument_may_have_more_fields_than_its_bound():
    Bound = TypeVar("Bound", bound=Item)
    gift = make_dataclass("Gift", [("note", str)], bases=(Item,))

    @dataclass
    class Basket(Generic[Bound]):
        item: Bound

    basket = Basket[gift](gift("a", Decimal(1), "hi"))
    assert sent(basket, Basket[gift]) == basket


def test_generic_state_with_no_type_is_refused_with_what_to_write():
    with pytest.raises(InvalidMessageError, match=r"class Items\(Page\[Item\]\)"):
        saved(StructPage([Item("a", Decimal(1))]))


def derived(base):
    return type(f"My{base.__name__}", (base,), {"__str__": lambda _: "mine", "__repr__": lambda _: "mine"})


SUBCLASSES = {
    str: st.text().map(derived(str)) | st.sampled_from(StrEnum("Colour", "red")),
    int: st.integers().map(derived(int)) | st.sampled_from(IntEnum("Size", "small")),
    float: st.floats(allow_nan=False, allow_infinity=False).map(derived(float)),
    Decimal: st.decimals(-9, 9, places=3).map(derived(Decimal)),
    bytes: st.binary().map(derived(bytes)),
    UUID: st.uuids().map(lambda it: derived(UUID)(int=it.int)),
    datetime: st.just(derived(datetime)(2030, 1, 1, tzinfo=BERLIN)),
    date: st.just(derived(date)(2030, 1, 1)),
    time: st.just(derived(time)(9, 30)),
    timedelta: st.integers(-999, 999).map(derived(timedelta)),
    list[int]: st.lists(st.integers()).map(derived(list)),
    set[int]: st.sets(st.integers()).map(derived(set)),
    dict[str, int]: st.sampled_from([derived(dict)(a=1), OrderedDict(a=1), defaultdict(int, a=1)]),
    NewType("Sku", str): st.text(),
}


@styles
def test_a_subclass_of_a_plain_type_comes_back_equal(style):
    cls = box(style, tuple[tuple(SUBCLASSES)])

    @settings(quick, max_examples=20)
    @given(st.tuples(*SUBCLASSES.values()))
    def check(value):
        assert sent(cls(value=value)).value == saved(cls(value=value)).value == value

    check()


@trips
@pytest.mark.parametrize(
    ("hint", "value"), [(int, True), (float, True), (Decimal, True), (bool, 1), (date, NINE)]
)
def test_a_subclass_that_means_something_else_is_refused(trip, hint, value):
    with pytest.raises(InvalidMessageError, match=f"Box.value: expected .* got {type(value).__name__}"):
        trip(box("dataclass", hint)(value))


@pytest.mark.parametrize("base", [str, int, float, Decimal, datetime, list, dict])
def test_a_field_declared_as_such_a_subclass_is_refused_with_the_cause(base):
    with pytest.raises(ConfigurationError, match=f"would come back as a plain {base.__name__}"):
        message_codec(box("dataclass", derived(base)))


def test_a_subclass_under_any_is_saved_only_if_it_loads_equal():
    assert saved(box("dataclass", Any)(derived(str)("a"))).value == "a"
    with pytest.raises(InvalidMessageError, match="would not be loaded as what it is"):
        saved(box("dataclass", Any)(derived(Decimal)(1)))

"""The classes that can be a process's data, and those that are refused at start-up."""

import abc
import dataclasses
import subprocess
import sys
from dataclasses import dataclass, field
from decimal import Decimal
from typing import ClassVar, Final
from uuid import UUID, uuid4

import msgspec
import pydantic
import pydantic.dataclasses
import pytest
from pydantic import BaseModel, Field, field_validator, model_validator
from pydantic.alias_generators import to_camel

from servicebus import ConfigurationError, InvalidMessageError, Process, ProcessData, ProcessHandler
from servicebus.messages.codec import StateCodec
from servicebus.stores import InMemorySagaStore
from servicebus.testing import Harness
from tests.core.counting import Add, Open, bus_with


class Line(BaseModel, frozen=True):
    sku: str = Field(alias="article")


@pytest.fixture(
    params=[(ProcessData, BaseModel), (BaseModel, ProcessData)], ids=["data first", "model first"]
)
def model(request):
    def make(**config):
        class Order(*request.param, **config):
            total: Decimal = Field(default=Decimal(0), ge=0, alias="sum")
            lines: list[Line] = Field(default=[])
            token: UUID = Field(default_factory=uuid4, exclude=True)
            currency_code: str = "EUR"

            @field_validator("currency_code")
            @classmethod
            def upper(cls, value):
                return value.upper()

        return Order

    return make


def ordering(cls, **options):
    process = Process("Order", cls, correlate_by="key", **options)

    @process.starts_with
    async def opened(message: Open, data, context):
        data.currency_code = "usd"

    class Added(ProcessHandler[cls, Add]):
        async def handle(self, message, data, context):
            data.total += message.amount
            data.lines.append(Line(article=data.correlation_id))

    process.handles(Added())
    return process


async def stored(store):
    found = await store.find_by_correlation_id("counting.Order", "A-1")
    return {name: value for name, value in found.data.items() if name != "_saga"}


CONFIGS = [
    {},
    {"validate_assignment": True, "validate_default": True, "strict": True},
    {"alias_generator": to_camel, "extra": "forbid"},
    {"extra": "allow", "defer_build": True},
]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: "+".join(config))
async def test_a_model_is_a_processs_data(model, config):
    order = ordering(cls := model(**config))
    async with Harness(bus := bus_with(order)) as harness:
        await harness.deliver(Open("A-1"))
        token = (await bus.find(order, "A-1")).token
        await harness.deliver(Add("A-1", 5))

        data = await bus.find(order, "A-1")
        assert (type(data), data.correlation_id, data.total, data.token) == (cls, "A-1", 5, token)
        assert await stored(harness.store) == {
            "correlationId": "A-1",
            "total": "5",
            "lines": [{"sku": "A-1"}],
            "token": str(token),
            "currency_code": "USD",
        }


def test_a_model_is_built_compared_and_shown_as_a_model(model):
    cls, token = model(), uuid4()

    assert cls(sum=1, token=token) == cls(sum="1", token=token) != cls(sum=2, token=token)
    assert "total=Decimal('1')" in repr(cls(sum=1))
    assert not dataclasses.is_dataclass(cls)
    assert msgspec.to_builtins(cls(sum=1), enc_hook=cls.model_dump)["total"] == "1"


async def test_data_that_a_handler_leaves_invalid_is_not_saved(model):
    async with Harness(bus_with(order := ordering(model())), raise_errors=False) as harness:
        await harness.deliver(Open("A-1"))
        await harness.deliver(Add("A-1", -1))

        assert "Cannot save Order.sum: Input should be greater" in harness.poisoned[0].reason
        assert (await harness.find(order, "A-1")).lines == []


@dataclass
class PlainOrder(ProcessData):
    total: Decimal = Decimal(0)
    lines: list[Line] = field(default_factory=list)
    currency_code: str = "EUR"


class ModelOrder(ProcessData, BaseModel):
    total: Decimal = Decimal(0)
    lines: list[Line] = []
    currency_code: str = "EUR"


async def test_a_dataclass_and_a_model_take_turns_on_one_saga_and_replay_each_others_history():
    store = InMemorySagaStore()
    for cls, message in ((PlainOrder, Open("A-1")), (ModelOrder, Add("A-1", 2)), (PlainOrder, Add("A-1", 3))):
        async with Harness(bus_with(ordering(cls)), store=store) as harness:
            await harness.deliver(message)

    async with Harness(bus := bus_with(order := ordering(ModelOrder)), store=store):
        history = await bus.history(order, "A-1")
        assert (len(history), await bus.replay(order, history, allow_io=True)) == (3, None)
        assert await bus.find(order, "A-1") == ModelOrder(
            correlation_id="A-1", total=5, lines=[Line(article="A-1")] * 2, currency_code="usd"
        )


async def test_a_model_is_upgraded(model):
    def upgrade(fields, version):
        return fields | {"total": "100"}

    async with Harness(bus_with(ordering(PlainOrder))) as old:
        await old.deliver(Open("A-1"))
    async with Harness(bus_with(ordering(model(), version=2, upgrade=upgrade)), store=old.store) as new:
        for _ in range(2):
            await new.deliver(Add("A-1"))

    assert (await stored(old.store))["total"] == "102"


@pytest.mark.parametrize("extra", ["ignore", "forbid", "allow"])
@pytest.mark.parametrize("early_validator", [False, True])
def test_fields_that_newer_code_stored_are_kept(model, extra, early_validator):
    class Order(model(extra=extra)):
        if early_validator:
            look = model_validator(mode="before")(classmethod(lambda cls, value: value))

    codec, before = StateCodec(Order), {"coupon": "X", "lines": [{"sku": "a", "colour": "red"}]}

    after = codec.dump(data := codec.load(before, "A-1"), before)

    assert {name: after[name] for name in before} == before
    assert hasattr(data, "coupon") == (extra == "allow")


def test_an_extra_cannot_take_the_place_of_the_key(model):
    codec = StateCodec(model(extra="allow"))
    data = codec.load({}, "A-1")
    data.correlationId = "B-2"

    with pytest.raises(InvalidMessageError, match="correlationId: the stored record uses that name"):
        codec.dump(data, {})


def test_the_key_is_the_buss_whatever_the_model_does_to_text(model):
    class Keyed(ProcessData, BaseModel):
        correlation_id: UUID = Field(alias="id")

    key = uuid4()

    assert StateCodec(model(str_to_lower=True)).load({}, "A-1").correlation_id == "A-1"
    assert StateCodec(Keyed).load({}, str(key)).correlation_id == key


@pydantic.dataclasses.dataclass
class Checked(ProcessData):
    total: int = Field(default=0, alias="sum")
    later: int = field(default=0, init=False)


@pydantic.dataclasses.dataclass(config={"extra": "allow"})
class Allowing(ProcessData):
    total: int = 0


class WithMethods(Checked):
    def double(self):
        return 2 * self.total


@dataclass(slots=True)
class Slotted(ProcessData):
    total: int = 0
    later: int = field(default=0, init=False)


class Settings(ProcessData):
    most: ClassVar[int] = 3
    least: Final = 1
    STEP: int = 1
    total: int


@dataclass
class Configured(Settings):
    total: int = 0
    later: int = 0


@dataclass
class KeyAgain(ProcessData):
    correlation_id: UUID = field(kw_only=True)


@pytest.mark.parametrize("cls", [Checked, Allowing, WithMethods, KeyAgain, Slotted, Configured])
def test_other_kinds_of_dataclass_lose_nothing(cls):
    Process("Order", cls)
    codec, before = StateCodec(cls), {"total": 4, "later": 5, "coupon": "X"}

    data = codec.load(before, "A-1")

    assert (type(data), data.correlation_id, codec.dump(data, before)) == (cls, "A-1", before)


def test_a_model_may_take_its_fields_from_a_dataclass():
    @dataclass
    class Counted(ProcessData):
        count: int = 0

    class Order(Counted, BaseModel):
        note: str = ""

    Process("Order", Order)

    assert StateCodec(Order).load({"count": "2", "note": "n"}, "A") == Order(
        count=2, note="n", correlation_id="A"
    )


class Forgetful(ProcessData):
    paid: bool = False


@dataclass
class BelowForgetful(Forgetful):
    total: int = 0


@dataclass
class BelowChecked(Checked):
    paid: bool = False


@dataclass(init=False)
class NoInit(ProcessData):
    total: int = 0


@dataclass
class Abstract(ProcessData, abc.ABC):
    @abc.abstractmethod
    def price(self): ...


@dataclass
class Decorated(ProcessData, BaseModel):
    total: int = 0


class Frozen(ProcessData, BaseModel, frozen=True):
    total: int = 0


class Required(ProcessData, BaseModel):
    total: int


class RequiredBehindAValidator(Required):
    look = model_validator(mode="before")(classmethod(lambda cls, value: value))


class Picky(ProcessData, BaseModel):
    total: int = 0

    @model_validator(mode="after")
    def positive(self):
        assert self.total > 0
        return self


class Struct(msgspec.Struct):
    correlation_id: str = ""


@pytest.mark.parametrize(
    ("cls", "cause"),
    [
        (Forgetful, "fields of Forgetful would not be saved. Put @dataclass on it"),
        (BelowChecked, "Put @pydantic.dataclasses.dataclass on it too"),
        (NoInit, "__init__ must take each field"),
        (Abstract, "is abstract"),
        (Decorated, "Take @dataclass off it"),
        (Frozen, "Remove frozen"),
        (Required, r"Required\.total in saga data: a new saga starts from defaults"),
        (RequiredBehindAValidator, r"\.total: a new saga starts from defaults"),
        (Picky, "a new saga starts from defaults, and it refuses them"),
        (Struct, "may hold a msgspec Struct in a field"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(cls, cause):
    with pytest.raises(ConfigurationError, match=cause):
        Process("Order", cls)


def test_an_attrs_class_is_refused_at_start_up():
    import attrs

    @attrs.define
    class Order(ProcessData):
        total: int = 0

    with pytest.raises(ConfigurationError, match="Order is an attrs class"):
        Process("Order", Order)


def test_a_base_whose_attributes_are_not_saved_is_named_in_the_log(caplog):
    class Audited:
        changed_by: str = ""

    @dataclass
    class Order(BelowForgetful, Audited): ...

    Process("Order", Order)

    named = [(record.base, record.attributes) for record in caplog.records]
    assert named == [("Forgetful", ["paid"]), ("Audited", ["changed_by"])]


def test_a_program_without_models_never_imports_pydantic():
    program = (
        "import sys, dataclasses, servicebus as s\n"
        "s.Process('Order', dataclasses.make_dataclass('Order', [('n', int, 0)], bases=(s.ProcessData,)))\n"
        "assert 'pydantic' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)

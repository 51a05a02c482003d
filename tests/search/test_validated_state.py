"""A search finds a saga by what its validators make of its state."""

from dataclasses import dataclass
from enum import IntFlag
from typing import Annotated

import pytest
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

from servicebus import Bus, InvalidMessageError, Process, ProcessContext, ProcessData, UsageError
from servicebus.dsl import Context, Saga, define_saga
from servicebus.messages.codec import StateCodec
from servicebus.testing import Harness
from tests.search.billing import Open


class Rights(IntFlag):
    READ = 1
    WRITE = 2


class Model(ProcessData, BaseModel):
    model_config = ConfigDict(use_enum_values=True)

    tenant: Annotated[str, StringConstraints(to_lower=True)] = Field(default="", alias="TenantName")
    known: bool = False
    seats: Annotated[int, BeforeValidator(lambda value: value)] = 0
    note: Annotated[str | None, BeforeValidator(lambda value: value)] = None
    rights: Rights = Rights.READ

    @model_validator(mode="after")
    def derive(self):
        self.known = bool(self.tenant)
        return self


@dataclass
class Plain(ProcessData):
    tenant: str = ""
    known: bool = False

    def __post_init__(self):
        self.tenant, self.known = self.tenant.lower(), bool(self.tenant)


def process_of(cls):
    process = Process("Account", cls, correlate_by="key", searchable=["tenant", "known"])

    @process.starts_with
    async def opened(message: Open, data: cls, context: ProcessContext) -> None:
        data.tenant = message.tenant

    return process


def pure_saga_of(cls):
    def opened(saga: Saga, message: Open, context: Context):
        saga.state.tenant = message.tenant
        return []

    builder = define_saga("Account").state(cls()).correlate("key").searchable("tenant", "known")
    return builder.on(Open, opened).build()


@pytest.mark.parametrize("cls", [Model, Plain])
@pytest.mark.parametrize("make", [process_of, pure_saga_of])
async def test_a_field_that_a_validator_changes_or_derives_is_found_as_it_loads(make, cls):
    bus, saga = Bus("billing"), make(cls)
    bus.include(saga)
    async with Harness(bus) as harness:
        await harness.deliver(Open("1", "ACME"))

        searches = [{"tenant": "acme"}, {"known": True}, {"tenant": "ACME"}, {"known": False}]
        assert [(await bus.search(saga, where=it)).keys for it in searches] == [["1"], ["1"], [], []]


def test_a_model_is_stored_as_it_loads_before_it_is_searchable_and_a_dataclass_as_it_was_left():
    model, plain = Model(), Plain()
    model.tenant = plain.tenant = "ACME"

    stored = StateCodec(Model).dump(model, {"newer": 1})
    assert (stored["tenant"], stored["known"], stored["newer"]) == ("acme", True, 1)
    assert StateCodec(Plain).dump(plain, {}) == {"tenant": "ACME", "known": False}


def test_a_validators_output_that_would_not_load_is_not_saved():
    class Growing(ProcessData, BaseModel):
        code: Annotated[str, Field(max_length=2), BeforeValidator(lambda value: f"#{value}")] = ""

    with pytest.raises(InvalidMessageError, match=r"Cannot save Growing\.code"):
        StateCodec(Growing).dump(Growing.model_construct(code="1"), {})


def test_combined_flags_that_load_as_a_bare_value_can_be_saved_again():
    codec = StateCodec(Model)
    assert codec.dump(codec.load({"rights": 3}, "1"), {})["rights"] == 3


def test_a_before_validator_does_not_loosen_a_searchs_value():
    process = Process("Account", Model, correlate_by="key", searchable=["seats", "note"])
    fields = process._definition.searchable

    assert fields["note"].parsed("true") == "true"
    with pytest.raises(UsageError, match=r"Account\.seats cannot have the value"):
        fields["seats"].wanted("many")

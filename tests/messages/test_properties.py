"""Seeded round trips, and input that nobody thought of."""

import json
from dataclasses import dataclass, fields, make_dataclass

from hypothesis import given
from hypothesis import strategies as st

from servicebus.errors import InvalidMessageError
from servicebus.messages.codec import StateCodec, message_codec
from tests.messages.everything import Everything, everything, plain, seeded


@dataclass
class Data:
    correlation_id: str = ""
    value: Everything | None = None


@seeded
@given(everything, st.sampled_from([str, str.upper, str.lower, " ".join, "-".join]))
def test_a_message_survives_the_wire_in_any_spelling(message, respell):
    codec = message_codec(Everything)
    text = codec.encode(message)
    assert codec.decode(text.encode()) == message
    for key in json.loads(text):
        text = text.replace(f'"{key}":', f'"{respell(key)}":', 1)
    result = codec.decode(text.encode())
    assert result == message
    assert result.exact_number.as_tuple()[1:] == message.exact_number.as_tuple()[1:]


@seeded
@given(everything)
def test_state_survives_a_json_store(value):
    codec = StateCodec(Data)
    stored = json.loads(json.dumps(codec.dump(Data("7", value), {}), allow_nan=False))
    loaded = codec.load(stored, "7")
    assert loaded == Data("7", value)
    assert codec.dump(loaded, stored) == stored


BOXES = [message_codec(make_dataclass("Box", [("value", f.type)])) for f in fields(Everything)]
near_misses = st.text("0123456789-+:.,eETZP /") | st.sampled_from(
    ["0001-01-01T00:00:00+00:00:01", "-999999999.23:59:59", "P999999999999D", "/Date(0+9900)/", "\ud800"]
)


@seeded
@given(plain | near_misses)
def test_any_json_is_either_refused_or_read_as_something_that_can_be_written(value):
    for codec in BOXES:
        try:
            message = codec.decode(json.dumps({"Value": value}).encode())
        except InvalidMessageError:
            continue
        assert codec.decode(codec.encode(message).encode()) == message

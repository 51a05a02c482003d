"""A wrong registration fails at once, and names the handler."""

from typing import Any

import pytest

from servicebus import ConfigurationError, Failed, Gathered, Process, ProcessHandler
from servicebus.dsl import define_saga
from servicebus.operations.definitions import Catalog
from servicebus.operations.diagrams import definition_diagram
from tests.core.counting import Tally, bus_with
from tests.processes.albums import Album, Resize, Resized, Upload, albums


def taking(annotation):
    async def mine(message, data, context): ...

    if annotation is not None:
        mine.__annotations__["message"] = annotation
    return mine


class Mine(ProcessHandler[Tally, Failed[Resize]]):
    async def handle(self, message, data, context): ...


def twice(register, handler):
    return register(handler), register(handler)


WRONG = {
    "no annotation": (lambda it: it.on_failure(taking(None)), r"like Failed\["),
    "the message itself": (lambda it: it.on_failure(taking(Resize)), r"like Failed\["),
    "a bare Failed": (lambda it: it.on_failure(taking(Failed)), r"like Failed\["),
    "any failure": (lambda it: it.on_failure(taking(Failed[Any])), r"like Failed\["),
    "no message": (lambda it: it.on_failure(taking(Failed[int])), "Cannot use int"),
    "a key": (lambda it: it.on_failure(taking(Failed[Resize]), correlate_by="photo"), "no option"),
    "another's data": (lambda it: it.on_failure(Mine()), "written for Tally"),
    "two for a failure": (lambda it: twice(it.on_failure, taking(Failed[Resize])), "both handle"),
    "a failure as a message": (lambda it: it.handles(taking(Failed[Resize])), "with on_failure"),
    "a gather as a reply": (lambda it: it.on_reply(taking(Gathered[Resized])), "with on_gather"),
    "no name": (lambda it: it.on_gather(taking(Gathered[Resized])), "before the name"),
    "a blank name": (lambda it: it.on_gather(" ")(taking(Gathered[Resized])), "scatter's name"),
    "a bare Gathered": (lambda it: it.on_gather("a")(taking(Gathered)), r"like Gathered\["),
    "a list": (lambda it: it.on_gather("a")(taking(list[Resized])), r"like Gathered\["),
    "a late gather": (
        lambda it: it.on_gather("a", after_complete=True)(taking(Gathered[Resized])),
        "no option",
    ),
    "two for a scatter": (lambda it: twice(it.on_gather("a"), taking(Gathered[Resized])), "both handle"),
    "a reply that is also a message": (
        lambda it: (
            it.on_gather("a")(taking(Gathered[Resized])),
            it.handles(taking(Resized), correlate_by="photo"),
        ),
        "with on_reply and a correlate_by",
    ),
    "a cancel with a message": (lambda it: it.on_cancel(taking(Resize)), "as str"),
    "two for a cancel": (lambda it: twice(it.on_cancel, taking(str)), "Merge them"),
}


@pytest.mark.parametrize(("register", "text"), WRONG.values(), ids=WRONG)
def test_a_wrong_handler_is_refused_by_name(register, text):
    with pytest.raises(ConfigurationError, match=text) as refusal:
        register(Process("Album", Album))

    assert "mine" in str(refusal.value).lower()


@pytest.mark.parametrize(
    ("takes", "text"), [(Resize, r"Make it Failed\[Resize\]"), (Failed[Upload], "agree")]
)
def test_a_pure_handler_of_another_type_is_refused(takes, text):
    def lost(saga, failed, context): ...

    lost.__annotations__["failed"] = takes
    with pytest.raises(ConfigurationError, match=text):
        define_saga("album").state({}).on_failure(Resize, lost)


def test_the_diagram_shows_the_new_inputs_and_none_of_the_buss_own():
    process = albums(on_reply={}, on_failure={})
    process.on_cancel(taking(str))

    diagram = definition_diagram(Catalog([bus_with(process)]).find("Album"))

    assert [line.strip() for line in diagram.splitlines()[4:]] == [
        'in2["ServiceBus.Gathered#91;resize#93;"] -->|"gathers: Album.resized"| saga',
        'in3["Resized"] -->|"reply: Album.late"| saga',
        'in4["ServiceBus.Failed#91;Resize#93;"] -.->|"failure: Album.failed_late"| saga',
        'in5["Resized"] -->|"gathered"| saga',
        'cancel[/"cancel"/] -->|"Album.mine"| saga',
    ]

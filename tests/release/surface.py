"""All that a program may rely on, a line each. `python -m tests.release.surface` adds to the snapshot."""

import asyncio
import dataclasses
import dis
import enum
import importlib
import inspect
import typing
from pathlib import Path

import httpx
import msgspec
import typer

from servicebus import Bus
from servicebus.cli.app import app
from servicebus.dashboard import Dashboard
from servicebus.operations.check.report import Finding
from servicebus.ports.history import Change, Effect
from servicebus.processes.process import Options
from servicebus.workflows.client import Signature
from servicebus.workflows.core.instance import Action, Attempt, Conflict, JournalEntry, Move, Plan
from servicebus.workflows.core.protocol import Identity

SNAPSHOT = Path(__file__).with_name("public_api.txt")
MODULES = [
    "servicebus",
    *(f"servicebus.{name}" for name in "dashboard dsl ports stores testing transports workflows".split()),  # noqa: SIM905
    "servicebus.contrib.django",
    "servicebus.contrib.sqlalchemy",
]
_CALLED_BY_SYNTAX = ("__aenter__", "__call__")

# Programs meet these as attributes or keyword arguments, and never import them.
_REACHED = [
    *(Options, Change, Effect, Finding),
    *(Signature, Identity, JournalEntry, Plan, Attempt, Move, Conflict, Action),
]

# Programs are given these, and never make them.
_RECEIVED = """
    BlockingSender ConsumeContext Difference HistoryEntry ProcessContext Replies Resource SagaNotFoundError
    SendContext PoisonedMessage Command Context Definition Instance Outcome Query SagaBuilder Signal Worker
    AlreadyExists DefinitionError Started StepContext WorkflowClient WorkflowError WorkflowInstance
    WorkflowPage WorkflowSummary DeployReport Erased SagaPage
"""

# Our own packages share these. They have no underscore, and the reference leaves them out.
_INTERNAL = {
    "Bus": "error_queue message_types saga_stores shutdown_timeout",
    "ServiceBusError": "of may_be_early",
    "Envelope": "count text with_headers",
    "InMemoryTransport": "busy next_due observer release_due",
    "Harness": "observer",
    "Dashboard": "redirect_slashes",
    "PoisonedMessage": "revived",
    "Effect": "of",
    "WorkflowDefinition": "step",
    "StepDefinition": "compensable external resolving",
    "WorkflowInstance": "attempts_at entry held request_digest rounds start step_of timers",
    "Attempt": "is_notice",
    "DeployReport": "read",
    "JournalEntry": "output",
    "Identity": "business_key of",
    "Fact": "definite",
    "Succeeded Rejected Unknown Halted CancelConfirmed AlreadyTerminal ResolutionPending": "fact",
}


def lines():
    yield from names()
    yield from _commands("servicebus", typer.main.get_command(app))
    yield from _routes()


def names():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield from _describe(f"{module.__name__}.{name}", getattr(module, name))
    for cls in _REACHED:
        yield from _members(f"({cls.__name__})", cls)


def _describe(name, thing):
    if inspect.isfunction(thing):
        yield _function(name, thing)
    elif not inspect.isclass(thing) or not thing.__module__.startswith("servicebus"):
        yield name
    elif issubclass(thing, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in thing)
        yield from _members(name, thing)
    elif name.endswith("Contract") and name.startswith("servicebus.testing"):
        yield f"class {name}"  # Its tests are for pytest to find, and not for programs to call.
    else:
        yield from _class(name, thing)


def _class(name, cls):
    caught_as = [base.__name__ for base in cls.__mro__[1:-3]] if issubclass(cls, Exception) else []
    yield f"class {name}" + (f" is {', '.join(caught_as)}" if caught_as else "")
    if cls.__name__ not in _RECEIVED.split() and typing.Protocol not in cls.__bases__:
        if dataclasses.is_dataclass(cls) or issubclass(cls, msgspec.Struct | tuple):
            yield _function(name, cls)
        elif any("__init__" in vars(base) for base in _ours(cls)):
            yield _function(name, cls.__init__)
    yield from _members(name, cls)


def _members(name, cls):
    keys = {
        key for base in _ours(cls) for key in (*vars(base), *inspect.get_annotations(base), *_set_by(base))
    }
    keys -= getattr(cls, "__members__", {}).keys()
    for owners, internal in _INTERNAL.items():
        if any(base.__name__ in owners.split() for base in cls.__mro__):
            keys -= set(internal.split())
    for key in sorted(keys):
        if not key.startswith("_") or key in _CALLED_BY_SYNTAX:
            member = getattr(cls, key, None)
            yield _function(f"{name}.{key}", member) if inspect.isroutine(member) else f"{name}.{key}"


def _ours(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("servicebus")]


def _set_by(cls):
    """The attributes that its constructor sets."""
    if not inspect.isfunction(constructor := vars(cls).get("__init__")):
        return []
    return [it.argval for it in dis.get_instructions(constructor) if it.opname == "STORE_ATTR"]


def _function(name, function):
    signature = inspect.signature(function)
    parameters = [
        it.replace(
            annotation=it.empty, default=it.default if it.default is it.empty else _Default(it.default)
        )
        for it in signature.parameters.values()
        if it.name != "self"
    ]
    bare = signature.replace(parameters=parameters, return_annotation=signature.empty)
    return f"{'async ' if inspect.iscoroutinefunction(function) else ''}{name}{bare}"


@dataclasses.dataclass
class _Default:
    value: object

    def __repr__(self):
        text = repr(self.value)
        return "..." if " at 0x" in text or "factory" in text else text


def _commands(name, command):
    yield f"$ {name}"
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            yield f"$ {name} <{parameter.name}>"
        else:
            yield from (f"$ {name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for sub, inner in sorted(getattr(command, "commands", {}).items()):
        yield from _commands(f"{name} {sub}", inner)


def _routes():
    dashboard = Dashboard(Bus("surface", transport="memory://", store="memory://"))
    client = httpx.AsyncClient(transport=httpx.ASGITransport(dashboard), base_url="http://127.0.0.1")
    described = asyncio.run(client.get("/api/v1/sagas/openapi.json")).json()
    for path, methods in sorted(described["paths"].items()):
        for method, operation in sorted(methods.items()):
            yield f"{method.upper()} {path}"
            asked = sorted(it["name"] for it in operation.get("parameters", ()) if it["in"] == "query")
            yield from (f"{method.upper()} {path} ?{name}" for name in asked)


def extended(promised, present):
    """Put each new line after the one that it follows in the code. No promised line moves or goes."""
    result, place = list(promised), 0
    for line in present:
        if line not in result:
            result.insert(place, line)
        place = result.index(line) + 1
    return result


if __name__ == "__main__":
    snapshot = extended(SNAPSHOT.read_text(encoding="utf-8").splitlines(), lines())
    SNAPSHOT.write_text("".join(f"{line}\n" for line in snapshot), encoding="utf-8")

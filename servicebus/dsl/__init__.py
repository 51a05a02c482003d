"""Sagas as pure functions: a frozen definition, whose handlers return their effects."""

from servicebus.dsl.builder import SagaBuilder, define_saga
from servicebus.dsl.commands.effects import Worker, define_worker, worker_job, worker_task
from servicebus.dsl.commands.model import Command, CommandError, Receipt
from servicebus.dsl.commands.sinks import endpoint_sink
from servicebus.dsl.definition import Definition, Outcome, saga_sink, spawn
from servicebus.dsl.effects import Effect, compensate, complete, fail, publish, schedule, send
from servicebus.dsl.model import (
    ChildEnded,
    Context,
    Instance,
    Query,
    Saga,
    Signal,
    Status,
    TimedOut,
    define_query,
    define_signal,
)

__all__ = [
    "ChildEnded",
    "Command",
    "CommandError",
    "Context",
    "Definition",
    "Effect",
    "Instance",
    "Outcome",
    "Query",
    "Receipt",
    "Saga",
    "SagaBuilder",
    "Signal",
    "Status",
    "TimedOut",
    "Worker",
    "compensate",
    "complete",
    "define_query",
    "define_saga",
    "define_signal",
    "define_worker",
    "endpoint_sink",
    "fail",
    "publish",
    "saga_sink",
    "schedule",
    "send",
    "spawn",
    "worker_job",
    "worker_task",
]

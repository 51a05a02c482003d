"""The bus's call that registers a schedule."""

from servicebus.endpoint.registry import Registry


class Scheduling:
    _registry: Registry

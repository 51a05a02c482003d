"""The bus's call that finds sagas by the values of their fields."""

from servicebus.endpoint.registry import Registry
from servicebus.endpoint.shared import SharedSession


class Search:
    _registry: Registry
    _shared: SharedSession

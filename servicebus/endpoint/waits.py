"""The bus's call that waits for a saga."""

from servicebus.endpoint.registry import Registry
from servicebus.endpoint.shared import SharedSession


class Waits:
    _registry: Registry
    _shared: SharedSession

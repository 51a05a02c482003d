"""The parts of a `HistoryEntry` that programs meet as its attributes."""

from servicebus.formats.history import Change, Effect

__all__ = ["Change", "Effect"]

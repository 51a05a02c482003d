"""Programs meet these parts of a `HistoryEntry` as its attributes."""

from servicebus.formats.history import Change, Effect

__all__ = ["Change", "Effect"]

"""With these functions a store can index a saga's document without decoding it."""

from servicebus.formats.record import bookkeeping_of, created_at, oldest_effect_at, without_effects

__all__ = ["bookkeeping_of", "created_at", "oldest_effect_at", "without_effects"]

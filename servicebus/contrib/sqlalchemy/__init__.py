"""SQLAlchemy in a transactional handler. It needs the `sqlalchemy` extra."""

from servicebus.contrib.sqlalchemy.session import session_of

__all__ = ["session_of"]

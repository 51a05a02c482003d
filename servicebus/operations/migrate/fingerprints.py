"""Messages are known by their contents, since an id may be missing or shared. Equal ones are counted."""

import hashlib
import sqlite3
from typing import Final

from servicebus.ports.contents import Queued

_ADD: Final = """
    INSERT INTO seen VALUES (?, 1, ?)
    ON CONFLICT (print) DO UPDATE SET left = left + 1, due = max(due, excluded.due)"""


def fingerprint(message: Queued) -> bytes:
    envelope = message.envelope
    fields = sorted(envelope.headers.items()), envelope.content_type, envelope.content_encoding
    return hashlib.sha256(f"{(*fields, message.published)!a}\n".encode() + envelope.body).digest()


class Fingerprints:
    """They are kept in a temporary file, which SQLite has unlinked, so a long queue takes no more memory."""

    def __init__(self) -> None:
        self.count = 0
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE seen (print BLOB PRIMARY KEY, left INTEGER, due REAL) WITHOUT ROWID")

    def add(self, print: bytes, due: float) -> None:
        self._db.execute(_ADD, (print, due))
        self.count += 1

    def take(self, print: bytes) -> float | None:
        """Strike one off, and give the latest due time of its kind. It gives None if none is left."""
        sql = "UPDATE seen SET left = left - 1 WHERE print = ? AND left > 0 RETURNING due"
        for (due,) in self._db.execute(sql, (print,)).fetchall():
            self.count -= 1
            return float(due)
        return None

    def close(self) -> None:
        self._db.close()

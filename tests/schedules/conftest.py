from tests.cli.conftest import cli
from tests.field.conftest import sqlite_url, store

__all__ = ["cli", "sqlite_url", "store"]

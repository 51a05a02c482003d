"""The SQLite store and transport share one file and one writer, and many calls share one sync."""

from servicebus.drivers.sqlite.connection import FileConnection
from servicebus.drivers.sqlite.database import Database
from servicebus.drivers.sqlite.paths import absolute_path, path_from_url
from servicebus.drivers.sqlite.schema import Schema
from servicebus.drivers.sqlite.statements import execute_rows, json_text, select_json, select_rows
from servicebus.drivers.sqlite.transaction import Transaction, transaction

__all__ = [
    "Database",
    "FileConnection",
    "Schema",
    "Transaction",
    "absolute_path",
    "execute_rows",
    "json_text",
    "path_from_url",
    "select_json",
    "select_rows",
    "transaction",
]

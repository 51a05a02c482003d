"""Looking at the store's tables as they are."""

import json
import sqlite3
from pathlib import Path

from servicebus.drivers.sqlite import diagnostics
from servicebus.ports.diagnostics import SAMPLE, Examination
from servicebus.stores.sqlite.schema import SCHEMA

_SAMPLE = f"""
    SELECT data_type, correlation_id, json_quote(json_extract(document, '$._saga')) FROM servicebus_sagas
    WHERE json_type(document, '$._saga') IS NOT NULL ORDER BY id DESC LIMIT {SAMPLE}"""


def examine(path: Path) -> Examination:
    return diagnostics.examine(path, SCHEMA, _sample)


def _sample(db: sqlite3.Connection, found: Examination) -> None:
    found.sagas += [(data_type, key, json.loads(kept)) for data_type, key, kept in db.execute(_SAMPLE)]

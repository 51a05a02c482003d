"""Behind a pooler each transaction may get another session, so nothing can be kept in one."""

import re
from collections.abc import Mapping
from typing import Any, Final

from psycopg import AsyncConnection, sql

from servicebus.drivers.postgres.statements import fetch

# As the server reads them: `-c name=value` or `--name=value`, where a backslash escapes a space.
_SETTING: Final = re.compile(r"(?:^|\s)(?:-c\s*|--)([\w.-]+)=((?:\\.|[^\s\\])*)")
_MODES: Final = tuple(f"default_transaction_{mode}" for mode in ("isolation", "read_only", "deferrable"))


def settings_in(options: str) -> dict[str, str]:
    """Read the settings in libpq's `options`, which a pooler refuses or drops."""
    return {
        name.lower().replace("-", "_"): re.sub(r"\\(.)", r"\1", value)
        for name, value in _SETTING.findall(options)
    }


async def set_for_transaction(connection: AsyncConnection[Any], settings: Mapping[str, str]) -> None:
    # The transaction has begun, so it is too late for its defaults. Its modes come before any query.
    modes = [
        sql.SQL("SET LOCAL {} = {}").format(sql.Identifier(name.removeprefix("default_")), value)
        for name, value in settings.items()
        if name in _MODES
    ]
    others = [
        sql.SQL("SELECT set_config({}, {}, true)").format(name, value)
        for name, value in settings.items()
        if name not in _MODES
    ]
    await fetch(connection, sql.SQL("; ").join([*modes, *others]).as_string(connection))

"""The doctor looks at a file as it is. Opening it for work would make it, and set its journal mode."""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from servicebus.drivers.sqlite.schema import Schema
from servicebus.errors import ConfigurationError
from servicebus.ports.diagnostics import Examination, Remark

_IN_MEMORY = ("tmpfs", "ramfs")
_NETWORKED = ("nfs", "cifs", "smb", "fuse.sshfs", "ceph", "fuse.glusterfs")


def examine(
    path: Path, schema: Schema, read: Callable[[sqlite3.Connection, Examination], None]
) -> Examination:
    """`read` is called if the tables are there."""
    if not path.exists():
        advice = "Start a worker, which makes it; or change to the directory where the workers run."
        return Examination([Remark("warning", f"There is no file at {path}.", advice)])
    found = Examination([*_place(path), *_library()])
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
            installed = schema.is_installed(db, path)
            [(mode,)] = db.execute("PRAGMA journal_mode")
            if mode == "wal":
                found.remarks.append(
                    Remark("ok", "The file has a write-ahead log, and each commit is synced.")
                )
            else:
                advice = "A worker sets it to WAL as it starts. See that no other program sets it back."
                found.remarks.append(Remark("warning", f"The journal mode is {mode}, not WAL.", advice))
            if installed:
                read(db, found)
            else:
                text = f"The file has no {schema.part} tables yet."
                found.remarks.append(Remark("warning", text, "Check the path, or start a worker."))
    except sqlite3.Error as error:
        raise ConfigurationError(
            f"The SQLite file {path} cannot be read: {error}. Check the path and its permissions."
        ) from None
    return found


def _library() -> list[Remark]:
    """See https://sqlite.org/wal.html#walresetbug."""
    version = sqlite3.sqlite_version_info
    if version >= (3, 51, 3) or (3, 50, 7) <= version < (3, 51) or (3, 44, 6) <= version < (3, 45):
        return []
    text = (
        f"This Python has SQLite {'.'.join(map(str, version))}, whose rare WAL-reset bug can corrupt a file "
        "that several connections write to."
    )
    advice = "Unless your vendor has patched it, use SQLite 3.51.3 or later, 3.50.7 or 3.44.6. Keep backups."
    return [Remark("note", text, advice)]


def _place(path: Path) -> list[Remark]:
    remarks = []
    if not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
        text = "This user cannot write to the file and its directory."
        remarks.append(Remark("warning", text, "See that the workers' user can write to both."))
    kind = _file_system(path.resolve())
    if kind in _IN_MEMORY:
        text = f"The file is on {kind}, so a reboot loses it."
        remarks.append(Remark("warning", text, "Move it to a local disk."))
    elif kind.startswith(_NETWORKED):
        text = f"The file is on {kind}, where a write-ahead log is not safe."
        remarks.append(Remark("error", text, "Move it to a local disk."))
    return remarks


def _file_system(path: Path) -> str:
    """Only Linux tells this."""
    kinds = {}
    with suppress(OSError):
        for line in Path("/proc/self/mounts").read_text(errors="replace").splitlines():
            _, mount, kind, *_ = line.split(" ")
            kinds[Path(mount.replace("\\040", " "))] = kind
    return next((kinds[it] for it in (path, *path.parents) if it in kinds), "")

"""A user names the database file by a URL or a path."""

import os
from pathlib import Path
from urllib.parse import unquote

from servicebus.drivers.urls import read_url, redact
from servicebus.errors import ConfigurationError


def path_from_url(url: str) -> Path:
    """Give the file named by `sqlite:///relative` or `sqlite:////absolute`."""
    scheme, separator, path = read_url(url)[1].partition(":///")
    if scheme != "sqlite" or not separator or not path:
        raise ConfigurationError(
            f"The URL {redact(url)!r} names no SQLite file. Write sqlite:///relative/path.db, "
            "with three slashes, or sqlite:////absolute/path.db, with four."
        )
    if "?" in path:
        raise ConfigurationError(
            f"The URL {redact(url)!r} has options, and SQLite URLs take none. "
            "Remove them, or write a question mark in the file's name as %3F."
        )
    return Path(unquote(path))


def absolute_path(path: str | os.PathLike[str]) -> Path:
    """The path is fixed now, so that a later change of directory does not lead to another file."""
    text = os.fspath(path)
    if text == ":memory:":
        raise ConfigurationError("SQLite's :memory: cannot be shared. Name a file, or use memory://.")
    if text.lstrip().lower().startswith("sqlite:"):
        return absolute_path(path_from_url(text))
    if not text.strip() or "\0" in text:
        raise ConfigurationError(f"{text!r} is not a path. Name the SQLite file, such as servicebus.db.")
    return Path(os.path.expanduser(text)).absolute()

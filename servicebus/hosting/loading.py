"""Finding the user's bus from `module:attribute`."""

import importlib
import os
import sys
import traceback
from pathlib import Path

from servicebus.bus import Bus
from servicebus.errors import ConfigurationError, ServiceBusError


class BrokenModuleError(ConfigurationError):
    """The module is there, and raised while it was imported."""


def load_bus(target: str, *, transport: str | None = None, store: str | None = None) -> Bus:
    """Import the bus, and give it these URLs in place of its own. The current directory is importable."""
    module_name, _, attribute = target.partition(":")
    module_name = os.path.normpath(module_name).removesuffix(".py").replace("/", ".")
    attribute = attribute or "bus"
    if not all(module_name.split(".")) or not all(part.isidentifier() for part in attribute.split(".")):
        raise ConfigurationError(f"{target!r} is not an import path. Write it like shop.orders:bus.")
    module = _import(module_name)
    found = module
    try:
        for part in attribute.split("."):
            found = getattr(found, part)
    except AttributeError:
        problem = f"Module {module_name} has no attribute {attribute!r}."
    else:
        if isinstance(found, Bus):
            found.configure(transport=transport, store=store)
            return found
        problem = f"{module_name}:{attribute} is a {type(found).__name__}, not a Bus."
    buses = [f"{module_name}:{name}" for name, value in vars(module).items() if isinstance(value, Bus)]
    advice = f"Did you mean {' or '.join(buses)}?" if buses else 'Define one there: bus = Bus("orders").'
    raise ConfigurationError(f"{problem} {advice}")


def set_up_django(path: list[str]) -> None:
    sys.path[:] = path
    try:
        importlib.import_module("django").setup()
    except (Exception, SystemExit) as error:
        raise BrokenModuleError(f"Cannot set Django up: {_describe(error)}") from error


def _import(name: str) -> object:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise ConfigurationError(
                f"There is no module {name!r} in {os.getcwd()} or among the installed packages. "
                "Check its spelling, or change to the directory that holds it."
            ) from None
        raise BrokenModuleError(f"Cannot import {name}: {_describe(error)}") from error


def _describe(error: BaseException) -> str:
    """Give the error and the user's line that led to it, in place of a traceback."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    text = str(error) if isinstance(error, ServiceBusError) else f"{type(error).__name__}: {error}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    own = [frame for frame in frames if Path(frame.filename).is_relative_to(Path.cwd())]
    own = [frame for frame in own if "site-packages" not in frame.filename] or frames
    return f"{own[-1].filename}, line {own[-1].lineno}: {text}" if own else text

"""Functions that users name on the command line."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from open_r1_video.errors import UserError, one_line


def load_object(given: str, flag: str, kind: str = "name") -> object:
    """From `package.module:name` or `path/to/file.py:name`."""
    place, _, name = given.rpartition(":")
    if not place:
        raise UserError(f"{flag} must be file.py:{kind} or module:{kind}, not {given!r}")
    try:
        return getattr(_import(place), name)
    except Exception as error:
        raise UserError(f"cannot load {flag} {given}: {one_line(error)}") from error


def load_function(given: str, flag: str) -> Callable[..., Any]:
    function = load_object(given, flag, "function")
    if not callable(function):
        raise UserError(f"{flag} {given} is not a function")
    return function


def name_of(function: object) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def _import(place: str) -> ModuleType:
    if not place.endswith(".py"):
        if os.getcwd() not in sys.path:  # as for `python -m`, but last, where it hides nothing
            sys.path.append(os.getcwd())
        return importlib.import_module(place)
    name = f"_user_{Path(place).resolve()}".replace(".", "_")
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, place)
        assert spec and spec.loader  # as for any name that ends in .py
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]

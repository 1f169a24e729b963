"""A command's --help: its introduction in help.yaml, and its usual flags as their fields describe them.

The fields are read from the source, because importing a trainer's settings imports torch, which takes seconds.
"""

import ast
import contextlib
import functools
import textwrap
from pathlib import Path
from typing import Any

from open_r1_video.config_files import read_yaml

_PACKAGE = Path(__file__).parent
_FLAG_WIDTH, _WIDTH = 34, 100


def pages() -> dict[str, dict[str, Any]]:
    return {name: page for name, page in read_yaml(_PACKAGE / "help.yaml").items() if name != "shared"}


def page(command: str, subcommand: str) -> str:
    known = pages()
    chosen = known.get(f"{command} {subcommand}", known[command])
    if "settings" not in chosen:
        return chosen["text"].rstrip()
    fields = _fields("flags", "ConfigFlag") | _fields(*chosen["settings"].split(":"))
    parts = [chosen["text"].rstrip()]
    for group in chosen["flags"]:
        [(title, names)] = group.items()
        parts.append("\n".join([title, *(_line(name, fields[name]) for name in names.split())]))
    return "\n\n".join([*parts, "A value beside a flag is its default. --help_all lists every flag."])


@functools.cache
def _statements(module: str) -> list[ast.stmt]:
    return ast.parse((_PACKAGE / f"{module.replace('.', '/')}.py").read_bytes()).body


def _fields(module: str, name: str) -> dict[str, ast.Call]:
    """The call that declares each field of a class, or of its bases in this package."""
    for node in _statements(module):
        if isinstance(node, ast.ImportFrom) and any(each.name == name for each in node.names):
            package, _, source = str(node.module).partition(".")
            return _fields(source, name) if package == _PACKAGE.name else {}
        if isinstance(node, ast.ClassDef) and node.name == name:
            found: dict[str, ast.Call] = {}
            for base in reversed(node.bases):
                found |= _fields(module, ast.unparse(base))
            for line in node.body:
                if isinstance(line, ast.AnnAssign) and isinstance(line.value, ast.Call):
                    found[ast.unparse(line.target)] = line.value
            return found
    return {}


def _line(name: str, call: ast.Call) -> str:
    """`call` is `setting(default, text)`, `several(text)` or `field(metadata=...)`. Only a literal default is shown."""
    default = None
    if len(call.args) == 2:
        with contextlib.suppress(ValueError):
            default = ast.literal_eval(call.args[0])
    keywords = {each.arg: each.value for each in call.keywords}
    text = ast.literal_eval(call.args[-1]) if call.args else ast.literal_eval(keywords["metadata"])["help"]
    flag = f"  --{name} {'' if default is None else str(default).lower()} "
    return textwrap.fill(text, _WIDTH, initial_indent=flag.ljust(_FLAG_WIDTH), subsequent_indent=" " * _FLAG_WIDTH)

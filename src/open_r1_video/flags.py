"""The one parser: each field of a dataclass is a flag, and a key of `--config`."""

import argparse
import dataclasses
import difflib
import enum
import inspect
import re
import types
import typing
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn

from open_r1_video import shipped
from open_r1_video.config_files import read_config
from open_r1_video.errors import UserError

_FLAG = re.compile(r"--?[^\W\d][\w-]*(=|$)")


@dataclasses.dataclass
class ConfigFlag:
    config: str | None = dataclasses.field(
        default=None, metadata={"help": "A YAML file with the same keys, or a recipe's name. Flags win over it."}
    )


class Parser(argparse.ArgumentParser):
    """Its namespace holds only the flags that were given, so that a default never overrides a file's value."""

    def __init__(self, kinds: Sequence[type], description: str | None) -> None:
        super().__init__(description=description, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        self.flags: dict[str, argparse.Action] = {}
        inherited = self.add_argument_group("from transformers.TrainingArguments")
        for kind in kinds:
            hints = typing.get_type_hints(kind)
            for field in (field for field in dataclasses.fields(kind) if field.init):
                group = inherited if declared_in(kind, field.name).__name__ == "TrainingArguments" else self
                self.flags[field.name] = group.add_argument(*_spellings(field.name), **_options(field, hints))
                if field.default is True:
                    negations = _spellings(f"no_{field.name}")
                    group.add_argument(*negations, action="store_false", dest=field.name, help="Sets it to false.")

    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def declared_in(kind: type, name: str) -> type:
    """The class that gives a field its default and help."""
    return next(base for base in kind.__mro__ if name in inspect.get_annotations(base))


def default_of(field: dataclasses.Field[Any]) -> object:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def parse_settings(kind: type, argv: Sequence[str] | None, description: str | None, words: str = "") -> dict[str, Any]:
    """The fields of the dataclass `kind` that the user set, by a flag or, failing that, in `--config`.

    `words` is the usage of the arguments that need no flag, if there are any. They are listed under the key "words".
    `kind.other_flags` may be a dataclass of another program's flags, whose `translate` turns them into such fields.
    """
    other = getattr(kind, "other_flags", None)
    kinds = [kind, other] if other else [kind]
    parser = Parser([*kinds, ConfigFlag], description)
    parser.usage = " ".join(["%(prog)s", *words.split(), "[--config FILE.yaml] [--flag value ...]"])
    parsed, unknown = parser.parse_known_args(argv)
    flags, actions = vars(parsed), parser.flags
    if words and not any(map(_FLAG.match, unknown)):
        flags["words"], unknown = [word for word in unknown if word != "--"], []
    _refuse_unknown(unknown, actions)
    del actions["config"]
    defaults = {each.name: each.default for owner in kinds for each in dataclasses.fields(owner)}
    from_file = {}
    if path := flags.pop("config", None):
        values = read_config(Path(shipped.find("--config", path)))
        if unknown := [str(key) for key in values if key not in actions]:
            raise UserError(f"{path} has the {_unknown('key', unknown, actions, '')}")
        for key, value in values.items():
            if value is not None or defaults[key] is None or key == "save_total_limit":
                from_file[key] = _typed(value, actions[key], f"{path}: {key}")
    if other:
        from_file, flags = other.translate(from_file, typed=False), other.translate(flags, typed=True)
    return {**from_file, **flags}


def parse_arguments(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """As `parse_args`, but a misspelt flag is answered with the nearest."""
    parsed, unknown = parser.parse_known_args(argv)
    _refuse_unknown(unknown, [action.dest for action in parser._actions if action.option_strings])
    return parsed


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))


def _options(field: dataclasses.Field[Any], hints: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `add_argument`, from the field's type and metadata."""
    kind, options = hints[field.name], dict(field.metadata)
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        members = typing.get_args(kind)
        is_text = str in members and types.NoneType in members  # as `float | str | None`, which its class converts
        kind = str if is_text else next(each for each in members if each not in (str, types.NoneType))
    if kind is bool:
        kind, options["nargs"], options["const"] = boolean, "?", True
    elif typing.get_origin(kind) is list:
        kind, options["nargs"] = typing.get_args(kind)[0], "+"
    elif typing.get_origin(kind) is typing.Literal:
        kind, options["choices"] = str, typing.get_args(kind)
    elif isinstance(kind, enum.EnumType):
        members = tuple(kind.__members__.values())
        kind, options["choices"] = str, [each.value for each in members]
    if (default := default_of(field)) is not None:
        text = f"{options.get('help', '')} (default: {default!r})"
        options["help"] = text.replace("%%", "%").replace("%", "%%")
    return {**options, "type": kind}


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "t", "yes", "y", "1", "false", "f", "no", "n", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return text.lower()[0] in "ty1"


def _refuse_unknown(words: list[str], known: Collection[str]) -> None:
    """All at once, as each try may cost a wait in the queue. `words` holds those flags' values too."""
    if flags := [word.partition("=")[0] for word in words if _FLAG.match(word)]:
        raise UserError(_unknown("flag", list(dict.fromkeys(flags)), known, "--"))
    if words:
        raise UserError(f"no flag takes {words[0]!r}; a flag starts with --, and a value with spaces needs quotes")


def _typed(value: object, action: argparse.Action, where: str) -> object:
    """Read a YAML value as its flag would: YAML leaves 1e-5 a string, and makes a boolean of `no`."""
    if value is None or (isinstance(value, dict) and action.type not in (int, float)):
        return value
    convert = action.type if callable(action.type) else str
    many = action.nargs in ("+", "*")
    if isinstance(value, list) and (many or not value):
        return [_typed_scalar(each, convert, where) for each in value]
    converted = _typed_scalar(value, convert, where)
    return [converted] if many else converted


def _typed_scalar(value: object, convert: Callable[[str], object], where: str) -> object:
    if isinstance(value, list | dict):
        raise UserError(f"{where} takes one value, not {value!r}")
    try:
        return convert({True: "yes", False: "no"}[value] if isinstance(value, bool) else str(value))
    except (ValueError, TypeError, argparse.ArgumentTypeError):
        raise UserError(f"{where} cannot be {value!r}") from None


def _unknown(noun: str, names: Sequence[str], known: Collection[str], prefix: str) -> str:
    """A suggestion must be near enough to be a slip of the fingers: --beta is not --jsd_beta."""
    hints = {
        name: f"did you mean {prefix}{close}?"
        for name in names
        for close in difflib.get_close_matches(name.lstrip("-").replace("-", "_"), list(known), n=1, cutoff=0.75)
    }
    if len(names) == 1:
        return "; ".join([f"unknown {noun} {names[0]}", *hints.values()])
    return f"unknown {noun}s " + ", ".join(f"{name} ({hints[name]})" if name in hints else name for name in names)

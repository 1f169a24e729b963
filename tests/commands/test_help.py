"""--help is quick, short, and true to the parsers, and docs/flags.md is up to date."""

import re
import runpy
import shlex
import sys

import pytest
from release import interface
from support.clips import ROOT
from support.runs import run

from open_r1_video import short_help
from open_r1_video.__main__ import COMMANDS, EXAMPLE, dispatch

PACKAGE = ROOT / "src/open_r1_video"
COMMAND_FILES = [name.replace("-", "_") for name in COMMANDS]
PAGES = list(short_help.pages())


@pytest.fixture
def page(capsys):
    def page(command):
        with pytest.raises(SystemExit, match="0"):
            dispatch([*command.split(), "--help"])
        return capsys.readouterr().out

    return page


def examples(text):
    lines = text.replace("\\\n", " ").splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith("  open-r1-video ")]


def test_every_command_has_a_page():
    subcommands = interface.parser_of("drive")._actions[1].choices
    assert set(PAGES) == {*COMMANDS, *(f"drive {name}" for name in subcommands)}


@pytest.mark.parametrize("command", PAGES)
def test_a_page_starts_with_an_example_and_fits_two_screens(command, page):
    lines = page(command).splitlines()
    assert lines[0] in ("Example:", "Examples:")
    assert lines[1].startswith(f"  open-r1-video {command} ")
    assert (len(lines) <= 70, max(map(len, lines)) <= 100) == (True, True)


@pytest.mark.parametrize("command", [name for name in PAGES if name != "drive"])
def test_a_page_read_from_the_source_has_the_parsers_defaults_and_descriptions(command, page):
    text, parser = page(command), interface.parser_of(command)
    assert set(re.findall(r"--\w+", text)) - {"--help_all"} <= parser._option_string_actions.keys()
    listed = re.findall(r"^  --(\w+) (\S*) +(.*(?:\n {10}.*)*)", text, re.M)
    assert len({name for name, _, _ in listed}) == len(listed) > 0
    for name, default, description in listed:
        action = parser.flags[name]
        assert " ".join(description.split()) == action.help.partition(" (default: ")[0]
        real = interface.flag_default(command, action)
        assert default == str(real).lower() or (not default and not isinstance(real, int | float))


def test_the_reference_of_flags_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/write_flags.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"](), "run python scripts/write_flags.py"


def test_the_examples_parse(page):
    parsers = {}
    for words in examples(EXAMPLE + "".join(map(page, PAGES))):
        command = " ".join(words[: 1 + (words[0] == "drive")])
        parser = parsers[command] = parsers.get(command) or interface.parser_of(command)
        _, rest = parser.parse_known_args(words[len(command.split()) :])
        assert [word for word in rest if word.startswith("-") or command not in ("ask", "export", "check-data")] == []


@pytest.mark.parametrize(
    "start",
    [
        ["-m", "open_r1_video", "evaluate"],
        ["-m", "open_r1_video.sdpo", "--dry_run_gpus=2"],
        *([PACKAGE / f"{name}.py"] for name in COMMAND_FILES),
    ],
    ids=lambda start: str(start[-1]).rpartition("/")[2],
)
def test_the_help_waits_for_no_heavy_import(start):
    result = run([sys.executable, "-X", "importtime", *start, "--help"])
    assert result.stdout.startswith("Example")
    assert not re.search(r"\| +(torch|transformers|numpy|pyarrow)$", result.stderr, re.M)


@pytest.mark.parametrize("name", [name for name in COMMAND_FILES if name != "drive"])
def test_a_command_that_is_run_by_path_lists_every_flag(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help_all"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(PACKAGE / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith("usage:")

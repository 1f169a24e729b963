"""The short help of help.yaml is quick, short, and true to the parsers."""

import re
import runpy
import shlex
import sys

import pytest
from release import interface
from support.clips import ROOT
from support.runs import run

from open_r1_video.__main__ import COMMANDS, EXAMPLE, dispatch
from open_r1_video.config_files import read_yaml

PACKAGE = ROOT / "src/open_r1_video"
COMMAND_FILES = [name.replace("-", "_") for name in COMMANDS]
PAGES = [name for name in read_yaml(PACKAGE / "help.yaml") if name != "shared"]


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
    assert (len(lines) <= 60, max(map(len, lines)) <= 90) == (True, True)


@pytest.mark.parametrize("command", [name for name in PAGES if name != "drive"])
def test_a_page_has_real_flags_and_their_defaults(command, page):
    text, real = page(command), interface.flags_of(command)
    assert set(re.findall(r"--\w+", text)) - {"--help_all"} <= real.keys()
    listed = re.findall(r"^  (--\w+) (\S+)", text, re.M)
    assert len(dict(listed)) == len(listed) > 0
    defaults = {flag: value for flag, value in listed if not value.isupper()}
    assert defaults == {flag: str(real[flag]["default"]).lower() for flag in defaults}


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

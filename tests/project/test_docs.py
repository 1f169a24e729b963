"""The manual's commands, examples, flags and links."""

import argparse
import dataclasses
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from support.clips import ROOT, r2_row, write_rows
from support.driving import scene_row
from support.runs import metrics, rollouts, run, scripted_replies, train
from support.trained import with_settings
from transformers import TrainingArguments

from open_r1_video import ask, cli
from open_r1_video.checkpoint import resuming
from open_r1_video.engine import command as training
from open_r1_video.errors import UserError

PAGES = {
    str(file.relative_to(ROOT)): file.read_text() for file in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
COMMAND = re.compile(
    r"(\w+=\S+ )*(bash scripts/|(\.venv/bin/)?python |open-r1-video |sbatch .*(slurm|scripts)/|deepspeed )"
)
# The scripts run for real, down to the Python that they would start. These stand-ins print its words, a call a line.
SHELL = r"""
python() { printf '%s\t' "$@"; echo; }
deepspeed() { python "$@"; }
open-r1-video() { python src/open_r1_video/__main__.py "$@"; }
sbatch() {
    until [[ $1 == *.sbatch || $1 == --wrap ]]; do shift || exit; done
    if [[ $1 == --wrap ]]; then eval "$2"; else bash "$@"; fi
}
export -f python
MODEL=model
"""
STAND_INS = {
    "scripts/setup.sh": "",
    "scripts/launch.sh": 'python "src/open_r1_video/$1.py" "${@:2}"',
    ".venv/bin/python": '#!/usr/bin/env bash\npython "$@"',
}


def blocks(page, language):
    return [code for kind, code in FENCE.findall(PAGES[page]) if kind == language]


def commands():
    lines = [file.read_text().partition("\n")[0].lstrip("# ") for file in ROOT.glob("recipes/*.yaml")]
    for page, text in PAGES.items():
        lines += [line for code in blocks(page, "bash") for line in code.replace("\\\n", " ").splitlines()]
        lines += re.findall(r"`([^`]+)`", FENCE.sub("", text))
    found = {" ".join(line.partition("  #")[0].split()) for line in lines}
    return sorted(line for line in found if COMMAND.match(line) and not re.search(r"/(test|setup|gpu_check)\.sh", line))


class Parsed(BaseException):
    """Ends a command once it has its settings."""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("scripts", "slurm", "recipes", "ds_configs"):
        shutil.copytree(ROOT / name, folder / name)
    (folder / ".venv/bin").mkdir(parents=True)
    for name, text in STAND_INS.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder


@pytest.fixture
def parse(checkout, monkeypatch):
    def stop_after(owner, name):
        real = getattr(owner, name)

        def stopping(*arguments):
            found = real(*arguments)
            if name == "parse_args" and sys._getframe(1).f_code.co_filename.endswith("drive.py"):  # its subcommand
                return found
            if sys._getframe(1).f_globals["__name__"].endswith("given_settings"):  # flags first, and then the file
                return found
            raise Parsed

        monkeypatch.setattr(owner, name, stopping)

    def parse(command):
        calls = [
            line.split("\t")[:-1] for line in run(["bash", "-c", SHELL + command], cwd=checkout).stdout.splitlines()
        ]
        assert calls
        for script, *words in calls:
            file = ROOT / script
            if not words and "argparse" not in file.read_text():
                continue
            monkeypatch.setattr(sys, "argv", [script, *words])
            monkeypatch.setattr(sys, "path", list(sys.path))
            with pytest.raises(Parsed):
                runpy.run_path(str(file), run_name="__main__")

    for name in ("parse_settings", "parse_arguments"):
        stop_after(cli, name)
    stop_after(training, "given_settings")
    monkeypatch.setattr(resuming, "named_checkpoint", lambda requested: None)
    stop_after(argparse.ArgumentParser, "parse_args")
    monkeypatch.setattr(cli, "run", lambda command: command())
    monkeypatch.chdir(checkout)
    return parse


@pytest.mark.parametrize("command", [each for each in commands() if "--help" not in each])
def test_a_documented_command_parses(command, parse):
    parse(command)


@pytest.mark.parametrize(
    "start", ["sbatch --nodes 2 slurm/sdpo_2b.sbatch", "bash scripts/demo.sh", "open-r1-video sft"]
)
def test_a_wrong_command_would_be_noticed(start, parse):
    with pytest.raises(UserError, match="did you mean --eval_ratio"):
        parse(f"{start} --eval_ration 0.1")


def test_every_flag_that_the_manual_names_exists():
    known = {*re.findall(r"^\| `--(\w+)", PAGES["docs/flags.md"], re.M), "config"}
    known |= {each.name for each in dataclasses.fields(TrainingArguments)}
    for file in (*ROOT.glob("src/**/*.py"), *ROOT.glob("benchmarks/*.py")):
        known.update(re.findall(r'add(?:_argument\(\s*"--|\(")(\w+)', file.read_text()))
    known |= {"help", "help_all", "quick", "all", "signal", "train", "validation", "test"}  # no parser adds these
    known.add("extra")  # pip's --extra-index-url
    assert {flag for text in PAGES.values() for flag in re.findall(r"`--(\w+)", text)} - known == set()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        file = (ROOT / page).parent / path if path else ROOT / page
        assert file.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_chinese_page_has_the_readmes_steps():
    def steps(page):
        return [line.partition("#")[0].strip() for code in blocks(page, "bash") for line in code.splitlines()]

    assert steps("README.zh.md") == steps("README.md")


def test_each_python_example_has_a_test_below():
    counts = {page: len(blocks(page, "python")) for page in PAGES if blocks(page, "python")}
    assert counts == {"docs/driving.md": 1, "docs/extending.md": 5}


def test_the_trainers_example(tiny, media, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("Qwen").mkdir()
    Path("Qwen/Qwen3-VL-2B-Thinking").symlink_to(tiny("qwen3_thinking"))
    Path("videos").symlink_to(media)
    exec(blocks("docs/extending.md", "python")[0], {"rows": [r2_row(0), r2_row(1)]})
    assert metrics("output/sdpo")[0]["loss"] > 0
    assert Path("output/sdpo/model.safetensors").exists()


@pytest.mark.slow
def test_the_feedback_example(tiny, media, tmp_path):
    (tmp_path / "checks.py").write_text(blocks("docs/extending.md", "python")[4])
    train(tiny(), [r2_row(0)], media, tmp_path / "run", feedback_func=f"{tmp_path}/checks.py:explain")
    assert "never gave an answer" in rollouts(tmp_path / "run")[0]["teacher_prompt"]


def test_the_reward_example(tiny, media, tmp_path):
    (tmp_path / "mine.py").write_text(blocks("docs/extending.md", "python")[2])
    train(tiny(), [r2_row(0)], media, tmp_path / "run", method="grpo", reward_funcs=[f"{tmp_path}/mine.py:brevity"])
    assert metrics(tmp_path / "run")[0]["rewards/brevity"] < 0


def test_the_score_example(tiny, media, tmp_path):
    (tmp_path / "checks.py").write_text(blocks("docs/extending.md", "python")[3])
    row = {"video": "short.mp4", "question": "Describe it.", "keywords": ["cat", "mat"]}
    settings = {"score_func": f"{tmp_path}/checks.py:keywords", "num_generations": 2, "sibling_context": "missing"}
    with scripted_replies(["A cat on a mat<|im_end|>", "A cat<|im_end|>"]):
        train(tiny(), [row], media, tmp_path / "run", **settings)
    assert metrics(tmp_path / "run")[0]["rollout_keyword_recall"] == 0.75
    assert "A cat on a mat" in rollouts(tmp_path / "run")[1]["teacher_prompt"]


def test_the_asking_example(tiny, media, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("output").mkdir()
    with_settings(tiny(), "output/sdpo")
    shutil.copy(media / "short.mp4", "clip.mp4")
    capsys.readouterr()
    exec(blocks("docs/extending.md", "python")[1], {})
    printed = capsys.readouterr().out
    ask.main(["output/sdpo", "clip.mp4", "What happens?"])
    assert capsys.readouterr().out == printed != "\n"


def test_the_driving_example(tiny, media, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(tiny(), [scene_row(0)], media, "output/drive", method="drive").save_model()
    write_rows(Path("new.jsonl"), [{"image": str(media / "still.png"), "speed": 5, "command": 4}])
    exec(blocks("docs/driving.md", "python")[0], names := {})
    assert (len(names["route"]), len(names["waypoints"])) == (20, 10)

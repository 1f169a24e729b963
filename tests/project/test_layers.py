"""Imports point one way, as docs/extending.md lists the packages, and each layer keeps to its job."""

import ast
import graphlib
import re
import sys

import pytest
from support.clips import ROOT
from support.runs import run
from transformers import Trainer

from open_r1_video.driving.trainer import DrivingTrainer
from open_r1_video.engine.trainer import VideoTrainer
from open_r1_video.trainer import GRPOTrainer, SDPOTrainer, SFTTrainer

PACKAGE = ROOT / "src/open_r1_video"
MODULES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
    if file != PACKAGE / "__init__.py"
}


def imported(module):
    """Full names, also from inside functions."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name.removeprefix("open_r1_video.") in MODULES else node.module


GRAPH = {
    module: {name.removeprefix("open_r1_video.") for name in imported(module) if name.startswith("open_r1_video.")}
    for module in MODULES
}


def depth(module):
    table = re.search(r"^\| In `src/.*?\n\n", (ROOT / "docs/extending.md").read_text(), re.M | re.S)[0].splitlines()
    own = [at for at, row in enumerate(table) if f"`{module.replace('.', '/')}.py`" in row.partition(" | ")[0]]
    [row] = own or [at for at, row in enumerate(table) if re.search(rf"`{module.partition('.')[0]}(/|\.py)`", row)]
    return row


def test_imports_point_down_the_manuals_table():
    assert [(module, other) for module in GRAPH for other in GRAPH[module] if depth(other) < depth(module)] == []


def test_imports_form_no_cycle():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == set(MODULES)


@pytest.mark.parametrize("package", ["settings", "tasks", "rewards"])
def test_plain_packages_import_neither_torch_nor_transformers(package):
    modules = [f"open_r1_video.{name}" for name in MODULES if name.partition(".")[0] == package]
    code = f"import sys, {', '.join(modules)}; print(sorted({{'torch', 'transformers'}} & sys.modules.keys()))"
    assert run([sys.executable, "-c", code]).stdout == "[]\n"


def test_nothing_below_the_engine_takes_training_arguments():
    below = [module for module in MODULES if depth(module) >= depth("runs") and module != "flags"]  # it sorts the help
    assert [module for module in below if re.search("TrainingArguments|RunConfig", MODULES[module].read_text())] == []


def test_one_class_extends_trainer_and_the_methods_extend_it_directly():
    assert [kind for kind in Trainer.__subclasses__() if kind.__module__.startswith("open_r1_video")] == [VideoTrainer]
    assert {kind.__bases__ for kind in (SDPOTrainer, GRPOTrainer, SFTTrainer, DrivingTrainer)} == {(VideoTrainer,)}
    assert not re.search("SDPO|GRPO|SFT|[Dd]riving", MODULES["engine.trainer"].read_text())

"""Imports point one way, as docs/code.md lists the packages."""

import ast
import graphlib
import re

from support.clips import ROOT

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
    table = (ROOT / "docs/code.md").read_text().split("\n\n")[2].splitlines()[2:]
    [row] = [at for at, row in enumerate(table) if re.search(rf"`{module.partition('.')[0]}(/|\.py)`", row)]
    return row


def test_imports_point_down_the_manuals_table():
    assert [(module, other) for module in GRAPH for other in GRAPH[module] if depth(other) < depth(module)] == []


def test_imports_form_no_cycle():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == set(MODULES)

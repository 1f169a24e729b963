"""Write docs/flags.md from the fields of each command's settings. Run it after you change a field."""

import dataclasses
import pkgutil
from pathlib import Path

from open_r1_video import short_help
from open_r1_video.flags import declared_in, default_of

PAGE = Path(__file__).resolve().parents[1] / "docs/flags.md"
INTRODUCTION = """\
# Flags

<!-- Written by scripts/write_flags.py. Change the fields, and run it again. -->

Each flag is also a key of [`--config`](running.md#settings), except in `report` and the demos. Where a flag is listed
twice for a command, the entry in the command's own section applies. The training commands also take the flags of
`transformers.TrainingArguments`, which `--help_all` lists. `drive train` refuses or ignores the flags for video and for
sampled replies.
"""
# The page's sections in order, with the modules whose settings each lists. Any other module gets one of its own.
SECTIONS = {
    "Data": ["settings.data"],
    "Prompts and frames": ["settings.prompts"],
    "Training": ["settings.model", "settings.run", "engine.arguments"],
    "The teacher": ["settings.context", "settings.distillation"],
    "Grading": ["settings.grading"],
    "Decoding outside training": ["settings.decoding"],
    "vLLM": ["settings.vllm"],
    "sdpo": ["trainer.sdpo_trainer"],
    "grpo": ["settings.rewards", "trainer.grpo_trainer"],
    "sft": ["trainer.sft_trainer"],
    "evaluate": ["evaluation.config"],
    "ask and export": ["settings.inference"],
    "check-data": ["check_data"],
    "report, preflight and demo": ["report", "preflight", "demo"],
    "drive": ["driving.data", "driving.design", "driving.config", "driving.checking", "driving.simulation.demo"],
    "Flags of self_eval": ["settings.self_eval", "evaluation.self_eval_flags"],
}


def commands_by_class() -> dict[type, list[str]]:
    """Each class that declares flags, and the commands that take them."""
    found: dict[type, list[str]] = {}
    for command, page in short_help.pages().items():
        if "settings" in page:
            kind = pkgutil.resolve_name(f"open_r1_video.{page['settings']}")
            for each in filter(None, [kind, getattr(kind, "other_flags", None)]):
                for owner in dict.fromkeys(declared_in(each, field.name) for field in dataclasses.fields(each)):
                    found.setdefault(owner, []).append(command)
    return {owner: commands for owner, commands in found.items() if owner.__name__ != "TrainingArguments"}


def row(field: dataclasses.Field) -> str:
    default = default_of(field)
    if default in (None, ""):
        shown = ""
    elif field.name.endswith("num_workers"):
        shown = "by the number of cores"
    elif isinstance(default, list):
        shown = ", ".join(f"`{each}`" for each in default)
    else:
        shown = f"`{str(default).lower() if isinstance(default, bool) else default}`".replace("\n", "\\n")
    text = field.metadata["help"].replace("<", "&lt;").replace("|", "\\|")
    return f"| `--{field.name}` | {shown} | {text} |"


def render() -> str:
    titles = {module: title for title, modules in SECTIONS.items() for module in modules}
    sections: dict[str, dict[str, list[str]]] = {title: {} for title in SECTIONS}
    for owner, commands in commands_by_class().items():
        module = owner.__module__.removeprefix("open_r1_video.")
        tables = sections.setdefault(titles.get(module, module), {})
        rows = tables.setdefault(", ".join(f"`{command}`" for command in commands), [])
        rows += [row(field) for field in dataclasses.fields(owner) if declared_in(owner, field.name) is owner]
    lines = [INTRODUCTION]
    for title, tables in sections.items():
        lines += [f"## {title}", ""]
        for commands, rows in tables.items():
            lines += [f"For {commands}:", "", "| Flag | Default | |", "|---|---|---|", *rows, ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")

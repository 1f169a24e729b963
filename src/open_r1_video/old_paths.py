"""Import paths of earlier releases, for programs and pickles that use them. Nothing in the package does."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGE = "open_r1_video."

# A module that moved whole. Both paths give the same object, so patching either takes effect.
MOVED = {
    "data.archives": "data.download.archives",
    "data.checking": "data.media.checking",
    "data.choices": "tasks.choice",
    "data.decoder": "data.media.decoder",
    "data.fields": "data.formats.fields",
    "data.files": "data.formats.files",
    "data.forms": "data.formats.forms",
    "data.frame_cache": "data.media.frame_cache",
    "data.hub_files": "data.download.hub_files",
    "data.locator": "data.media.locator",
    "data.nextqa": "data.formats.nextqa",
    "data.options": "data.formats.options",
    "data.pictures": "data.media.pictures",
    "data.rows": "data.formats.rows",
    "data.tables": "data.formats.tables",
    "data.timestamps": "tasks.timestamps",
    "data.urls": "data.media.urls",
    "data.video": "data.media.video",
    "data.visuals": "data.media.visuals",
    "models.answering": "generation.answering",
    "models.cache": "generation.cache",
    "models.graphs": "generation.graphs",
    "models.prefix": "generation.prefix",
    "models.rollout": "generation.sampler",
    "models.sampling": "generation.sampling",
    "trainer.base": "engine.trainer",
    "trainer.checkpoints": "engine.checkpoints",
    "trainer.command": "engine.command",
    "trainer.divergences": "losses.divergences",
    "trainer.dry_run": "engine.dry_run",
    "trainer.evaluation": "engine.evaluation",
    "trainer.failures": "engine.failures",
    "trainer.health": "runs.health",
    "trainer.loader": "engine.loader",
    "trainer.memory": "engine.memory",
    "trainer.model_setup": "engine.model_setup",
    "trainer.policy_loss": "losses.policy",
    "trainer.preemption": "engine.preemption",
    "trainer.progress": "runs.progress",
    "trainer.recompute": "engine.recompute",
    "trainer.replica": "engine.replica",
    "trainer.run_data": "engine.run_data",
    "trainer.saving": "engine.saving",
    "trainer.step_log": "runs.step_log",
    "trainer.swanlab_log": "runs.swanlab_log",
    "trainer.zero": "engine.zero",
}
# A module that was split up, or whose names changed: where they are now, as for `forward_names`.
SPLIT: dict[str, tuple[str, ...]] = {
    "data.grading": ("tasks.grading", "tasks.number", "tasks.replies"),
    "evaluation.views": (
        "views=evaluation.conditions:conditions",
        "EVERYTHING=evaluation.conditions:ALL_SECTIONS",
        "evaluation.conditions",
    ),
    "models.examples": ("ExampleBuilder=teacher.prompts:TeacherExampleBuilder", "models.example_builder"),
    "trainer.chunked_loss": ("losses.chunked", "losses.terms"),
    "trainer.config": ("engine.arguments",),
    "trainer.distillation": ("teacher.teacher",),
    "trainer.method_configs": ("trainer", "settings.distillation"),
    "trainer.rollout_log": ("ALTERNATIVES=runs.rollout_results:TOP_TOKENS", "runs.rollout_results"),
    "trainer.rollouts": ("generation.rollout",),
    "trainer.scoring": ("Scores=engine.rewards:RewardValues", "engine.rewards"),
    "trainer.teachers": ("TeacherWeights=engine.weight_copy:WeightCopy",),
}


def forward_names(*places: str) -> Callable[[str], object]:
    """A module's `__getattr__`. Each place is a module to look in, or `old_name=module:new_name`."""

    def find(name: str) -> object:
        for place in () if name.startswith("__") else places:
            old_name, _, target = place.rpartition("=")
            if old_name in ("", name):
                module_name, _, new_name = target.partition(":")
                module = importlib.import_module(_PACKAGE + module_name)
                if hasattr(module, new_name or name):
                    return getattr(module, new_name or name)
        raise AttributeError(name)

    return find


class _Importer(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        short = name.removeprefix(_PACKAGE)
        return ModuleSpec(name, self) if short != name and (short in MOVED or short in SPLIT) else None

    def exec_module(self, module: ModuleType) -> None:
        short = module.__name__.removeprefix(_PACKAGE)
        if short in MOVED:
            sys.modules[module.__name__] = importlib.import_module(_PACKAGE + MOVED[short])
        else:
            vars(module)["__getattr__"] = forward_names(*SPLIT[short])


def install() -> None:
    sys.meta_path.insert(0, _Importer())

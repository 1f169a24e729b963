"""Qwen3.5 and mixtures of experts on two ranks, against one process."""

import functools
import shutil

import pytest
import torch
from support.bench import Bench
from support.ranks import engine, launch, run_case, uneven_rows, unevenly_shared_rows
from support.runs import assert_same_weights, largest_change, metrics, rollouts, saved_weights
from support.tiny import WITH_EXPERTS
from transformers import AutoModelForImageTextToText

from open_r1_video.models.hidden import recording_routers
from open_r1_video.models.layout import save_whole

ROUTED = {"router_aux_loss_coef": 0.1}
GRPO = {"method": "grpo", "num_generations": 3, "reward_funcs": ["support.rewards:low_ids"]}
CASES = [
    ("zero3", "qwen3_5_moe", {"teacher": "ema", "freeze_vision": False, **ROUTED}),
    ("zero2", "qwen3_moe", {"use_peft": True}),
]
MORE_CASES = [
    ("zero3", "qwen3_5", {**GRPO, "use_peft": True}),
    ("zero3", "qwen3_5", {"method": "sft", "gradient_checkpointing": False}),
    ("zero3", "qwen3_moe", {"teacher": "frozen", "recompute_layers": "1", **ROUTED}),
    ("zero3", "qwen3_5_moe", {"use_peft": True, **ROUTED}),
    ("zero2", "qwen3_5", {"teacher": "ema"}),
    ("zero2", "qwen3_5_moe", {**GRPO, **ROUTED}),
    ("ddp", "qwen3_moe", {"method": "sft", **ROUTED}),
]
SHARING = [
    ("zero3", "qwen3_5_moe", {"freeze_vision": False, **ROUTED}),
    ("zero2", "qwen3_5", {"method": "sft"}),
]
MORE_SHARING = [
    ("zero3", "qwen3", {"use_peft": True, "teacher": "ema", "recompute_layers": "1"}),
    ("zero3", "qwen3_5", {"method": "sft", "gradient_checkpointing": False}),
    ("zero3", "qwen3_5", {**GRPO, "use_peft": True}),
    ("zero2", "qwen3_moe", {**GRPO, "freeze_vision": False, **ROUTED}),
]


@pytest.fixture(scope="module")
def checkpoint(tiny, tmp_path_factory):
    """A tiny model whose first router keeps text away from half of the experts."""

    @functools.cache
    def make(family):
        if family not in WITH_EXPERTS:
            return tiny(family)
        folder = shutil.copytree(tiny(family), tmp_path_factory.mktemp(family), dirs_exist_ok=True)
        model = AutoModelForImageTextToText.from_pretrained(folder)
        model.get_input_embeddings().weight.data[:, 0] = 3
        model.model.language_model.layers[0].mlp.gate.weight.data[:8, 0] = -2
        save_whole(model, folder)
        return str(folder)

    return make


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_the_rank_with_only_text_leaves_experts_idle_that_the_other_uses(checkpoint, media, tmp_path, family):
    """What the next test relies on. In its last step, one rank has no rows at all."""
    bench, used = Bench(checkpoint(family), uneven_rows()[:4], media, tmp_path), []
    for rows in ([0, 2], [1, 3]):
        with recording_routers(bench.model, bench.family) as logits:
            for row in rows:
                bench.states([row], [[5]])
        used.append(set(torch.cat(logits[::2]).topk(2).indices.flatten().tolist()))
    assert len(used[0] - used[1]) >= 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "chosen", [CASES, pytest.param(MORE_CASES, marks=pytest.mark.exhaustive)], ids=["main", "more"]
)
def test_two_ranks_that_stop_and_resume_give_one_processs_result(checkpoint, media, tmp_path, chosen):
    broken = {"save_strategy": "steps", "save_steps": 1, "stop_at": 1}
    check_against_one_process(checkpoint, tmp_path, chosen, broken, media=media, per_device_train_batch_size=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "chosen", [SHARING, pytest.param(MORE_SHARING, marks=pytest.mark.exhaustive)], ids=["main", "more"]
)
def test_two_ranks_that_share_unlike_prefixes_give_one_processs_result(checkpoint, media, tmp_path, chosen):
    settings = {"media": media, "rows": unevenly_shared_rows(), "per_device_train_batch_size": 2}
    for output, case in check_against_one_process(checkpoint, tmp_path, chosen, {}, **settings).items():
        assert (output / "shared-on-0").exists()
        assert (output / "shared-on-1").exists() == ("num_generations" in case)


def check_against_one_process(checkpoint, tmp_path, chosen, broken, **common):
    common["learning_rate"] = 0.02
    cases = {
        tmp_path / f"{at}-{name}-{family}": {"model": checkpoint(family), "deepspeed": engine(name), **common, **own}
        for at, (name, family, own) in enumerate(chosen)
    }
    launch({output: case | broken for output, case in cases.items()})
    for output, case in cases.items():
        alone = f"{output}-alone"
        run_case(alone, **case | {"deepspeed": None})
        assert largest_change(saved_weights(alone), saved_weights(case["model"])) > 3e-5
        assert_same_weights(saved_weights(output), saved_weights(alone), 1e-6)
        replies = [[line["completion_ids"] for line in rollouts(folder)] for folder in (output, alone)]
        assert replies[0] == replies[1]
        for name in ("loss", "grad_norm", "router_loss", "router_imbalance"):
            values = [[line.get(name, 0) for line in metrics(folder)] for folder in (output, alone)]
            assert values[0] == pytest.approx(values[1], rel=1e-3, abs=1e-6), name
        AutoModelForImageTextToText.from_pretrained(output)
    return cases

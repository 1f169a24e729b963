"""Mixtures of experts: decoding, the router's loss and LoRA."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import replay, three_pass
from support.clips import r2_row, unlike_rows
from support.runs import assert_same_weights, largest_change, make_trainer, metrics, rollouts, train, weights
from support.tiny import WITH_EXPERTS
from transformers import AutoModelForImageTextToText
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import load_balancing_loss_func

from open_r1_video.errors import UserError
from open_r1_video.losses.routing import balance
from open_r1_video.models.experts import experts_without_waiting


@pytest.mark.parametrize("rows", [1, 2, 3, 20])  # up to 2 the chosen experts are copied, and then all run
@torch.no_grad()
def test_decoding_gives_the_plain_loops_result_and_reads_nothing_back(tiny, rows):
    model = AutoModelForImageTextToText.from_pretrained(tiny("qwen3_moe"), experts_implementation="eager")
    block = model.model.language_model.layers[0].mlp
    hidden = torch.randn(rows, 32, generator=torch.Generator().manual_seed(0))
    _, shares, chosen = block.gate(hidden)
    with replay.Recorder():
        fast = experts_without_waiting(block.experts, hidden, chosen, shares)
    torch.testing.assert_close(fast, block.experts(hidden, chosen, shares))


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.integers(1, 3), st.integers(1, 4), st.integers(0, 99))
def test_a_rows_router_loss_is_transformers_own_for_that_row_alone(lengths, layers, chosen, seed):
    logits = torch.randn(layers, len(lengths), max(lengths), 4, generator=torch.Generator().manual_seed(seed))
    rows = [row * max(lengths) + torch.arange(length) for row, length in enumerate(lengths)]
    loss, imbalance = balance(list(logits.flatten(1, 2)), rows, chosen)
    plain = [load_balancing_loss_func(tuple(logits[:, row, :end]), 4, chosen) for row, end in enumerate(lengths)]
    torch.testing.assert_close(loss, torch.stack(plain))
    assert ((imbalance > 1 - 1e-5) & (imbalance < 4 / chosen + 1e-5)).all()


def test_the_imbalance_runs_from_one_to_all_tokens_on_the_same_experts():
    even, lopsided = torch.eye(4), torch.eye(4)[[0, 0, 0, 0]]
    assert balance([torch.cat([even, lopsided])], torch.arange(8).split(4), 1).imbalance.tolist() == [1, 4]


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_the_update_with_a_router_loss_equals_plain_transformers(tiny, media, tmp_path, family):
    settings = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "log_rollouts": 6}
    trainer = train(tiny(family), unlike_rows(), media, tmp_path, router_aux_loss_coef=0.5, **settings)
    model = AutoModelForImageTextToText.from_pretrained(tiny(family), experts_implementation="eager")
    model.model.visual.requires_grad_(False)
    examples = [trainer.builder(sample) for sample in trainer.train_dataset.samples]
    divergence, _ = three_pass.step(model, model, trainer.processing_class, examples, trainer.args, 0)
    said, losses, counts = {line["id"]: line["completion_ids"] for line in rollouts(tmp_path)}, [], []
    for example in examples:
        inputs = three_pass.processor_inputs(trainer.processing_class, example.student.turns, example.pixels)
        ids = said[example.origin.id]
        losses.append(model(**three_pass.extended(inputs, ids[:-1]), output_router_logits=True).aux_loss)
        counts.append(len(ids))
    router = (torch.stack(losses) * torch.tensor(counts)).sum() / sum(counts)
    (0.5 * router).backward()
    torch.optim.SGD(model.parameters(), trainer.args.learning_rate).step()
    [line] = metrics(tmp_path)
    assert line["loss"] == pytest.approx(divergence + 0.5 * router.item(), rel=1e-4)
    assert line["router_loss"] == pytest.approx(torch.stack(losses).mean().item(), rel=1e-4)
    assert_same_weights(weights(trainer.model), weights(model), 1e-5)


@pytest.mark.parametrize("reduction", ["token", "sequence"])
def test_grpo_weighs_the_router_loss_as_it_weighs_its_own(tiny, media, tmp_path, reduction):
    # Equal rewards give no advantage, which leaves the router's loss alone.
    settings = {"reward_funcs": [lambda completions, **_: [1.0] * len(completions)], "num_generations": 2, "beta": 0}
    settings.update(method="grpo", router_aux_loss_coef=0.1, loss_reduction=reduction)
    train(tiny("qwen3_moe"), [r2_row(0)], media, tmp_path, **settings)
    [line] = metrics(tmp_path)
    assert line["loss"] == pytest.approx(0.1 * line["router_loss"], rel=1e-5 if reduction == "sequence" else 0.05)


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_lora_leaves_experts_and_routers_alone_and_the_balance_is_logged(tiny, media, tmp_path, capsys, family):
    trainer = train(tiny(family), [r2_row(0)], media, tmp_path, use_peft=True)
    trained = [name for name, weight in trainer.model.named_parameters() if weight.requires_grad]
    assert any("q_proj" in name for name in trained)
    assert not any(".mlp." in name for name in trained)
    assert "LoRA leaves the experts and their routers as they are" in capsys.readouterr().err
    assert 1 < metrics(tmp_path)[0]["router_imbalance"] <= 8


@pytest.mark.parametrize("targets", ["all-linear", "down_proj"])
def test_lora_adapts_the_shared_expert_when_asked(tiny, media, tmp_path, capsys, targets):
    trainer = train(tiny("qwen3_5_moe"), [r2_row(0)], media, tmp_path, use_peft=True, lora_target_modules=[targets])
    trainer.save_model()
    before, after = (weights(AutoModelForImageTextToText.from_pretrained(at)) for at in (tiny("qwen3_5_moe"), tmp_path))
    changed = [name for name in before if largest_change({name: before[name]}, after)]
    assert any("shared_expert.down_proj" in name for name in changed)
    assert not any(".experts." in name or ".gate." in name for name in changed)
    assert "LoRA leaves the routed experts" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen3", {"router_aux_loss_coef": 0.01}, "is for a model with experts"),
        ("qwen3_moe", {"router_aux_loss_coef": -1}, "at least 0"),
        ("qwen3_moe", {"use_peft": True, "lora_target_modules": ["down_proj"]}, "matches no layer that can train"),
        (
            "qwen3_moe",
            {"router_aux_loss_coef": 0.01, "activation_checkpointing_kwargs": {"use_reentrant": True}},
            "gets no gradient",
        ),
    ],
)
def test_a_setting_that_could_not_take_effect_is_refused(tiny, media, tmp_path, family, settings, message):
    with pytest.raises(UserError, match=message):
        make_trainer(tiny(family), [r2_row(0)], media, tmp_path, **settings)

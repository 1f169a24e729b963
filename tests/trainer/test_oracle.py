"""The fast step against the three-pass oracle, in fp32."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import three_pass
from support.clips import rows_about_few_videos, unlike_rows
from support.runs import assert_same_weights, largest_change, make_trainer, metrics, rollouts, train, weights
from support.tiny import ALL_FAMILIES
from transformers import AutoModelForImageTextToText, TrainerCallback

from open_r1_video.settings.distillation import DIVERGENCES, METHODS


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.steps.append({name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None})


def load(folder, lora):
    model = AutoModelForImageTextToText.from_pretrained(folder)
    if not lora:
        return model
    torch.manual_seed(1)
    # Not the usual zero start, under which the adapter would change nothing in the first step.
    return get_peft_model(
        model, LoraConfig(r=2, target_modules=["q_proj", "down_proj", "qkv"], init_lora_weights=False)
    )


def check_against_oracle(folder, media, output, steps=1, lora=False, rows=None, **settings):
    gradients = Gradients()
    settings = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "log_rollouts": 6, **settings}
    trainer = make_trainer(
        load(folder, lora),
        rows or unlike_rows(),
        media,
        output,
        extras={"callbacks": [gradients]},
        include_temporal_video=True,
        max_steps=steps,
        **settings,
    )
    trainer.train()

    args, student = trainer.args, load(folder, lora)
    for name, parameter in student.named_parameters():
        if args.freeze_vision and any(
            part in name for part in ("visual", "vision_model", "connector", "vision_tower", "projector")
        ):
            parameter.requires_grad_(False)
    teacher = student if args.teacher == "live" else copy.deepcopy(student)
    if args.teacher_model_path:
        teacher = load(args.teacher_model_path, False)
    examples = [trainer.builder(sample) for sample in trainer.train_dataset.samples]
    for step, (logged, fast) in enumerate(zip(metrics(output), gradients.steps, strict=True)):
        loss, rows = three_pass.step(student, teacher, trainer.processing_class, examples, args, step)
        assert loss > 1e-3
        assert logged["loss"] == pytest.approx(loss, rel=1e-4)
        assert logged["js_divergence"] == pytest.approx(
            torch.cat([row[1] for row in rows.values()]).mean().item(), rel=1e-4
        )
        lines = [line for line in rollouts(output) if line["step"] == step + 1]
        assert {line["id"]: line["completion_ids"] for line in lines} == {name: row[0] for name, row in rows.items()}
        assert len({len(line["completion_ids"]) for line in lines}) > 1
        for line in lines:
            assert line["token_divergence"] == pytest.approx(rows[line["id"]][1].tolist(), abs=1e-5)
        plain = {name: p.grad for name, p in student.named_parameters() if p.grad is not None}
        torch.testing.assert_close(fast, plain, atol=5e-6, rtol=1e-3)
        torch.optim.SGD(student.parameters(), args.learning_rate).step()
        student.zero_grad()
        if args.teacher == "ema":
            for slow, now in zip(teacher.parameters(), student.parameters(), strict=True):
                slow.data.lerp_(now.data, args.teacher_ema_rate)
    assert len(gradients.steps) == steps


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize(
    "family", [*(pytest.param(each, marks=pytest.mark.slow) for each in ALL_FAMILIES), "qwen3_thinking"]
)
def test_loss_and_gradients_equal_the_oracles(tiny, media, tmp_path, family, tied):
    model = AutoModelForImageTextToText.from_pretrained(tiny(family, tied))
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    check_against_oracle(tiny(family, tied), media, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_a_training_tower_with_an_ema_teacher_equals_the_oracle(tiny, media, tmp_path, family):
    check_against_oracle(tiny(family), media, tmp_path, 2, freeze_vision=False, teacher="ema", teacher_ema_rate=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("teacher", ["live", "ema", "frozen"])
def test_each_teacher_equals_the_oracle_over_several_steps(tiny, media, tmp_path, teacher, lora):
    settings = {"teacher": teacher, "teacher_ema_rate": 0.3, "temperature": 0.7, "freeze_vision": teacher == "ema"}
    check_against_oracle(tiny(tied=False), media, tmp_path, 3, lora, learning_rate=0.1, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_each_objective_equals_the_oracle(tiny, media, tmp_path, divergence, method):
    settings = {"divergence": divergence, "divergence_method": method, "jsd_beta": 0.3, "temperature": 0.8}
    settings["teacher_temperature"] = 0.5
    check_against_oracle(tiny(), media, tmp_path, divergence_clip=0.05 if method == "top_k" else None, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "smol"])
def test_a_wider_external_teacher_equals_the_oracle(tiny, media, tmp_path, family):
    teacher = tiny(family, tied=False, seed=5, width=64)
    check_against_oracle(tiny(family), media, tmp_path, 2, teacher_model_path=teacher, learning_rate=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"lora": True, "freeze_vision": False}),
        ("qwen3_5", {"teacher": "ema", "recompute_layers": "1"}),
        *(pytest.param(each, {"freeze_vision": False}, marks=pytest.mark.exhaustive) for each in ALL_FAMILIES),
    ],
    ids=str,
)
def test_rows_about_one_video_equal_the_oracle(tiny, media, tmp_path, family, settings):
    check_against_oracle(tiny(family), media, tmp_path, rows=rows_about_few_videos(), **settings)


def test_the_split_into_micro_batches_does_not_change_the_update(tiny, media, tmp_path):
    results = []
    for size, accumulation in ((6, 1), (1, 6), (4, 2)):
        settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        trainer = train(tiny(), unlike_rows(), media, tmp_path / str(size), max_completion_length=50, **settings)
        results.append(weights(trainer.model))
    assert largest_change(weights(load(tiny(), False)), results[0]) > 1e-3
    for other in results[1:]:
        assert_same_weights(other, results[0])


def test_smolvlm_tiles_of_unlike_sizes_share_one_call_of_the_tower(tiny, media, tmp_path):
    settings = {"include_temporal_video": True, "teacher_frame_max_pixels": 64 * 64}
    trainer = make_trainer(tiny("smol"), unlike_rows(), media, tmp_path, **settings)
    example = trainer.builder(trainer.train_dataset[0])
    visuals = example.teacher.visuals
    assert len({visual.size for visual in visuals}) == 2
    together = trainer.family.encode(trainer.model, visuals, example.pixels)
    alone = [trainer.family.encode(trainer.model, [visual], example.pixels)[0] for visual in visuals]
    torch.testing.assert_close(together, alone)

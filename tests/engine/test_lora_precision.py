"""A LoRA update that is far below bf16's spacing must reach rollouts, evaluation and the saved model."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from support import replay
from support.clips import r2_row
from support.runs import make_trainer, saved_weights
from transformers import AutoModelForImageTextToText

from open_r1_video.engine.weights import STUDENT
from open_r1_video.models.merging import Factors, LowRankLinear, merge, merge_adapter, round_stochastically

SMALL, LARGE = 3e-5, 3e-2  # LoRA's B after 30 steps of 2e-6, and after a long run at a high rate


def share_kept(change, update):
    """How far `change` goes along `update`."""
    return ((change * update).sum() / update.square().sum()).item()


def adapted_trainer(tiny, media, folder, size, **settings):
    with mock.patch("open_r1_video.engine.plan.supports_bf16", return_value=True):
        trainer = make_trainer(tiny(width=256), [r2_row(0)], media, folder, bf16=True, use_peft=True, **settings)
    torch.manual_seed(0)
    for name, parameter in trainer.model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=size)
    return trainer


def layers_of(trainer):
    model = trainer.model.get_base_model()
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def test_rollouts_keep_a_small_update_and_the_frozen_teacher_has_none(tiny, media, tmp_path):
    trainer = adapted_trainer(tiny, media, tmp_path, SMALL, teacher="frozen")
    name, layer = next((name, layer) for name, layer in layers_of(trainer).items() if name.endswith("up_proj"))
    inputs, update = torch.randn(4, 4096, 256).bfloat16(), layer.get_delta_weight("default")
    student, teacher = (trainer.weights.use(each).model.get_submodule(name)(inputs) for each in (STUDENT, "teacher"))
    assert share_kept(student.float() - teacher.float(), inputs.float() @ update.T) == pytest.approx(1, abs=0.1)
    base = layer.base_layer.weight
    assert share_kept((base + update).bfloat16().float() - base, update) < 0.4


def test_the_saved_model_keeps_a_small_update_and_equals_its_adapter_as_evaluated(tiny, media, tmp_path, capsys):
    trainer = adapted_trainer(tiny, media, tmp_path, SMALL)
    trainer.save_model()
    saved, layers = AutoModelForImageTextToText.from_pretrained(tmp_path), layers_of(trainer)
    assert {weight.dtype for weight in saved_weights(tmp_path).values()} == {torch.bfloat16}
    base = torch.cat([layer.base_layer.weight.flatten() for layer in layers.values()])
    update = torch.cat([layer.get_delta_weight("default").flatten() for layer in layers.values()])
    change = torch.cat([saved.get_submodule(name).weight.flatten() for name in layers]).float() - base
    assert share_kept(change, update) == pytest.approx(1, abs=0.05)
    lost = 1 - share_kept((base + update).bfloat16().float() - base, update)
    assert lost > 0.6
    assert f"would round away {lost:.0%} of it" in capsys.readouterr().err

    source = AutoModelForImageTextToText.from_pretrained(tiny(width=256), dtype=torch.bfloat16)
    evaluated = merge_adapter(PeftModel.from_pretrained(source, tmp_path / "adapter"))
    torch.testing.assert_close(evaluated.state_dict(), saved.state_dict(), atol=0, rtol=0)


def test_a_large_update_is_rounded_to_nearest_without_a_word(tiny, media, tmp_path, capsys):
    trainer = adapted_trainer(tiny, media, tmp_path, LARGE)
    trainer.save_model()
    assert "round" not in capsys.readouterr().err
    saved = AutoModelForImageTextToText.from_pretrained(tmp_path)
    for name, layer in layers_of(trainer).items():
        nearest = (layer.base_layer.weight + layer.get_delta_weight("default")).bfloat16()
        assert (saved.get_submodule(name).weight == nearest).float().mean() > 0.999


@pytest.mark.parametrize("options", [{"use_rslora": True}, {"use_dora": True}, {"lora_bias": True}], ids=str)
def test_an_adapter_from_elsewhere_merges_as_in_peft(tiny, options):
    def adapted():
        model = AutoModelForImageTextToText.from_pretrained(tiny())
        torch.manual_seed(0)
        config = LoraConfig(target_modules=["qkv"], init_lora_weights=False, **options)
        return get_peft_model(model, config)

    torch.testing.assert_close(merge_adapter(adapted()).state_dict(), adapted().merge_and_unload().state_dict())


def test_no_update_changes_no_weight():
    weight = torch.randn(8, 8).bfloat16()
    assert torch.equal(merge(weight, Factors(torch.randn(2, 8), torch.zeros(8, 2)), "layer").weight, weight)


@given(st.floats(-8, 8, width=32), st.sampled_from([torch.bfloat16, torch.float16]))
def test_stochastic_rounding_picks_a_neighbour_and_is_right_on_average(value, dtype):
    rounded = round_stochastically(torch.full((20_000,), value), dtype, seed=0)
    low, high = rounded.min(), rounded.max()
    spacing = torch.finfo(dtype).eps * max(abs(value), torch.finfo(dtype).tiny)
    assert low == high or torch.nextafter(low, high) == high
    assert abs(rounded.double().mean().item() - value) <= 0.02 * spacing


def test_the_low_rank_term_can_be_captured_and_replayed():
    torch.manual_seed(0)
    layer, inputs, outputs = LowRankLinear(torch.nn.Linear(8, 6)), torch.zeros(3, 1, 8), torch.zeros(3, 1, 6)
    layer.factors = Factors(torch.randn(2, 8), torch.randn(6, 2))
    with torch.no_grad():
        again = replay.capture(lambda: outputs.copy_(layer(inputs)))
        inputs.normal_()
        again()
        torch.testing.assert_close(outputs, inputs @ merge(layer.weight, layer.factors, "").weight.T + layer.bias)

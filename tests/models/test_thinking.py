"""Chat templates in which thinking can be switched on and off, as Qwen3.5's."""

import pytest
from support.clips import r2_row
from support.runs import make_trainer, metrics, rollouts, scripted_replies, train
from transformers import AutoProcessor

from open_r1_video import cli
from open_r1_video.data.messages import Turn
from open_r1_video.errors import UserError, notify_once
from open_r1_video.evaluation.config import EvaluateConfig
from open_r1_video.evaluation.local import LocalModel
from open_r1_video.models.example_builder import ExampleBuilder
from open_r1_video.models.loading import load_family
from open_r1_video.settings.prompts import PromptConfig
from open_r1_video.trainer import SDPOConfig

ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}
OPEN, CLOSED = "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("family", "variables", "thinks"),
    [("qwen3_5", {}, False), ("qwen3_5", ON, True), ("qwen3_5_moe", {}, True), ("qwen3_5_moe", OFF, False)],
)
def test_the_prompt_is_the_processors_and_a_mismatch_is_named(tiny, capsys, family, variables, thinks):
    notify_once.cache_clear()
    encode = ExampleBuilder(load_family(tiny(family)), PromptConfig(chat_template_kwargs=variables)).encode
    messages = [{"role": "user", "content": [{"type": "text", "text": " Why? "}]}]
    processor = AutoProcessor.from_pretrained(tiny(family))
    [expected] = processor.apply_chat_template(messages, tokenize=True, add_generation_prompt=True, **variables)
    assert encode([Turn("user", (" Why? ",))]).ids == expected
    assert encode.readable(expected).endswith(OPEN if thinks else CLOSED)
    assert (encode.opens_thought, encode.skips_thought) == (thinks, not thinks)
    assert ("has thinking off" in capsys.readouterr().err) == (not thinks)


@pytest.mark.parametrize("text", ['{"enable_thinking": true}', "{'enable_thinking': True}", "enable_thinking: true"])
def test_a_flag_and_a_config_file_give_the_same_variables(tmp_path, text):
    (tmp_path / "run.yaml").write_text("chat_template_kwargs:\n  enable_thinking: true\n")
    for kind in (SDPOConfig, EvaluateConfig):
        for argv in (["--chat_template_kwargs", text], ["--config", str(tmp_path / "run.yaml")]):
            assert PromptConfig(**cli.parse_settings(kind, argv, None)).template_variables() == ON


@pytest.mark.parametrize(
    ("family", "given", "message"),
    [
        ("qwen3_5", "enable_thinking=false", "must be like"),
        ("qwen3_5", "{enable_thinking:false}", "must be like"),
        ("qwen3_5", '{"enable_thinking": false', "must be like"),
        ("qwen3_5", '{"enable_thinking": "false"}', "must be true or false"),
        ("qwen3_5", {"add_generation_prompt": False}, "cannot set"),
        ("qwen3_5", {"enable_thinkng": False}, "does not use"),
        ("qwen3_thinking", OFF, "does not use"),
    ],
)
def test_variables_that_could_not_take_effect_are_refused(tiny, family, given, message):
    with pytest.raises(UserError, match=message):
        ExampleBuilder(load_family(tiny(family)), PromptConfig(chat_template_kwargs=given))


def test_student_teacher_and_a_later_evaluation_all_follow_the_switch(tiny, media, tmp_path):
    train(tiny("qwen3_5"), [r2_row(0)], media, tmp_path, chat_template_kwargs=ON).save_model()
    [line] = rollouts(tmp_path)
    assert line["student_prompt"].endswith(OPEN)
    assert line["teacher_prompt"].endswith(OPEN)
    for mode, ending in (("thinking", OPEN), ("direct", CLOSED)):
        given = {"model_name_or_path": str(tmp_path), "jsonl_path": "rows.jsonl", "mode": mode}
        encode = LocalModel(EvaluateConfig.of(given), str(tmp_path)).builder.encode
        assert encode.readable(encode([Turn("user", ("?",))]).ids).endswith(ending)


@pytest.mark.parametrize(
    ("variables", "ending"),
    [(ON, f"{OPEN}Look.\n</think>\n\n<answer>"), (OFF, f"{CLOSED}<answer>"), ({}, f"{CLOSED}<answer>")],
    ids=["on", "off", "default"],
)
def test_sft_learns_the_reasoning_only_with_thinking_on(tiny, media, tmp_path, variables, ending):
    rows = [{"question": "2 + 2?", "answer": "4", "reasoning": "Look."}]
    trainer = make_trainer(tiny("qwen3_5"), rows, media, tmp_path, method="sft", chat_template_kwargs=variables)
    [passage] = trainer.passages(trainer.builder(trainer.train_dataset[0]))
    assert ending in trainer.builder.encode.readable(passage.prompt.ids + passage.reply)


@pytest.mark.parametrize(
    ("variables", "reply", "right", "tidy"),
    [
        (OFF, "<answer>B</answer>", 1, 1),
        (OFF, "<think>Look.</think><answer>B</answer>", 1, 1),
        (OFF, "Look.</think><answer>B</answer>", 1, 0),
        (OFF, "B", 1, 0),
        (ON, "Look.</think><answer>B</answer>", 1, 1),
        (ON, "<answer>B</answer>", 0, 0),
        (ON, "B", 0, 0),
    ],
)
def test_the_grader_and_the_format_reward_follow_the_switch(tiny, media, tmp_path, variables, reply, right, tidy):
    rows = [{"question": "Which?", "options": ["x", "y"], "answer": "B"}]
    settings = {"reward_funcs": ["accuracy", "format"], "num_generations": 2, "max_completion_length": 60, "beta": 0}
    with scripted_replies([f"{reply}<|im_end|>"] * 2):
        train(tiny("qwen3_5"), rows, media, tmp_path, method="grpo", chat_template_kwargs=variables, **settings)
    [line] = metrics(tmp_path)
    assert (line["rewards/accuracy"], line["rewards/format"]) == (right, tidy)

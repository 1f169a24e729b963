import pytest
from hypothesis import given
from hypothesis import strategies as st

from open_r1_video import cli
from open_r1_video.errors import UserError
from open_r1_video.settings.prompts import View
from open_r1_video.trainer import SFTConfig


def refusal(parse, kind, words):
    with pytest.raises(UserError) as raised:
        parse(kind, words, "")
    return str(raised.value)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--beta 0.04", "unknown flag --beta"),
        (
            "--lerning-rate=1 --seed 1 --colour -1.5 --use_sglang --colour red",
            "unknown flags --lerning-rate (did you mean --learning_rate?), --colour, --use_sglang",
        ),
        ("--run_name my run", "no flag takes 'run'; a flag starts with --, and a value with spaces needs quotes"),
    ],
)
def test_all_unknown_flags_are_named_with_only_near_suggestions(words, message):
    assert refusal(cli.parse_settings, SFTConfig, words.split()) == message


def test_all_unknown_keys_are_named(tmp_path):
    (file := tmp_path / "run.yaml").write_text("colour: red\nseed: 1\nmax_frame: 2\n")
    said = refusal(cli.parse_settings, SFTConfig, [f"--config={file}"])
    assert said == f"{file} has the unknown keys colour, max_frame (did you mean max_frames?)"


VALUES = st.sampled_from([[], ["1"], ["-2e-3"], ["a", "b"], ["- a list"], ["x=y"]])


@pytest.mark.slow
@given(st.dictionaries(st.from_regex(r"--q[a-z_]{0,8}", fullmatch=True), VALUES, min_size=2, max_size=5))
def test_unknown_flags_are_named_in_order_and_their_values_are_not(unknown):
    words = [word for flag, values in unknown.items() for word in (flag, *values, "--fps=2")]
    assert refusal(cli.parse_settings, View, words) == f"unknown flags {', '.join(unknown)}"


@pytest.mark.parametrize(
    ("words", "given"),
    [
        ("--use-peft --no_bf16 --freeze_vision N", {"use_peft": True, "bf16": False, "freeze_vision": False}),
        ("--eval_ratio auto --lora_target_modules q k", {"eval_ratio": "auto", "lora_target_modules": ["q", "k"]}),
        ("--lr_scheduler_type cosine --warmup_steps 0.5", {"lr_scheduler_type": "cosine", "warmup_steps": 0.5}),
    ],
)
def test_a_flag_is_read_as_its_fields_type(words, given):
    assert cli.parse_settings(SFTConfig, words.split(), "") == given


@pytest.mark.parametrize(
    ("words", "message"), [("--bf16 maybe", "expected true or false"), ("--save_strategy often", "invalid choice")]
)
def test_a_value_of_another_type_is_refused(words, message):
    assert message in refusal(cli.parse_settings, SFTConfig, words.split())

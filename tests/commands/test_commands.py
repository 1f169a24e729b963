"""sdpo.py and evaluate.py, as users run them."""

import contextlib
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml
from support.clips import ROOT, r2_row, unlike_rows, write_rows
from support.runs import SDPO, SETTINGS, assert_same_weights, flags, metrics, rollouts, run, saved_weights, skipped
from support.sampling import replace_sampler

from open_r1_video import cli, evaluate, sdpo
from open_r1_video.checkpoint import resuming
from open_r1_video.data.formats.files import read_lines
from open_r1_video.engine import inherited_settings, trainer
from open_r1_video.generation import answering
from open_r1_video.trainer import SDPOConfig


@pytest.fixture
def basics(tiny, media, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", unlike_rows())
    return flags(model_name_or_path=tiny(), jsonl_path=data, video_base_dir=media, output_dir=tmp_path / "out")


def test_a_command_resolves_its_run_once(basics):
    targets = [(trainer, "load_family"), (inherited_settings, "resolve_model"), (resuming, "find_resume")]
    with contextlib.ExitStack() as stack:
        spies = [stack.enter_context(mock.patch.object(at, name, wraps=getattr(at, name))) for at, name in targets]
        sdpo.main([*basics, *flags(**SETTINGS, max_steps=1)])
    assert [spy.call_count for spy in spies] == [1, 1, 2]  # `train` looks again, once it has locked the folder


def refusal(main, argv):
    """The one line with which a command exits, without having loaded any weights."""
    loading = mock.patch("transformers.AutoModelForImageTextToText.from_pretrained", side_effect=AssertionError)
    with loading, pytest.raises(SystemExit) as stopped:
        cli.run(lambda: main(argv))
    assert stopped.value.code.startswith("error: ")
    assert "\n" not in stopped.value.code
    return stopped.value.code


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--lerning_rate 1", "unknown flag --lerning_rate; did you mean --learning_rate?"),
        ("--include_answer maybe", "--include_answer"),
        ("--max_frames many", "--max_frames"),
        ("--teacher mean", "--teacher must be one of live, ema, frozen"),
        ("--temperature -1", "--temperature must be at least 0"),
        ("--fps nan", "--fps must be"),
        ("--max_pixels 10", "below --min_pixels"),
        ("--prompt_template Go", "must contain {question}"),
        ("--lr_scheduler_type wavy", "wavy"),
        ("--attn_implementation fast", "--attn_implementation"),
        ("--report_to nowhere", "--report_to nowhere"),
        ("--use_peft --lora_target_modules q_prj", "q_prj matches no layer"),
        ("--jsonl_path gone.json", "cannot read the data file gone.json"),
        ("--video_base_dir gone", "--video_base_dir gone is not a folder"),
        ("--video_base_dir .", "5 rows is not there: check --video_base_dir"),
        ("--model_name_or_path ./gone", "./gone is not a folder"),
        ("--model_name_or_path .", "has no config.json"),
        ("--output_dir rows.jsonl/out", "cannot write to --output_dir"),
        ("--deepspeed gone.json", "cannot read --deepspeed gone.json"),
        ("--config gone.yaml", "cannot read the config gone.yaml"),
        ("--resume_from_checkpoint gone", "gone is not a folder"),
        ("--eval_strategy steps", "need evaluation data"),
        ("--eval_jsonl_path gone.json", "cannot read the data file gone.json"),
        ("--eval_ratio 1", "--eval_ratio must be"),
        ("--eval_ratio 0.1 --eval_jsonl_path rows.jsonl", "only one of"),
        ("--eval_ratio 0.1 --metric_for_best_model loss", "--metric_for_best_model must be accuracy"),
        ("--divergence kl", "--divergence must be one of"),
        ("--divergence_method topk", "--divergence_method must be one of"),
        ("--jsd_beta 1", "--jsd_beta must lie between"),
        ("--jsd_beta nan", "--jsd_beta must lie between"),
        ("--divergence_top_k 0", "--divergence_top_k must be at least 1"),
        ("--divergence_clip -1", "--divergence_clip must be"),
        ("--divergence_clip 1 --divergence_method top_k_sampled", "--divergence_clip would bias"),
        ("--num_generations 0", "--num_generations must be at least 1"),
        ("--teacher_model_path ./gone", "--teacher_model_path: the model ./gone is not a folder"),
        ("--teacher_model_path . --teacher ema", "add --teacher frozen"),
        ("--feedback_func gone.py:f", "cannot load --feedback_func gone.py:f"),
        ("--feedback_func os:getcwd", "must be a function of (completion, row)"),
    ],
)
def test_bad_input_is_one_line_before_weights_load(basics, tmp_path, monkeypatch, capsys, extra, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(sdpo.main, [*basics, *extra.split()])
    assert capsys.readouterr().err == ""


def test_another_architecture_gets_the_list_of_supported_ones(basics, tiny, tmp_path):
    folder = Path(shutil.copytree(tiny(), tmp_path / "model"))
    (folder / "config.json").write_text('{"model_type": "llava"}')
    message = refusal(sdpo.main, [*basics, f"--model_name_or_path={folder}"])
    assert all(name in message for name in ("llava", "Qwen3-VL", "Qwen2.5-VL", "Qwen2-VL", "SmolVLM2"))


def test_a_teacher_with_another_vocabulary_or_architecture_is_refused(basics, tiny):
    assert "has another vocabulary" in refusal(sdpo.main, [*basics, f"--teacher_model_path={tiny('qwen2')}"])
    others = flags(model_name_or_path=tiny("qwen2"), teacher_model_path=tiny("qwen2_5"))
    assert "has another architecture (qwen2_5_vl," in refusal(sdpo.main, [*basics, *others])


def test_flags_win_over_the_config_file_which_is_read_as_flags_are(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text("learning_rate: 1e-5\nsave_strategy: no\nteacher: ema\nbf16: false\nlora_target_modules: q_proj\n")
    assert cli.parse_settings(SDPOConfig, ["--teacher", "frozen", "--config", str(file), "--use_peft"], "") == {
        "learning_rate": 1e-5,
        "save_strategy": "no",
        "teacher": "frozen",
        "bf16": False,
        "lora_target_modules": ["q_proj"],
        "use_peft": True,
    }
    for text, message in (
        ("techer: ema", "did you mean teacher?"),
        ("fps: [1]", "fps takes one value"),
        ("a: [", "YAML"),
    ):
        file.write_text(text)
        assert message in refusal(sdpo.main, ["--config", str(file)])


@pytest.mark.parametrize(
    ("row", "context"),
    [(r2_row(0), "Answer, KeyMoments, Reasoning"), ({"video": "short.mp4", "question": "What happens?"}, "none")],
)
def test_the_banner_says_what_each_side_is_shown(row, context, basics, tmp_path, capsys):
    write_rows(tmp_path / "one.jsonl", [row])
    view = {"fps": 2, "max_frames": 2, "max_pixels": 4096, "teacher_max_frames": 8}
    sdpo.main([*basics, *flags(dry_run=True, use_peft=True, jsonl_path=tmp_path / "one.jsonl", **view)])
    banner = dict(line.split(": ", 1) for line in capsys.readouterr().out.split("=" * 60)[2].strip().splitlines())
    assert banner["Frames"] == "2 a second, up to 2 of at most 4,096 pixels, in 2,048 tokens"
    assert (banner["Teacher's view"], banner["Teacher's context"]) == ("--teacher_max_frames 8", context)
    assert banner["Learning rate"] == "0.0001, with LoRA"


def test_the_recorded_config_repeats_the_run(basics, tmp_path, capsys):
    sdpo.main([*basics, *flags(**SETTINGS, teacher="ema", use_peft=True, completion_prefix="yes", hub_token="secret")])
    banner = capsys.readouterr().out
    assert all(text in banner for text in ("SDPO Training Configuration", "6 loaded, 0 skipped"))
    recorded = (tmp_path / "out/config.yaml").read_text()
    assert "secret" not in recorded
    sdpo.main(flags(config=tmp_path / "out/config.yaml", output_dir=tmp_path / "again"))
    assert_same_weights(saved_weights(tmp_path / "again"), saved_weights(tmp_path / "out"), 0)
    again = yaml.safe_load((tmp_path / "again/config.yaml").read_text())
    assert {**again, "output_dir": None} == {**yaml.safe_load(recorded), "output_dir": None}
    assert "already holds" in refusal(sdpo.main, flags(config=tmp_path / "out/config.yaml"))


def test_a_dataset_can_be_named_in_place_of_a_file(tiny, media, tmp_path):
    (tmp_path / "data").mkdir()
    write_rows(tmp_path / "data/train.jsonl", [r2_row("a"), r2_row("b")])
    paths = {"dataset_name": tmp_path / "data", "video_base_dir": media, "output_dir": tmp_path / "out"}
    with mock.patch("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache"):
        sdpo.main(flags(model_name_or_path=tiny(), **paths, **SETTINGS))
    assert [line["id"] for line in rollouts(tmp_path / "out")] == ["a", "b"]


def test_no_module_hides_another_when_a_command_runs_by_path():
    names = {path.stem for path in (ROOT / "src/open_r1_video").iterdir()}
    assert not names & sys.stdlib_module_names


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["out", "out/adapter", "out/checkpoint-3"])
def test_evaluation_uses_the_trained_weights_and_the_training_prompts(basics, media, tmp_path, folder):
    shape = {"prompt_template": "Q: {question}", "completion_prefix": "So", "max_frames": 2, "max_completion_length": 4}
    settings = {**SETTINGS, **shape, "save_strategy": "steps", "learning_rate": 5}
    sdpo.main([*basics, *flags(**settings, use_peft=True)])
    rows = [r2_row("short"), r2_row("long", "long.mp4", "What happens?"), r2_row("bad", "broken.mp4")]
    common = flags(jsonl_path=write_rows(tmp_path / "test.jsonl", rows), video_base_dir=media, bf16=False)
    common.append("--allow_partial")

    def replies(model, *extra):
        evaluate.main([*common, *flags(model_name_or_path=model, output_dir=tmp_path / "eval"), *extra])
        return [line["response"] for line in read_lines(tmp_path / "eval/predictions.jsonl")]

    untrained = replies(basics[0].partition("=")[2], *flags(**shape))
    with mock.patch.object(answering.Tokens, "of", wraps=answering.Tokens.of) as prompts:
        trained = replies(tmp_path / folder)
    assert untrained != trained == replies(tmp_path / "out")
    prompt, _, family = prompts.call_args_list[0].args
    logged = next(line for line in rollouts(tmp_path / "out") if line["id"] == "short")
    assert family.tokenizer.decode(prompt.ids).replace("<|video_pad|>", "") == logged["student_prompt"].replace(
        "<|video_pad|>", ""
    )
    assert [line["id"] for line in skipped(tmp_path / "eval")] == ["bad"]


def test_accuracy_is_the_share_of_right_answers(tiny, media, tmp_path):
    data = write_rows(tmp_path / "test.jsonl", [r2_row(number) for number in range(4)])
    replies = ["<answer>B</answer>", "The left one", "A", "<think>B"]

    def scripted(model, family, *arguments, **options):
        return [family.tokenizer.encode(reply + "<|im_end|>") for reply in replies]

    with replace_sampler(answering, scripted):
        evaluate.main(flags(model_name_or_path=tiny(), jsonl_path=data, video_base_dir=media, output_dir=tmp_path))
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["accuracy"], summary["unanswered"], summary["rows"]) == (0.5, 0.25, 4)
    assert [line["prediction"] for line in read_lines(tmp_path / "predictions.jsonl")] == ["B", "B", "A", None]


def test_evaluation_refuses_bad_input_in_one_line(basics):
    assert "--jsonl_path is required" in refusal(evaluate.main, basics[:1])
    assert "no answer to grade against" in refusal(evaluate.main, basics)


@pytest.mark.slow
def test_with_no_extra_flag_it_trains_shows_progress_and_logs_to_swanlab_locally(basics, tmp_path):
    env = {"SWANLAB_MODE": None, "SWANLAB_PROJECT": "my-project", "HOME": tmp_path}
    result = run([sys.executable, SDPO, *basics, "--max_completion_length=8"], env, cwd=tmp_path)
    assert "using sdpa" in result.stderr
    assert "3/3 [" in result.stderr
    assert f"To look: swanlab watch {tmp_path}/out/swanlog" in result.stderr
    [folder] = (tmp_path / "out/swanlog").glob("run-*")
    assert yaml.safe_load((folder / "files/config.yaml").read_text())["max_completion_length"]["value"] == 8
    series = [[line["data"] for line in read_lines(file)] for file in folder.glob("logs/*/1000.log")]
    assert [line["js_divergence"] for line in metrics(tmp_path / "out")] in series
    assert any("[Correct Answer]" in file.read_text() for file in folder.glob("media/text/*"))
    assert b"my-project" in (tmp_path / "out/swanlog/runs.swanlab").read_bytes()


def test_a_swanlab_failure_does_not_end_training(basics, tmp_path, capsys):
    with mock.patch("swanlab.Run.log", side_effect=ConnectionError("no route")):
        sdpo.main([*basics, *flags(**{**SETTINGS, "report_to": "swanlab"})])
    assert capsys.readouterr().err.count("SwanLab failed to log (no route)") == 1
    assert len(metrics(tmp_path / "out")) == 3


@pytest.mark.slow
def test_from_a_shell_an_error_is_the_only_output(basics):
    result = run([sys.executable, SDPO, *basics, "--jsonl_path=gone.json"], succeeds=False)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)

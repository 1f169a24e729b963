"""Two evaluations are made alike, or their differences are named; and no outdated reply is reused."""

import json
import shutil

import pytest
import yaml
from support.chat_server import chat_server, text_of
from support.clips import r2_row, write_rows
from support.runs import flags
from support.sampling import replace_sampler

from open_r1_video import evaluate
from open_r1_video.data.formats.files import read_lines
from open_r1_video.errors import UserError
from open_r1_video.evaluation.config import EvaluateConfig
from open_r1_video.evaluation.self_eval_flags import translate
from open_r1_video.generation import answering


def test_only_replies_whose_inputs_changed_are_made_again(tiny, media, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    for name in "ab":
        shutil.copy(media / "short.mp4", tmp_path / f"{name}.mp4")
    rows = [
        {"id": name, "video": f"{name}.mp4", "question": "Which?", "options": ["x", "y"], "answer": "A"}
        for name in "ab"
    ]
    argv = flags(model_name_or_path=model, output_dir=model, bf16=False, dataloader_num_workers=0)
    argv += flags(jsonl_path=write_rows(tmp_path / "rows.jsonl", rows))

    def replies_made_and_accuracy():
        made = []

        def roll_out(model, family, prompts, *arguments, **options):
            made.extend(prompts)
            return [family.tokenizer.encode("A<|im_end|>") for _ in prompts]

        with replace_sampler(answering, roll_out):
            accuracy = evaluate.main(argv)["accuracy"]
        return len(made), accuracy

    assert [replies_made_and_accuracy() for _ in range(2)] == [(2, 1), (0, 1)]
    shutil.copy(media / "other.mp4", tmp_path / "b.mp4")
    assert replies_made_and_accuracy() == (1, 1)
    write_rows(tmp_path / "rows.jsonl", [{**rows[0], "answer": "B"}, {**rows[1], "question": "What?"}])
    assert replies_made_and_accuracy() == (1, 0.5)
    template = model / "chat_template.json"
    template.write_text(template.read_text().replace('template": "', 'template": "Be brief.', 1))
    assert replies_made_and_accuracy() == (2, 0.5)


def test_a_base_model_takes_a_runs_settings_and_compare_names_what_differs(media, tmp_path, capsys):
    (tmp_path / "run").mkdir()
    trained = {"max_frames": 2, "prompt_template": "Q: {question}", "temperature": 0.7}  # the last is the rollouts'
    (tmp_path / "run/config.yaml").write_text(yaml.safe_dump(trained))
    data = write_rows(tmp_path / "rows.jsonl", [r2_row("same"), r2_row("gain", question="Who?\nA. Ann\nB. Bo")])

    with chat_server(lambda body: "A" if body["model"] == "base" and "Who" in text_of(body) else "B") as server:

        def run(model, name, **more):
            common = flags(jsonl_path=data, video_base_dir=media, api_base=server.url, output_dir=tmp_path / name)
            return evaluate.main([*common, *flags(model_name_or_path=model, **more)]).get("comparison")

        run(tmp_path / "run", "after")
        assert f"give it --settings_from {tmp_path}/run" in capsys.readouterr().err
        unfair = run("base", "before", compare=tmp_path / "after")
        assert unfair["differing_settings"].keys() == {"max_frames", "prompt_template"}
        assert "--max_frames 2 -> 32" in capsys.readouterr().err
        for source in ("run", "after"):
            fair = run("base", "fair", compare=tmp_path / "after", settings_from=tmp_path / source)
            assert fair["differing_settings"] == {}
            assert sorted(map(text_of, server.bodies[-2:])) == sorted(map(text_of, server.bodies[:2]))
        with pytest.raises(UserError, match="has neither a training run's"):
            run("base", "fair", settings_from=media)

    evaluate.main(["--compare", str(tmp_path / "fair"), str(tmp_path / "after"), f"--output_dir={tmp_path}"])
    assert "gain: A (0) -> B (1) for Who?" in capsys.readouterr().out
    assert json.loads((tmp_path / "comparison.json").read_text())["changed"] == [
        {
            "id": "gain",
            "question": "Who?\nA. Ann\nB. Bo",
            "video": str(media / "short.mp4"),
            "answer": "B",
            "before": {"prediction": "A", "score": 0},
            "after": {"prediction": "B", "score": 1},
        }
    ]


def test_sampled_replies_follow_the_seed_and_not_the_batch(tiny, media, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [r2_row(number) for number in range(3)])
    argv = flags(model_name_or_path=tiny(), jsonl_path=data, video_base_dir=media, bf16=False, max_completion_length=6)
    argv += flags(dataloader_num_workers=0, temperature=2, top_p=0.9, repetition_penalty=1.2, num_repeats=2)

    def replies(name, **more):
        evaluate.main([*argv, *flags(output_dir=tmp_path / name, **more)])
        return [line["response"] for line in read_lines(tmp_path / name / "predictions.jsonl")]

    together = replies("together")
    assert together == replies("alone", per_device_eval_batch_size=1) != replies("together", seed=7)
    assert together[:3] != together[3:]


def test_each_source_of_a_mixture_has_its_own_metrics(media, tmp_path):
    write_rows(tmp_path / "choices.jsonl", [r2_row(number) for number in range(5)])
    write_rows(tmp_path / "spans.jsonl", [{"id": 0, "clip": "short.mp4", "query": "He sits", "timestamp": [0, 4]}])
    sources = {
        "choices": {"jsonl_path": "choices.jsonl", "limit": 2},
        "spans": {"jsonl_path": "spans.jsonl", "field_map": {"video": "clip"}, "weight": 2},
    }
    (tmp_path / "mixture.yaml").write_text(yaml.safe_dump(sources))
    with chat_server(lambda body: "1 to 3" if "He sits" in text_of(body) else "B") as server:
        given = flags(mixture=tmp_path / "mixture.yaml", video_base_dir=media, api_base=server.url, output_dir=tmp_path)
        summary = evaluate.main(given)
    found = {name: (each["rows"], each["accuracy"], each.get("miou")) for name, each in summary["by_source"].items()}
    assert found == {"choices": (2, 1, None), "spans": (1, 0.5, 0.5)}
    assert (summary["accuracy"], summary["weighted_accuracy"]) == (2.5 / 3, 3 / 4)


def test_compare_notices_an_id_whose_question_differs(tmp_path):
    runs = [write_rows(tmp_path / f"{text}.jsonl", [{"id": 7, "score": 1, "question": text}]) for text in "ab"]
    with pytest.raises(UserError, match="id 7 has another question"):
        evaluate.main(["--compare", *map(str, runs)])


def test_given_video_defaults_win_over_the_runs_frames(tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"fps": 0.5, "prompt_template": "Q: {question}"}))
    args = settings(model_path=str(tmp_path), video_defaults="qwen-vl-utils")
    assert (args.fps, args.prompt_template) == (2, "Q: {question}")


def settings(**given):
    return EvaluateConfig.of(translate({"model_path": "m", "dataset_path": "d.json", **given}))


def test_self_evals_flags_become_ours(capsys):
    theirs = {"answer_mode": "think", "max_new_tokens": 9, "max_samples": 5, "torch_dtype": "float32"}
    ours = {"mode": "thinking", "max_completion_length": 9, "max_eval_samples": 5, "bf16": False}
    assert settings(**theirs, dataset_type="mmvu", check_video_paths=True, use_vllm=False, max_model_len=8) == (
        EvaluateConfig(model_name_or_path="m", jsonl_path="d.json", **ours)
    )
    assert "no effect here: --max_model_len" in capsys.readouterr().err
    assert [settings(**each).temperature for each in ({}, {"greedy": False}, {"top_k": 20})] == [0, 1, 1]
    assert not settings(greedy=True, temperature=1.0, top_p=0.95, top_k=20).is_sampled
    assert settings(use_vllm=True, api_base="http://127.0.0.1/v1", vllm_batch_size=3).per_device_eval_batch_size == 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_new_tokens": 9, "max_completion_length": 8}, "disagree"),
        ({"use_vllm": True, "tensor_parallel_size": 2}, "start `vllm serve m --tensor-parallel-size=2`"),
        ({"torch_dtype": "int8"}, "--torch_dtype must be one of"),
        ({"num_repeats": 2}, "needs a --temperature above 0"),
        ({"temperature": 0, "top_k": 5}, "need a --temperature above 0"),
        ({"top_p": 0}, "--top_p must be above 0"),
        ({"api_omit": ["max_tokens"]}, "needs --api_base"),
        ({"api_base": "http://127.0.0.1/v1", "api_extra_body": "[1]"}, "must be a JSON object"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(given, message):
    with pytest.raises(UserError, match=message):
        settings(**given)

import json
import shutil
import sys
import threading
import urllib.request
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from support.clips import ROOT, r2_row, write_rows
from support.runs import deepspeed_command, flags, free_port, run, started
from support.sampling import replace_sampler, roll_out
from support.slurm import wait_for

from open_r1_video import evaluate
from open_r1_video.data.formats.files import read_lines
from open_r1_video.errors import UserError
from open_r1_video.generation import answering
from open_r1_video.scores import statistics
from open_r1_video.scores.records import Record

VIDEOS = ["short.mp4", "long.mp4", "broken.mp4", "other.mp4", "clock.mp4"]


@pytest.fixture
def inputs(tiny, media, tmp_path):
    rows = [r2_row(number, video, category="odd" if number % 2 else "even") for number, video in enumerate(VIDEOS)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    paths = {"model_name_or_path": tiny("qwen3_thinking"), "jsonl_path": data, "video_base_dir": media}
    paths["allow_partial"] = True
    return flags(**paths, output_dir=tmp_path / "out", bf16=False, dataloader_num_workers=0, max_completion_length=6)


def predictions(folder):
    return read_lines(folder / "predictions.jsonl")


def replying(reply):
    """The model's reply as a function of its prompt."""

    def roll_out(model, family, prompts, *arguments, **options):
        return [family.tokenizer.encode(reply(family.tokenizer.decode(prompt.ids))) for prompt in prompts]

    return replace_sampler(answering, roll_out)


def test_a_stopped_run_goes_on_and_other_settings_start_afresh(inputs, tmp_path):
    inputs.append("--force_answer=false")
    evaluate.main([*inputs, f"--output_dir={tmp_path}/whole"])
    calls = []

    def counted(model, family, prompts, *arguments, **options):
        calls.extend(prompts)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return roll_out(model, family, prompts, *arguments, **options)

    with replace_sampler(answering, counted):
        with pytest.raises(KeyboardInterrupt):
            evaluate.main([*inputs, "--per_device_eval_batch_size=1"])
        [part] = tmp_path.glob("out/replies/*/*.jsonl")
        part.write_text(part.read_text() + '{"view": "stu')
        evaluate.main(inputs)
        assert (len(calls), predictions(tmp_path / "out")) == (5, predictions(tmp_path / "whole"))
        evaluate.main([*inputs, "--max_frames=2"])
    assert len(calls) == 9


@pytest.mark.slow
@pytest.mark.exhaustive
def test_three_ranks_give_one_processs_predictions(inputs, tmp_path):
    run([*deepspeed_command(3), ROOT / "src/open_r1_video/evaluate.py", *inputs])
    summary = evaluate.main([*inputs, f"--output_dir={tmp_path}/alone"])
    assert predictions(tmp_path / "out") == predictions(tmp_path / "alone")
    assert (summary["rows"], summary["skipped"]) == (4, 1)
    assert {name: group["rows"] for name, group in summary["by_category"].items()} == {"even": 2, "odd": 2}


@pytest.mark.slow
def test_under_the_launcher_sigterm_ends_an_evaluation(inputs, media, tmp_path):
    many = flags(jsonl_path=write_rows(tmp_path / "many.jsonl", [r2_row(number) for number in range(20000)]))
    env = {"NUM_GPUS": 1, "VENV": sys.prefix, "NODE_CACHE_DIR": tmp_path}
    with started(["bash", "scripts/launch.sh", "evaluate", *inputs, *many], env) as process:
        wait_for(lambda: any(tmp_path.glob("out/replies/*/*.jsonl")), "the first reply")
        process.terminate()
        process.communicate(timeout=25)
    assert (process.returncode != 0, (tmp_path / "out/summary.json").exists()) == (True, False)


def test_a_thought_that_runs_out_is_made_to_answer_unless_that_is_turned_off(inputs, tmp_path):
    def reply(prompt):
        if prompt.endswith("The answer is A\n</think>\n\n<answer>"):
            return "B</answer><|im_end|>"
        return (
            "B<|im_end|>" if prompt.endswith("<think>\n\n</think>\n\n") and "Give only" in prompt else "The answer is A"
        )

    with replying(reply):
        found = [evaluate.main([*inputs, *extra]) for extra in (["--force_answer=false"], [], ["--mode=direct"])]
    shares = [[summary[name] for name in ("accuracy", "unanswered", "truncated", "forced")] for summary in found]
    assert shares == [[0, 1, 1, 0], [1, 0, 1, 1], [1, 0, 0, 0]]


def test_a_forced_answer_continues_the_same_sequence(inputs, tmp_path):
    evaluate.main([*inputs, "--force_answer", "--per_device_eval_batch_size=1", f"--output_dir={tmp_path}/alone"])
    evaluate.main([*inputs, "--force_answer"])
    assert predictions(tmp_path / "out") == predictions(tmp_path / "alone")
    assert all("</think>\n\n<answer>" in line["response"] for line in predictions(tmp_path / "out"))


def test_the_teacher_gap_scores_each_section_alone(inputs):
    seen = set()

    def reply(prompt):
        seen.add(tuple(title in prompt for title in ("[Correct", "Moments]", "Frames]", "[Reference")))
        return f"</think>{'B' if '[Correct Answer]' in prompt else 'A'}<|im_end|>"

    with replying(reply):
        found = evaluate.main([*inputs, "--teacher_gap"])["teacher_gap"]
    expected = {"student": 0, "teacher": 1, "answer": 1, "temporal_text": 0, "temporal_video": 0, "reasoning": 0}
    assert {name: view["accuracy"] for name, view in found.items()} == {**expected, "evidence": 0}
    assert seen == {(False,) * 4, (True, True, False, True), *map(tuple, np.eye(4, dtype=bool))}
    assert found["answer"]["gap"]["difference"] == 1


def test_predictions_are_regraded_and_compared_without_a_model_or_videos(tmp_path, capsys):
    first = write_rows(tmp_path / "a.jsonl", [r2_row(name, "gone.mp4") for name in (1, 1, 2)])
    (tmp_path / "b.csv").write_text("id,question,answer,problem_type,video\nfar,How far?,10,regression,x.mp4\n")
    replies = {
        "old": [(1, "A"), ("1", "Hm.</think>B"), ("far", "11.2")],
        "new": [(1, "B"), (1, "B"), (2, "B"), ("far", None)],
    }
    found = {}
    for name, pairs in replies.items():
        file = write_rows(tmp_path / f"{name}.jsonl", [{"id": key, "response": text} for key, text in pairs])
        compare = flags(compare=tmp_path / "old") if name == "new" else []
        found[name] = evaluate.main(
            [
                "--jsonl_path",
                first,
                str(tmp_path / "b.csv"),
                *flags(predictions=file, output_dir=tmp_path / name, allow_partial=True),
                *compare,
            ]
        )
    assert [line["score"] for line in predictions(tmp_path / "old")] == [0, 1, 0, 0.8]
    assert "[PARTIAL: 1 rows have no prediction]" in capsys.readouterr().out
    assert [group["accuracy"] for group in found["new"]["by_file"].values()] == [1, 0]
    alone = evaluate.main(["--compare", str(tmp_path / "old"), str(tmp_path / "new")])
    assert alone == found["new"]["comparison"]
    assert (alone["difference"], alone["better"], alone["worse"]) == (pytest.approx(0.2 / 3), 1, 1)
    with pytest.raises(UserError, match=r"no id in .* is among the data's"):
        evaluate.main(
            flags(jsonl_path=first, predictions=write_rows(tmp_path / "x.jsonl", [{"id": 9, "response": ""}]))
        )


@pytest.mark.parametrize("questions", [1, 10])
def test_the_intervals_cover_the_truth_95_times_in_100(questions):
    """A video's questions are equally hard, and a model knows a video or does not."""
    rng, covered, videos = np.random.default_rng(0), [], np.arange(60).repeat(questions)
    for _ in range(400):
        hardness = rng.random(60)
        known = [(rng.random(60) < hardness * top)[videos] for top in (0.6, 1)]
        runs = [[Record(at, video_group=str(videos[at]), score=int(x)) for at, x in enumerate(own)] for own in known]
        low, high = statistics.accuracy(runs[0])["interval"]
        lower, upper = statistics.difference(list(zip(*runs, strict=True)))["interval"]
        covered.append((low < 0.3 < high, lower < 0.2 < upper))
    assert np.mean(covered, 0).tolist() == pytest.approx([0.95, 0.95], abs=0.03)
    wrong = [Record(at, score=0) for at in range(10)]
    assert statistics.accuracy(wrong)["interval"] == pytest.approx([0, 0.2775], abs=1e-4)


class Flaky(BaseHTTPRequestHandler):
    """Busy at first; then it parses thoughts out of replies, as vLLM can."""

    def do_POST(self):
        self.server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        final = len(body["messages"]) > 1
        choice = {
            "message": {"reasoning_content": "Hm, A", "content": "B" * final},
            "finish_reason": "stop" if final else "length",
        }
        self.send_response(
            401 if self.headers["Authorization"] != "Bearer mine" else 503 if len(self.server.bodies) == 1 else 200
        )
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice]}).encode())


def test_a_server_is_retried_and_its_unfinished_thought_is_forced(inputs, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("SERVER_API_KEY", "mine")
    with ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as server:
        server.bodies, argv = (
            [],
            [*inputs, f"--api_base=http://127.0.0.1:{server.server_port}/v1", "--per_device_eval_batch_size=1"],
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert evaluate.main([*argv, "--force_answer=false"])["unanswered"] == 1
        assert evaluate.main([*argv, "--force_answer"])["accuracy"] == 1
        monkeypatch.setenv("SERVER_API_KEY", "other")
        with pytest.raises(UserError, match=r"no reply from .*: 401"):
            evaluate.main([*argv, "--mode=direct"])
        server.shutdown()
    items = server.bodies[0]["messages"][0]["content"]
    assert ([item["type"] for item in items], items[0]["text"]) == (
        ["text", "image_url"] * 4 + ["text"],
        "<0.0 seconds>",
    )


@pytest.mark.slow
@pytest.mark.exhaustive
def test_transformers_serve_gives_the_local_models_replies(tiny, media, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "generation_config.json").write_text("{}")  # without the many stop tokens, replies are long enough to tell
    rows = [{"question": f"What is {n} + 2?", "answer": n + 2} for n in range(2)]
    data = write_rows(tmp_path / "rows.jsonl", [*rows, r2_row("clip")])
    common = flags(model_name_or_path=model, jsonl_path=data, video_base_dir=media, max_completion_length=6, bf16=False)
    common.append("--force_answer=false")
    port = free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", model, "--host=127.0.0.1", f"--port={port}"]

    def is_up():
        assert server.poll() is None, server.communicate()
        with suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).status == 200

    with started([*command, "--device=cpu", "--dtype=float32"], {"HF_HUB_OFFLINE": 1}) as server:
        wait_for(is_up, "the server")
        served = evaluate.main(
            [*common, *flags(api_base=f"http://127.0.0.1:{port}/v1", output_dir=tmp_path / "served")]
        )
    evaluate.main([*common, f"--output_dir={tmp_path}/local"])
    assert (served["rows"], served["skipped"]) == (3, 0)
    replies = [[line["response"] for line in predictions(tmp_path / name)] for name in ("served", "local")]
    assert all(replies[0])
    assert replies[0][:2] == replies[1][:2]

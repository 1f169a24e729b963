"""Whole commands on pictures without answers, with a scripted model that either looks at them or does not."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import three_pass
from support.clips import write_rows
from support.ranks import engine, launch, run_case
from support.runs import SETTINGS, StopAt, flags, make_trainer, metrics, train
from support.sampling import replace_sampler
from transformers import AutoModelForImageTextToText

from open_r1_video import evaluate, export, report, sdpo
from open_r1_video.data.formats.files import read_lines
from open_r1_video.generation import answering

THINGS = ("cat", "dog", "cup", "bus", "owl", "pen", "map", "jar")
VIEWS = {"min_pixels": 32**2, "max_pixels": 32**2, "teacher_max_pixels": 128**2}
RUN = {**SETTINGS, **VIEWS, "max_steps": 2, "eval_steps": 1, "save_strategy": "steps", "max_completion_length": 2}


def rows_of(folder, count, start=0, question="What is it?"):
    for at in range(start, start + count):
        pixels = np.random.default_rng(at).integers(0, 256, (128, 128, 3), np.uint8)
        Image.fromarray(pixels).save(file := folder / f"{THINGS[at % 8]}-{at}.png")
        yield {"id": file.stem, "image": str(file), "question": question.format(at)}


def phrase(thing):
    return f"The main object in the video is a {thing}"


class Model:
    """Before training it names the thing from 64 px up. `trained(thing)` is its reply once its weights have moved."""

    def __init__(self, path, trained, words=str):
        self.start = AutoModelForImageTextToText.from_pretrained(path).get_output_embeddings().weight
        self.trained, self.words, self.prompts = trained, words, 0
        self.patch = replace_sampler(answering, self)

    def __call__(self, model, family, prompts, *arguments, **options):
        self.prompts += len(prompts)
        is_trained = not torch.equal(model.get_output_embeddings().weight, self.start)

        def reply(picture):
            thing = Path(picture.media.source).name.partition("-")[0]
            return self.trained(thing) if is_trained else self.words(thing) if picture.size[0] >= 64 else "A blur"

        return [family.tokenizer.encode(f"{reply(prompt.visuals[0])}<|im_end|>") for prompt in prompts]


def command(tiny, folder, held_out, **settings):
    files = {
        "jsonl_path": write_rows(folder / "train.jsonl", rows_of(folder, 2, start=100)),
        "eval_jsonl_path": write_rows(folder / "test.jsonl", held_out),
    }
    sdpo.main(flags(model_name_or_path=tiny(), output_dir=folder / "run", **files, **{**RUN, **settings}))
    return folder / "run"


def card_of(run):
    export.main([str(run), f"--output_dir={run.parent}/exported"])
    return (run.parent / "exported/README.md").read_text()


def evaluated(*words):
    return evaluate.main([*map(str, words), "--bf16=false", "--dataloader_num_workers=0"])


def test_a_run_that_learns_the_phrasing_alone_says_so_everywhere(tiny, tmp_path, capsys):
    model = Model(tiny(), lambda thing: phrase("person"), phrase)
    with model.patch:
        run = command(tiny, tmp_path, rows_of(tmp_path, 32))
    last, said = metrics(run)[-1], capsys.readouterr()
    assert last["eval_agreement"] == last["eval_swapped_agreement"] > 0.8
    assert last["eval_agreement_gain"] == 0
    assert "Verdict at step 2: It learnt no more than the phrasing." in said.out.splitlines()[-1]
    assert "it is no better than the model that the run began with" in said.out
    assert "The smallest view tried that has one is --max_pixels 4096," in said.err
    card, page = card_of(run), report.main([str(run)]).read_text()
    assert "**It learnt no more than the phrasing.**" in card
    assert card.index("| agreement_gain | 0.0% | 0.0% |") < card.index("| agreement |")
    assert "rouge_l_rows" not in card
    assert page.index("It learnt no more than the phrasing.") < page.index("Gain in agreement") < page.index("<svg")
    assert [page.count(f'class="{kind}">{phrase("person")}') for kind in ("reply", "swapped")] == [32, 32]
    assert page.count(f'class="reply">{phrase("owl")}') == 4  # the teacher's


@pytest.mark.slow
def test_a_run_that_learns_is_told_so_and_evaluates_on_its_own_rows(tiny, tmp_path, capsys):
    model = Model(tiny(), lambda thing: thing)
    with model.patch:
        run = command(tiny, tmp_path, rows_of(tmp_path, 16))
        assert "Verdict at step 2: It learnt. On 16 held-out videos, agreement" in capsys.readouterr().out
        teacher = read_lines(run / "held_out/step-2/predictions_teacher.jsonl")
        assert [line["response"] for line in teacher] == list(THINGS) * 2

        model.prompts = 0
        heading, base, trained, teacher = evaluated(run)["table"]["lines"]
        assert model.prompts == 3 * 16  # the rows share their words, so the control costs no pass
        assert [line[1] for line in (heading, base, trained, teacher)] == [
            "Agreement with the teacher",
            *("0.0%", "100.0%", "100.0%"),
        ]
        assert int(base[-1]) == int(trained[-1]) == int(teacher[-1]) - 15
        assert all(float(line[-2]) > 0 for line in (base, trained, teacher))

        # A person adds answers, and says that the owls are something else.
        rows = read_lines(run / "held_out/rows.jsonl")
        answers = [{**row, "answer": row["id"][:3].replace("owl", "bat")} for row in rows]
        write_rows(run / "held_out/rows.jsonl", answers)
        table = evaluated(run / "checkpoint-2")["table"]
        assert [line[1] for line in table["lines"]] == ["Accuracy", "0.0%", "87.5%", "87.5%"]
        assert table["lines"][-1][-1] == teacher[-1]  # the teacher is not told them
        evaluated(run, "--max_pixels=4096", f"--output_dir={tmp_path}/larger")  # is not the run's own view
    card = card_of(run)
    assert "| Trained, the student's view | 87.5% |" in card
    assert "| Base, the student's view | 0.0% |" in card


def test_compare_and_the_teacher_gap_need_no_answers(tiny, tmp_path, capsys):
    model = Model(tiny(), lambda thing: thing)
    rows = list(rows_of(tmp_path, 16, question="What is number {}?"))
    with model.patch:
        run = command(tiny, tmp_path, rows, max_steps=1)
        capsys.readouterr()
        gaps = evaluated(tiny(), f"--settings_from={run}", "--teacher_gap=true", f"--output_dir={tmp_path}/before")
        assert "The smallest view tried that has one is --max_pixels 4096," in capsys.readouterr().out
        after = flags(jsonl_path=tmp_path / "test.jsonl", compare=tmp_path / "before", output_dir=tmp_path / "after")
        found = evaluated(run, *after)["comparison"]["without_answers"]
    assert gaps["teacher_gap"]["student"]["gain"]["difference"] == 0
    assert gaps["teacher_gap"]["teacher"]["gain"]["difference"] > 0.8
    assert (found["changed"], found["agreement"]) == (16, 1)
    assert "It learnt." in capsys.readouterr().out
    for line in read_lines(tmp_path / "after/predictions.jsonl"):
        assert line["swapped_response"] == line["swapped_with"][:3]


def test_rouge_l_is_reported_beside_its_control_and_never_as_accuracy(tiny, tmp_path, capsys):
    rows = [{**row, "answer": phrase(row["id"][:3])} for row in rows_of(tmp_path, 8)]
    with Model(tiny(), lambda thing: phrase("person"), phrase).patch:
        run = command(tiny, tmp_path, rows, max_steps=1)
        summary = evaluated(run, f"--jsonl_path={tmp_path}/test.jsonl", f"--output_dir={tmp_path}/out")
    assert not [name for name in (*summary, *metrics(run)[-1]) if "accuracy" in name]
    assert summary["rouge_l"] == summary["swapped_rouge_l"] == metrics(run)[-1]["eval_swapped_rouge_l"] > 0.8
    said = capsys.readouterr().out
    assert "with a held-out rouge_l_gain of 0.0%" in said
    assert "too few rows to tell" in said
    assert "with a swapped video" in said


def test_a_resumed_run_keeps_its_start_and_the_answers_that_were_added(tiny, tmp_path):
    rows, run = list(rows_of(tmp_path, 12)), tmp_path / "run"
    given = tiny(), list(rows_of(tmp_path, 2, start=100)), tmp_path, run
    with Model(tiny(), lambda thing: thing).patch:
        train(*given, extras={"eval_dataset": rows, "callbacks": [StopAt(1)]}, **RUN, save_steps=1)
        (run / "held_out/step-7").mkdir()
        write_rows(run / "held_out/rows.jsonl", [{"answer": "mine"}])
        train(*given, extras={"eval_dataset": rows}, resume="auto", **RUN, save_steps=1)
    assert metrics(run)[-1]["eval_since_start_agreement"] == 1
    assert sorted(each.name for each in (run / "held_out").iterdir()) == ["rows.jsonl", "step-0", "step-1", "step-2"]
    assert read_lines(run / "held_out/rows.jsonl") == [{"answer": "mine"}]
    assert "cat" not in (run / "checkpoint-2/start_scores.json").read_text()  # it may be uploaded


def test_the_likelihood_gain_is_the_plain_one(tiny, tmp_path):
    rows = list(rows_of(tmp_path, 2, question="What is number {}?"))
    trainer = make_trainer(
        tiny(), list(rows_of(tmp_path, 1, 9)), tmp_path, tmp_path, extras={"eval_dataset": rows}, **RUN
    )
    with Model(tiny(), str).patch:
        found = trainer.evaluate()["eval_likelihood_gain"]
    model, gains = AutoModelForImageTextToText.from_pretrained(tiny()), []
    for row, other in (rows, rows[::-1]):
        ids, values = trainer.family.tokenizer.encode(f"{row['id'][:3]}<|im_end|>"), []
        for shown in (row, other):
            example = trainer.builder(trainer.held_out_data([{**row, "image": shown["image"]}]).samples[0])
            inputs = three_pass.processor_inputs(trainer.processing_class, example.student.turns, example.pixels)
            values.append(three_pass.completion_log_probs(model, inputs, ids)[range(len(ids)), ids])
        gains.append(values[0] - values[1])
    assert found == pytest.approx(torch.cat(gains).mean().item(), abs=1e-6)
    assert abs(found) > 1e-4


@pytest.mark.slow
def test_two_ranks_have_the_control_and_the_teachers_replies_of_one(tiny, media, tmp_path):
    held_out = write_rows(tmp_path / "test.jsonl", rows_of(tmp_path, 3, question="What is number {}?"))
    common = {"model": tiny(), "media": media, "eval_jsonl_path": held_out, "max_completion_length": 4, "lmbda": 0.4}
    common.update(per_device_train_batch_size=1, rows_per_step=4, max_steps=4, eval_steps=4, **VIEWS)
    launch({tmp_path / "two": {**common, "deepspeed": engine("zero3")}})
    run_case(tmp_path / "one", **common)
    assert json.loads((tmp_path / "two/facts.json").read_text())["error"] is None
    one, two = (metrics(tmp_path / name) for name in ("one", "two"))
    assert [line["loss"] for line in two[1:]] == pytest.approx([line["loss"] for line in one[1:]], abs=1e-5)
    assert two[-1]["eval_likelihood_gain"] == pytest.approx(one[-1]["eval_likelihood_gain"], abs=1e-5)
    replies = (read_lines(tmp_path / name / "held_out/step-4/predictions.jsonl") for name in ("one", "two"))
    assert next(replies) == next(replies)

"""What the dry run, the report and check-data say of the teacher's view, and the recipes that use one."""

import re
import shutil

import pytest
import torch
from support.clips import ROOT, SHARED, needs_shared, write_rows
from support.runs import SETTINGS, flags, make_trainer, metrics, rollouts, train
from support.tensor_bytes import LiveBytes
from test_memory import family_of, gigabytes, planned

from open_r1_video import check_data, grpo, report, sdpo, sft
from open_r1_video.errors import UserError
from open_r1_video.models import hidden
from open_r1_video.planning import memory
from open_r1_video.planning.memory_report import memory_report

VIEW = {"max_frames": 4, "max_pixels": 4096, "teacher_video": "evidence", "teacher_fps": 4, "teacher_max_frames": 16}


def row(name, grounding, **changes):
    asked = {"question": "What happens?", "answer": "It brightens."}
    return {"id": name, "video": "clock.mp4", **asked, "temporal_grounding": grounding, **changes}


ROWS = [
    row("good", [[2, 4]]),
    row("long", [[8, 30]]),
    row("late", [[20, 30]]),
    row("reversed", [[5, 3]]),
    row("box", None, evidence_box=[0, 0, 50, 50]),
    row("clip", [[1, 2]], start=5),
]


def test_check_data_and_a_dry_run_say_the_same_of_bad_evidence(tiny, media, tmp_path, capsys):
    data = {"jsonl_path": write_rows(tmp_path / "rows.jsonl", ROWS), "video_base_dir": media}
    check_data.main(flags(**data))
    notes = dict(re.findall(r"^  \S+ line \d \(id (\w+)\): (.*)", capsys.readouterr().out, re.M))
    assert list(notes) == ["long", "late", "reversed", "box", "clip"]
    causes = "clamped", "outside the video", "ends before it starts", "outside 0 to 1", "from 5 to"
    assert all(cause in note for cause, note in zip(causes, notes.values(), strict=True))

    sdpo.main(flags(model_name_or_path=tiny(), **data, **SETTINGS, **VIEW, teacher_max_pixels=8192, dry_run=True))
    said = capsys.readouterr().out
    assert all(f"(id {name}): {notes[name]}" in said for name in ("long", "late", "reversed", "box"))
    assert "2 of these 6 rows have evidence outside their video" in said
    assert "The student sees 4 frames of 64x32 (0.0 to 9.9 s)." in said
    assert "The teacher sees 8 frames of 96x64 (2.0 to 4.0 s)." in said
    assert "student: 4 frames of 64x32; 4 vision tokens" in said
    assert "teacher: 16 (8 to 16) frames of 96x64; 48 (24 to 48) vision tokens" in said
    assert "The teacher's pass takes" in said


def test_the_report_shows_the_teachers_frames_beside_the_students(tiny, media, tmp_path):
    train(tiny(), ROWS[:1], media, tmp_path, **VIEW)
    [line] = rollouts(tmp_path)
    assert [frame["seconds"] for frame in line["teacher_frames"]][::7] == pytest.approx([2, 4])
    card = report.main([str(tmp_path)]).read_text().partition('<div class="rollout">')[2]
    student, teacher = card.split("The teacher's context")
    assert (student.count("<img"), teacher.count("<img")) == (4, 8)
    assert "The student sees 4 frames" in student and "The teacher sees 8 frames of 64x32 (2.0 to 4.0 s)" in teacher
    context = re.search('class="context">(.*?)</pre>', teacher, re.S)[1]
    assert "It brightens." in context and "seconds" not in context


def test_the_estimate_counts_the_teachers_view_in_its_pass_and_in_evaluation():
    args = planned("--model_name_or_path=Qwen/Qwen3-VL-2B", "--rows_per_step=32", "--eval_ratio=0.1")
    family = family_of("Qwen3-VL-2B")
    without, with_view = (
        memory.phases(family, args, memory.Sizes.of(family, args), 500, 8500, 1, view) for view in (0, 8000)
    )
    assert {phase for phase in without if without[phase] != with_view[phase]} == {"teacher's pass", "evaluation"}
    # Four levels of features, each 2048 wide.
    assert (
        with_view["teacher's pass"]["features of the teacher's view"] == 32 * 8000 * 4 * 2048 * args.plan.dtype.itemsize
    )


@pytest.mark.parametrize("family", ["qwen3", "intern"])
def test_the_towers_estimate_is_near_the_bytes_that_it_holds(tiny, media, tmp_path, family):
    trainer = make_trainer(tiny(family), ROWS[:1], media, tmp_path)
    example = trainer.builder(trainer.train_dataset[0])
    tokens = sum(token in trainer.family.placeholder_ids for token in example.student.ids)
    with torch.no_grad(), LiveBytes() as live:
        before = live.now
        hidden.encode_frozen(trainer.model, trainer.family, example.student.visuals, example.pixels)
    assert 0.7 < memory.tower_bytes(trainer.family, trainer.args, tokens, 1) / (live.peak - before) < 2


@pytest.mark.parametrize(
    ("recipe", "lengths", "size"),
    [("sdpo_small_view", (400, 4400, 4096), 24), ("sdpo_clue_opsd", (17_500, 17_500, 16_384), 80)],
)
def test_a_recipe_fits_one_gpu_with_both_views_at_their_largest(recipe, lengths, size):
    args = planned(f"--config={recipe}", *["--video_dir=v", "--prompts_path=p"] * ("small" in recipe))
    said = memory_report(args, family_of(args.model_name_or_path.removeprefix("Qwen/")), *lengths)
    assert f"By this estimate it fits GPUs of {size} GB (--dry_run_gpu_gb)." in said
    documented = re.search(rf"`{recipe}` (?:needs )?(\d+) GB", (ROOT / "docs/results.md").read_text(encoding="utf-8"))
    assert gigabytes(said[0]) == pytest.approx(int(documented[1]), abs=0.55)


def tiny_run(tiny, recipe, folder, **settings):
    fixed = {name: SETTINGS[name] for name in ("bf16", "use_cpu", "report_to", "dataloader_num_workers")}
    small = {"max_steps": 1, "rows_per_step": 2, "max_completion_length": 4, "deepspeed": "", "save_strategy": "no"}
    paths = {"config": ROOT / f"recipes/{recipe}.yaml", "model_name_or_path": tiny(), "output_dir": folder}
    sdpo.main(flags(**paths, **fixed, **small | settings))
    return metrics(folder), rollouts(folder)


def test_the_small_view_recipe_learns_from_a_folder_of_videos(tiny, media, tmp_path):
    for name in ("long.mp4", "clock.mp4"):
        shutil.copy(media / name, tmp_path)
    (tmp_path / "prompts.txt").write_text("Describe it.\nWhat changes?")
    footage = {"video_dir": tmp_path, "prompts_path": tmp_path / "prompts.txt"}
    logged, [line, _] = tiny_run(tiny, "sdpo_small_view", tmp_path / "run", **footage, max_pixels=4096, eval_ratio=0.1)
    assert logged[-1]["loss"] > 0 and logged[-1]["rows_without_context"] == 0 and "eval_agreement" in logged[-1]
    assert line["view"].startswith("8 frames") and line["teacher_view"].startswith(("16 frames", "20 frames"))
    with pytest.raises(UserError, match=r"the videos in .* have no answers"):
        grpo.main(flags(model_name_or_path="unread", output_dir=tmp_path / "grpo", **SETTINGS, **footage))

    mixture = "{footage: {video_dir: ., prompts_path: prompts.txt, clip_seconds: 5}, rows: {jsonl_path: rows.jsonl}}"
    (tmp_path / "mixture.yaml").write_text(mixture)
    write_rows(tmp_path / "rows.jsonl", ROWS[:1])
    check_data.main([str(tmp_path / "mixture.yaml"), f"--export={tmp_path}/all.jsonl"])
    assert len((tmp_path / "all.jsonl").read_text().splitlines()) == 4 * 2 + 1
    with pytest.raises(UserError, match="SFT learns a row's answer"):
        sft.main(flags(model_name_or_path="unread", output_dir=tmp_path / "sft", mixture=tmp_path / "mixture.yaml"))


@needs_shared
@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_clue_recipe_shows_the_teacher_nextgqas_seconds_and_no_answer(tiny, tmp_path):
    """NExT-GQA's own videos are not at hand, so a real clip of 40 s stands in for each."""
    annotations = shutil.copytree(SHARED / "annotations/nextgqa", tmp_path / "nextgqa")
    rows = (annotations / "val.csv").read_text().splitlines()[:7]
    (annotations / "val.csv").write_text("\n".join(rows))
    for name in {row.split(",")[0] for row in rows[1:]}:
        shutil.copyfile(SHARED / "clips/cars.mp4", annotations / f"{name}.mp4")
    held_out = write_rows(tmp_path / "held_out.jsonl", [ROWS[0] | {"video": str(SHARED / "clips/cup.mp4")}])
    data = {"jsonl_path": annotations / "val.csv", "eval_jsonl_path": held_out, "max_video_tokens": 64}
    logged, lines = tiny_run(tiny, "sdpo_clue_opsd", tmp_path / "run", **data)
    assert logged[-1]["loss"] > 0 and "eval_teacher_accuracy" in logged[-1]
    assert any(line["teacher_frames"] for line in lines)
    assert all(not line.get("teacher_context") and "Correct" not in line["teacher_prompt"] for line in lines)

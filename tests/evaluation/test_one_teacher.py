"""`evaluate`, `ask` and training's own evaluation ask the same student and the same teacher."""

import pytest
from support.clips import ROOT, r2_row, write_rows
from support.runs import flags, train

from open_r1_video import ask, evaluate
from open_r1_video.data.formats.files import read_lines
from open_r1_video.errors import UserError
from open_r1_video.teacher.teacher import TEACHER

HELD_OUT = [r2_row(video, video, transcript="Left, she says. " * 9) for video in ("long.mp4", "other.mp4", "clock.mp4")]
SECTIONS = [f"{ROOT}/examples/transcript_section.py:Transcript"]


def responses(lines, field="response"):
    return [line[field] for line in lines]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["frozen", "ema", "external"])
def test_each_command_gives_the_same_replies(tiny, media, tmp_path, kind):
    teacher = {"teacher_model_path": tiny(seed=5, width=64)} if kind == "external" else {"teacher": kind}
    settings = {"max_steps": 2, "learning_rate": 5, "save_strategy": "steps", "context_sections": SECTIONS, **teacher}
    trainer = train(tiny(tied=False), [r2_row(0)], media, tmp_path / "run", **settings)
    trainer.save_model()
    data, builder = trainer.held_out_data(HELD_OUT), trainer.builder
    student = [record.response for record in trainer.held_out_records(data)]
    builder.family = trainer.weights.use(TEACHER).family
    own_teacher = [record.response for record in trainer.evaluator.replies(TEACHER, builder, data, data.samples)]

    rows = flags(
        jsonl_path=write_rows(tmp_path / "rows.jsonl", HELD_OUT), video_base_dir=media, dataloader_num_workers=0
    )
    gap = [
        *rows,
        *flags(model_name_or_path=tmp_path / "run", output_dir=tmp_path / "out", bf16=False, teacher_gap=True),
    ]
    evaluate.main(gap)
    assert responses(read_lines(tmp_path / "out/predictions.jsonl")) == student
    assert responses(read_lines(tmp_path / "out/predictions_teacher.jsonl")) == own_teacher
    ask.main([str(tmp_path / "run"), *rows, "--teacher", f"--output={tmp_path}/asked.jsonl"])
    asked = read_lines(tmp_path / "asked.jsonl")
    assert (responses(asked), responses(asked, "teacher_response")) == (student, own_teacher)

    evaluate.main([*gap, "--teacher=live"])  # the other teacher's saved replies must not stand in
    assert responses(read_lines(tmp_path / "out/predictions_teacher.jsonl")) != own_teacher


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher": "frozen"}, "--teacher needs --teacher_gap true"),
        ({"teacher_gap": True, "teacher": "ema", "teacher_model_path": "other"}, "is a frozen teacher"),
        ({"teacher_gap": True, "teacher_model_path": "other", "api_base": "http://127.0.0.1:9"}, "need a local model"),
    ],
)
def test_a_teachers_flag_takes_effect_or_is_refused(tiny, settings, message):
    with pytest.raises(UserError, match=message):
        evaluate.main(flags(model_name_or_path=tiny(), jsonl_path="rows.jsonl", **settings))

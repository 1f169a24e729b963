"""A resumed run has its checkpoint's rows and held-out clips, or is refused."""

import csv
import json
import shutil
from unittest import mock

import pytest
from PIL import Image
from support.clips import write_rows
from support.runs import SFT_SETTINGS

from open_r1_video.checkpoint import checkpoints, resuming
from open_r1_video.checkpoint.data_record import RECORD_FILE, DataRecord
from open_r1_video.engine.loader import RankBatches
from open_r1_video.errors import UserError
from open_r1_video.trainer import SFTConfig, SFTTrainer

ROWS = [{"id": f"q{at}", "question": f"What is {at}?", "answer": "That", "image": f"{at // 2}.png"} for at in range(16)]
SETTINGS = SFT_SETTINGS | {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "save_total_limit": None}
SETTINGS |= {"eval_ratio": 0.25, "eval_strategy": "no"}


def config(folder, **changes):
    paths = {"jsonl_path": str(folder / "data/rows.jsonl"), "output_dir": str(folder / "run")}
    return SFTConfig(**SETTINGS | paths | {"resume_from_checkpoint": "auto"} | changes)


def ids(data):
    return [sample.origin.id for sample in data.samples]


@pytest.fixture(scope="module")
def first(tiny, media, tmp_path_factory):
    """A run that was killed after its first step, and its trainer."""
    folder = tmp_path_factory.mktemp("first")
    (folder / "data").mkdir()
    for number in range(12):
        Image.new("RGB", (50, 70), (number, 0, 0)).save(folder / f"data/{number}.png")
    write_rows(folder / "data/rows.jsonl", ROWS)
    trainer = SFTTrainer(tiny(), args=config(folder))
    trainer.train()
    for step in (2, 3):
        shutil.rmtree(folder / f"run/checkpoint-{step}")
    return folder, trainer


@pytest.fixture
def folder(first, tmp_path):
    """Moved, as a whole."""
    return shutil.copytree(first[0], tmp_path / "moved")


def resume(folder, rows=None, **changes):
    """The rows, the held-out rows and the warnings with which the run would go on."""
    if rows:
        write_rows(folder / "data/rows.jsonl", rows)
    args = config(folder, **changes)
    args.resumed = resuming.checkpoint_to_resume(args)
    data, held_out = SFTTrainer.load_data(args)
    return (
        data,
        held_out,
        DataRecord(args, data, held_out, lambda: held_out).require_same(checkpoints.newest_whole(folder / "run")),
    )


def test_the_same_rows_elsewhere_in_another_format_and_template_are_the_same_data(first, folder):
    with (folder / "data/new.csv").open("w", newline="") as file:
        csv.writer(file).writerows([ROWS[0].keys(), *(row.values() for row in ROWS)])
    data, _, warnings = resume(folder, jsonl_path=str(folder / "data/new.csv"), prompt_template="Say: {question}")
    assert (ids(data), warnings) == (ids(first[1].train_dataset), [])


def test_another_seed_keeps_the_split(first, folder):
    _, held_out, warnings = resume(folder, seed=7)
    assert (ids(held_out), warnings) == (ids(first[1].eval_dataset), [])
    fresh = SFTTrainer.load_data(config(folder, seed=7, output_dir=str(folder / "new")))[1]
    assert ids(fresh) != ids(held_out)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows, at: rows[::-1], "in another order, starting at .*rows.jsonl, line"),
        (lambda rows, at: [*rows[:at], rows[at] | {"answer": "No"}, *rows[at + 1 :]], r"1 rows are new, .*\(id {id}\)"),
        (lambda rows, at: rows[:at] + rows[at + 1 :], "1 fewer rows are trained on, such as .* {id}"),
        (lambda rows, at: [{**rows[0], "id": "new", "image": "11.png"}, *rows], r"1 rows are new, .*\(id new\)"),
    ],
    ids=["reordered", "changed", "removed", "added"],
)
def test_other_rows_are_refused_by_name_and_if_meant_keep_the_held_out_clips(first, folder, edit, message):
    trained = first[1].train_dataset[0].origin
    rows = edit(ROWS, trained.number)
    with pytest.raises(UserError, match=f"{message.format(id=trained.id)}.*--allow_changed_data"):
        resume(folder, rows)
    _, held_out, [warning] = resume(folder, allow_changed_data=True)
    assert (set(ids(held_out)), "the training data has changed" in warning) == (set(ids(first[1].eval_dataset)), True)


def test_another_file_under_the_same_name_is_other_data(first, folder):
    with (folder / "data" / ROWS[first[1].train_dataset[0].origin.number]["image"]).open("ab") as file:
        file.write(b"more")
    with pytest.raises(UserError, match="2 rows are new, or differ in their text or media"):
        resume(folder)


def test_held_out_clips_do_not_move_into_training_unsaid(folder):
    with pytest.raises(UserError, match="2 rows about held-out clips are now trained on"):
        resume(folder, eval_ratio=0, max_train_samples=100)


def test_a_flag_that_takes_a_subset_says_by_itself_that_it_is_meant(folder):
    assert "9 fewer rows" in resume(folder, max_train_samples=5)[2][0]
    assert resume(folder, max_eval_samples=1)[2] == [
        "the evaluation rows have changed, so earlier scores do not compare"
    ]


def test_the_refusal_comes_before_the_model_loads_or_else_at_train(tiny, folder):
    write_rows(folder / "data/rows.jsonl", ROWS[::-1])
    with mock.patch.object(SFTTrainer, "make_model", None), pytest.raises(UserError, match="another order"):
        SFTTrainer(tiny(), args=config(folder))
    trainer = SFTTrainer(tiny(), args=config(folder, resume_from_checkpoint=None))
    with pytest.raises(UserError, match="another order"):
        trainer.train(resume_from_checkpoint=True)


def as_released(folder, skipped=()):
    """The first release kept no record, and had skipped these lines."""
    checkpoint = folder / "run/checkpoint-1"
    manifest = json.loads((checkpoint / checkpoints.MANIFEST).read_bytes())
    del manifest["files"][RECORD_FILE]
    (checkpoint / RECORD_FILE).unlink()
    (checkpoint / checkpoints.MANIFEST).write_text(json.dumps(manifest))
    lines = [{"id": line, "file": "old/rows.jsonl", "line": line, "reason": reason} for line, reason in skipped]
    write_rows(folder / "run/skipped.jsonl", lines)


def test_a_released_run_keeps_its_order_and_split_and_names_what_reads_differently(first, tiny, folder):
    before = first[1]
    refused, changed = (before.train_dataset[at].origin.number for at in (0, 5))
    rows = [*map(dict, ROWS), {"instruction": "Readable only now?", "output": "Yes", "image": "11.png"}]
    rows[refused]["question"] = "<image><image>Which?"
    rows[changed]["solution"] = "Something else"
    as_released(folder, [(17, "no `question`"), (changed + 1, "cannot read the image x.png")])

    data, held_out, [warning] = resume(folder, rows)

    def order(data):
        batches = RankBatches([1] * len(data), before.args, data.epochs)
        return [[data[at].origin.id for at in batch] for batch in batches]

    assert order(data) == [[name for name in batch if name != f"q{refused}"] for batch in order(before.train_dataset)]
    assert ids(held_out) == ids(before.eval_dataset)
    assert "disagree" in warning and f"(id q{changed})" in warning
    assert all(text in " ".join(data.warnings) for text in ("stay out", "line 17", f"(id q{refused}): its text has 2"))

    SFTTrainer(tiny(), args=config(folder)).train()  # today's checkpoints of that run resume in the same way
    again, _, warnings = resume(folder, max_steps=9)
    assert (order(again), warnings) == (order(data), [])


def test_a_released_run_refuses_another_number_of_rows(folder):
    as_released(folder)
    with pytest.raises(UserError, match="there were 14 training rows and are now"):
        resume(folder, ROWS[:-4])

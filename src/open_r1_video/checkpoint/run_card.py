"""What a model card says of a run: the card of an upload during training, and the parts that an export's shares.

Steps and scores come from the `WeightsRecord` beside the weights, and from nowhere else.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from open_r1_video.checkpoint.weights_record import WeightsRecord
from open_r1_video.scores.measures import MEASURES
from open_r1_video.scores.verdict import PREFIX, verdict_of

FILE = "README.md"
_METHODS = {
    "SDPO": "on-policy self-distillation (SDPO)",
    "GRPO": "group relative policy optimisation (GRPO)",
    "SFT": "supervised fine-tuning (SFT)",
    "Driving": "imitation of driving",
}
_TERMS = {
    "_gain": "A gain is the figure with a row's own video less that with another row's, which is the swapped figure.",
    "agreement": "Agreement grades a reply as if the teacher's were the right answer, which it may not be.",
    "rouge_l": "ROUGE-L counts the words that a reply shares with the answer, and not its meaning.",
    "imitation_loss": "The imitation loss and the likelihood gain are of the teacher's replies, in nats a token.",
}
Names = str | Sequence[str] | None


def upload_card(
    record: WeightsRecord,
    model_name: str,
    finetuned_from: str | None,
    language: Names = None,
    license: str | None = None,
    tags: Names = None,
    tasks: Names = None,
    dataset_tags: Names = None,
    dataset: Names = None,
    dataset_args: Names = None,
) -> str:
    """The keywords are those of `Trainer.create_model_card`. It shows no prompt, as the upload has none."""
    given = {"language": names_in(language), "license": license, "datasets": names_in(dataset_tags)}
    metadata = front_matter(
        record, finetuned_from, [*names_in(tags), *names_in(tasks)], library_name="transformers", **given
    )
    data = ", ".join([*names_in(dataset), *names_in(dataset_args)])
    return (
        f"{metadata}\n# {model_name}\n\nA video-language model{how_trained(record, finetuned_from)}.\n"
        + (f"Its data is {data}.\n" if data else "")
        + "The prompt that it was trained with is not in this repository: give it again as `--prompt_template`.\n\n"
        + scores_section(record)
    )


def names_in(given: Names) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def front_matter(record: WeightsRecord, base: str | None, tags: Sequence[str] = (), **more: object) -> str:
    method = [record.method.lower()] if record.method in _METHODS else []
    metadata = {
        **more,
        "base_model": base if base and "/" in base else None,  # the Hub refuses anything but one of its ids
        "tags": list(dict.fromkeys(["open-r1-video", *method, *tags])),
    }
    return f"---\n{yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)}---\n"


def how_trained(record: WeightsRecord, base: str | None) -> str:
    """As in ", trained from `base` by a method for 2 steps". What is not known is left out."""
    known = [
        base and f"from `{base}`",
        record.method and f"by {_METHODS.get(record.method, record.method)}",
        record.step and f"for {record.step} {'step' if record.step == 1 else 'steps'}",
    ]
    return " ".join([", trained", *map(str, filter(None, known))]) if any(known) else ""


def held_out_scores(record: WeightsRecord) -> list[dict[str, Any]]:
    """These weights' scores, after those from before training. None is partial, or of rows that were trained on."""
    lines = [{name: each[name] for name in each if not name.startswith("eval_trained_")} for each in record.evaluations]
    whole = [line for line in lines if "eval_rows" in line and not _is_partial(line)]
    own = next((line for line in whole if line["step"] == record.step), None)
    # A resumed run may have been given other rows.
    return [line for line in whole if own and line["eval_rows"] == own["eval_rows"]]


def scores_section(record: WeightsRecord, comparison: Mapping[str, Any] | None = None) -> str:
    """`comparison` is the table that `evaluate RUN` made of these weights."""
    against_base = ""
    if comparison:
        heading, *rows = comparison["lines"]
        against_base = f"\n## Against its base\n\n{comparison['verdict']}\n\n{_table(heading, rows)}\n"
        against_base += "`open-r1-video evaluate` measured this on the same rows. Its seconds depend on the machine.\n"
    if not (lines := held_out_scores(record)):
        return f"## Held-out scores\n\nNone were recorded for these weights.\n{against_base}"
    last = {name.removeprefix("eval_"): value for name, value in lines[-1].items() if name != "step"}
    names = sorted(filter(lambda name: _is_shown(name, last), last), key=lambda name: not name.endswith("_gain"))
    table = _table(
        ["", *(f"Step {line['step']}" if line["step"] else "Before training" for line in lines)],
        [[name, *(_shown(name, line.get(f"eval_{name}")) for line in lines)] for name in names],
    )
    if record.excludes_trained_videos:
        title, note = "Held-out scores", "These were measured during training, on the run's own held-out rows."
    else:
        title = "Scores during training"
        note = "The run did not check that its evaluation videos differ from its training videos, so these may be high."
    if skipped := lines[-1].get("eval_skipped_rows"):
        title, note = f"{title} (partial)", f"{note} They leave out {skipped:g} rows that could not be read."
    verdict = verdict_of(lines[-1])
    opening = f"**{verdict.headline}** {verdict.evidence}\n\n" if verdict else ""
    terms = " ".join(text for word, text in _TERMS.items() if any(word in name for name in names))
    closing = f"{note} They are not a public benchmark's. {terms}".strip()
    return f"## {title}\n\n{opening}{table}\n{closing}\n{against_base}"


def _is_shown(name: str, scores: Mapping[str, Any]) -> bool:
    """A model that ignores the video can agree with its teacher, so that figure never stands without its control."""
    if name.startswith(PREFIX) or (name.endswith("_rows") and name != "skipped_rows"):
        return False
    return "agreement" not in name or "agreement_gain" in scores


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *rows))


def _is_partial(line: Mapping[str, Any]) -> bool:
    """Earlier releases scored a failed judge call as 0, and only counted the failures."""
    return any("_partial_" in name or (name.endswith("judge_failures") and value) for name, value in line.items())


def _shown(name: str, value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.1%}" if name.removesuffix("_gain").endswith((*MEASURES, "_rate")) else f"{value:.4g}"

"""A score with holes is refused, unless the user asks for it. It is then marked as partial, with the reasons."""

import re
from collections.abc import Sequence

from open_r1_video.data.dataset import SampleSet, Skip
from open_r1_video.errors import UserError
from open_r1_video.evaluation.benchmarks.catalog import BENCHMARKS
from open_r1_video.scores.records import Json, Records
from open_r1_video.settings.secrets import public_url

FORMAT_VERSION = 2  # of summary.json, since when it says whether it is partial
ASK_FOR_PARTIAL = "--allow_partial true"


class IncompleteError(UserError):
    """Some rows have no score. Other benchmarks of the same command can still be scored."""


def lost(data: SampleSet) -> list[Skip]:
    """A few rows without an answer are no hole, as no model can be scored on them. Many suggest a misread field."""
    others = [skip for skip in data.skipped if not skip.reason.startswith("no answer to grade")]
    return others if len(data.skipped) - len(others) <= data.skip_limit(0.1) else data.skipped


def skipped_line(skip: Skip) -> Json:
    """The reason may quote a signed URL."""
    return skip.record() | {"reason": re.sub(r"\w+://\S+", lambda url: public_url(url[0]), skip.reason)}


def in_skipped(skipped: Sequence[Skip]) -> dict[str, str]:
    """What a summary says of the hole, and its first example."""
    if not skipped:
        return {}
    return {f"{len(skipped)} rows were skipped": f"{skipped[0].origin}: {skipped_line(skipped[0])['reason']}"}


def in_records(records: Records) -> dict[str, str]:
    found = {}
    if missing := [record for record in records if record.missing]:
        found[f"{len({record.key for record in missing})} rows have no prediction"] = f"id {missing[0].id}"
    if failed := [record for record in records if record.judge_error]:
        found[f"the judge failed on {len(failed)} replies"] = f"id {failed[0].id}: {failed[0].judge_error}"
    return found


def partial_reasons(summary: Json, records: Records = ()) -> list[str]:
    """Why a saved score is partial; nothing if it is whole. Earlier releases saved only the counts."""
    if "format_version" in summary:
        return list(summary.get("partial", ()))
    reasons = unmarked_holes(summary, records)
    limit = summary.get("settings", {}).get("max_eval_samples")
    if limit and summary.get("rows", 0) + summary.get("skipped", 0) >= limit:
        reasons.append(f"a subset of {limit} rows")
    return reasons


def unmarked_holes(summary: Json, records: Records) -> list[str]:
    """The holes of a saved score for which nobody asked."""
    if "format_version" in summary:
        return []
    reasons, settings, skipped = list(in_records(records)), summary.get("settings", {}), summary.get("skipped", 0)
    if not records and summary.get("judge_failures"):
        reasons.append(f"the judge failed on {summary['judge_failures']} replies")
    if skipped:
        reasons.append(f"{skipped} rows were skipped")
    benchmark = BENCHMARKS.get(str(settings.get("benchmark")))
    rows = summary.get("rows", 0) + skipped
    if benchmark and not settings.get("max_eval_samples") and 0 < rows < benchmark.published_rows:
        reasons.append(f"{rows} of the {benchmark.published_rows} published rows")
    return reasons


def mark(reasons: Sequence[str]) -> str:
    """To follow a score wherever it is printed."""
    return f" [PARTIAL: {'; '.join(reasons)}]" if reasons else ""

"""What is logged of a scored rollout: its share of the metrics, and for a few, all that the report shows."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from open_r1_video.data.media.shown import describe_shown, shown_in, thumbnails
from open_r1_video.generation.rollout import Rollout
from open_r1_video.losses.terms import Metrics
from open_r1_video.models.prompts import Prompt, PromptEncoder
from open_r1_video.runs.page import added_text
from open_r1_video.runs.step_log import RowResult
from open_r1_video.tasks.text import ROUGE_L

TOP_TOKENS = 3  # of the teacher's, at each position of a logged rollout
VIEW_COUNTS = ("rows_without_evidence", "evidence_clamped", "evidence_unused", "views_shrunk")
_LONGEST_CHARACTER = 4  # in tokens, as UTF-8 has at most four bytes to one


def rollout_results(
    rollouts: Sequence[Rollout], metrics: Metrics, encode: PromptEncoder, leak_phrases: Sequence[str] = ()
) -> list[RowResult]:
    """One for each rollout of a micro-batch, from the per-token metrics of its loss."""
    lengths = [len(rollout.completion) for rollout in rollouts]
    split = {name: values.cpu().split(lengths) for name, values in metrics.items() if lengths}
    results = []
    for at, rollout in enumerate(rollouts):
        own = {name: values[at] for name, values in split.items()}
        results.append(_measure(rollout, own, encode, leak_phrases))
        if rollout.logged:
            results[-1].sample = _describe(rollout, own, encode)
    return results


def _measure(rollout: Rollout, metrics: Metrics, encode: PromptEncoder, leak_phrases: Sequence[str]) -> RowResult:
    example, reply = rollout.example, rollout.reply
    thought = rollout.thinking_tokens(encode.family.tokenizer)
    result = RowResult(example.origin, rollout.generation, {}, {})
    result.row_values = {
        "completion_length": len(rollout.completion),
        "thinking_length": thought,
        "prompt_length": len(example.student.ids),
        "truncated_rate": reply.truncated,
    }
    if rollout.teacher_states is None:  # a reply that the teacher wrote says nothing of the student
        accuracy = {} if reply.score is None or ROUGE_L in reply.metrics else {"accuracy": reply.score}
        result.row_values |= {f"rollout_{name}": value for name, value in {**accuracy, **reply.metrics}.items()}
    per_token = {name: values for name, values in metrics.items() if values.ndim == 1 and name != "log_prob"}
    if (divergence := metrics.get("js_divergence")) is not None:
        per_token.update(thinking_divergence=divergence[:thought], answer_divergence=divergence[thought:])
        result.row_values.update(
            teacher_prompt_length=len(example.teacher.ids), context_leak_rate=rollout.leaks(leak_phrases)
        )
        result.counts = {
            "context_truncated": int(example.context_truncated),
            "rows_without_context": int(example.teacher.turns == example.student.turns),
            **{name: int(name in example.view_notes) for name in VIEW_COUNTS if rollout.sample.view},
        }
    result.token_sums = {name: (values.sum().item(), len(values)) for name, values in per_token.items() if len(values)}
    return result


def _describe(rollout: Rollout, metrics: Metrics, encode: PromptEncoder) -> dict[str, object]:
    """A line of rollouts.jsonl. Its frames are JPEG data here, and become files."""
    example, tokenizer = rollout.example, encode.family.tokenizer
    line = {
        "id": example.origin.id,
        "generation": rollout.generation,
        "student_prompt": encode.readable(example.student.ids),
        "completion": tokenizer.decode(rollout.completion),
        "answer": rollout.sample.answer or None,
        "score": rollout.reply.score,
        "completion_ids": rollout.completion,
        "frames": thumbnails(example.student.visuals, example.pixels),
        "view": describe_shown(shown_in(example.student.visuals)),
        **({} if rollout.teacher_states is None else {"from_teacher": True}),
    }
    if "js_divergence" not in metrics:
        return line
    top_tokens = zip(metrics["teacher_top_ids"].tolist(), metrics["teacher_top_probs"].tolist(), strict=True)
    student, teacher = example.student, example.teacher
    if teacher.visuals[: len(student.visuals)] != student.visuals:  # the prompts then differ in their frames' times too
        line["teacher_context"] = added_text(_text(student), _text(teacher))
    shown = {visual.media for visual in student.visuals}
    return {
        **line,
        "teacher_prompt": encode.readable(example.teacher.ids),
        "token_divergence": metrics["js_divergence"].tolist(),
        "tokens": token_texts(tokenizer, rollout.completion),
        "teacher_top": [
            [[tokenizer.decode([token]), round(chance, 4)] for token, chance in zip(*each, strict=True)]
            for each in top_tokens
        ],
        "teacher_frames": thumbnails([v for v in teacher.visuals if v.media not in shown], example.pixels),
        "teacher_view": describe_shown(shown_in(teacher.visuals)),
    }


def token_texts(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> list[str]:
    """Each token's text. A character that spans several tokens goes to the last of them."""
    texts, start = [], 0
    for end in range(1, len(ids) + 1):
        piece = str(tokenizer.decode(ids[start:end]))
        unfinished = piece.endswith("\ufffd") and end - start < _LONGEST_CHARACTER and end < len(ids)
        texts.append("" if unfinished else piece)
        start = start if unfinished else end
    return texts


def _text(prompt: Prompt) -> str:
    return "".join(part for turn in prompt.turns for part in turn.parts if isinstance(part, str))

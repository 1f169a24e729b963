"""What is logged of a scored rollout: its share of the metrics, and for a few, all that the report shows."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from open_r1_video.data.media.visuals import Visual
from open_r1_video.models.examples import Example
from open_r1_video.models.prompts import PromptEncoder
from open_r1_video.trainer.chunked_loss import Positions
from open_r1_video.trainer.rollouts import Rollout
from open_r1_video.trainer.step_log import RowResult

ALTERNATIVES = 3
_THUMBNAILS = 8
_THUMBNAIL_SIZE = 160, 96
_LONGEST_CHARACTER = 4  # in tokens, as UTF-8 has at most four bytes to one


def measure(rollout: Rollout, found: Positions | None, encode: PromptEncoder, leak_phrases: Sequence[str]) -> RowResult:
    """`found` is None where there is no teacher."""
    example, reply = rollout.example, rollout.reply
    thought = rollout.thinking_tokens(encode.family.tokenizer, encode.opens_thought)
    result = RowResult(example.origin, rollout.generation, {}, {})
    result.row_values = {
        "completion_length": len(rollout.completion),
        "thinking_length": thought,
        "prompt_length": len(example.student.ids),
        "truncated_rate": reply.truncated,
        **({} if reply.score is None else {"rollout_accuracy": reply.score}),
    }
    if found:
        by_token = {
            "js_divergence": found.js,
            "thinking_divergence": found.js[:thought],
            "answer_divergence": found.js[thought:],
            "entropy": found.entropy,
            "teacher_entropy": found.teacher_entropy,
        }
        result.token_sums = {
            name: (values.sum().item(), len(values)) for name, values in by_token.items() if len(values)
        }
        result.row_values.update(
            teacher_prompt_length=len(example.teacher.ids), context_leak_rate=rollout.leaks(leak_phrases)
        )
        result.counts = {
            "context_truncated": int(example.context_truncated),
            "rows_without_context": int(example.teacher.turns == example.student.turns),
        }
    return result


def describe(rollout: Rollout, found: Positions | None, encode: PromptEncoder) -> dict[str, Any]:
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
        "frames": _thumbnails(example, example.student.visuals),
    }
    if not found:
        return line
    alternatives = zip(found.teacher_top_ids.tolist(), found.teacher_top_probs.tolist(), strict=True)
    shown = {visual.media for visual in example.student.visuals}
    return {
        **line,
        "teacher_prompt": encode.readable(example.teacher.ids),
        "token_divergence": found.js.tolist(),
        "tokens": token_texts(tokenizer, rollout.completion),
        "teacher_top": [
            [[tokenizer.decode([token]), round(chance, 4)] for token, chance in zip(*each, strict=True)]
            for each in alternatives
        ],
        "teacher_frames": _thumbnails(example, [v for v in example.teacher.visuals if v.media not in shown]),
    }


def token_texts(tokenizer: Any, ids: list[int]) -> list[str]:
    """Each token's text. A character that spans several tokens goes to the last of them."""
    texts, start = [], 0
    for end in range(1, len(ids) + 1):
        piece = tokenizer.decode(ids[start:end])
        unfinished = piece.endswith("\ufffd") and end - start < _LONGEST_CHARACTER and end < len(ids)
        texts.append("" if unfinished else piece)
        start = start if unfinished else end
    return texts


def _thumbnails(example: Example, visuals: Sequence[Visual]) -> list[dict[str, Any]]:
    frames = [each for v in visuals for each in zip(example.pixels[v], v.times or [None], strict=True)]
    thumbnails = []
    for at in np.linspace(0, len(frames) - 1, min(len(frames), _THUMBNAILS)).round().astype(int):
        image, data = Image.fromarray(frames[at][0]), io.BytesIO()
        image.thumbnail(_THUMBNAIL_SIZE)
        image.save(data, "JPEG", quality=70)
        thumbnails.append({"seconds": frames[at][1], "jpeg": data.getvalue()})
    return thumbnails

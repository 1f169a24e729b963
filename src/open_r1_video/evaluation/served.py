"""Replies from an OpenAI-compatible server. A video is sent as its frames, each after its time."""

import base64
import http.client
import io
import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image

from open_r1_video.data.dataset import Skip
from open_r1_video.data.grading import is_unfinished
from open_r1_video.data.media.video import Size
from open_r1_video.data.media.visuals import Visual
from open_r1_video.data.samples import Sample
from open_r1_video.data.text import closes_thought
from open_r1_video.errors import RowError, UserError, one_line
from open_r1_video.evaluation.config import EvaluateConfig
from open_r1_video.generation.answering import FORCED_TOKENS, result_of
from open_r1_video.models.prompts import THOUGHT_END, Prompt
from open_r1_video.models.qwen import fit_to_grid
from open_r1_video.teacher.prompts import TeacherExampleBuilder

_TRIES = 4
_ASK_AGAIN = "Stop thinking. Give only your final answer, inside <answer> </answer> tags."


class _Frames:
    """Stands in for a model family, whose processor is on the server. Frames are chosen and sized as for Qwen3-VL."""

    token_side, frames_per_group, least_frame_tokens = 32, 2, 1

    def fit_size(self, size: Size, min_pixels: int, max_pixels: int) -> Size:
        return fit_to_grid(size, self.token_side, min_pixels, max_pixels)

    fit_frame = fit_size


class ServedModel:
    def __init__(self, args: EvaluateConfig) -> None:
        self.args = args
        family: Any = _Frames()
        self.builder = TeacherExampleBuilder(family, args, args, encode=lambda turns: Prompt([], tuple(turns)))
        self.name = args.model_name_or_path
        if not self.name:
            names = [each["id"] for each in self._request("models", None).get("data", [])]
            if len(names) != 1:
                raise UserError(f"choose one of the server's models with --model_name_or_path: {', '.join(names)}")
            self.name = names[0]

    def identity(self) -> Any:
        return self.name

    def answer(self, samples: Sequence[Sample], with_context: bool) -> Iterator[dict[str, Any] | Skip]:
        pool = ThreadPoolExecutor(self.args.per_device_eval_batch_size)
        try:
            yield from pool.map(self._answer, samples)
        finally:
            pool.shutdown(cancel_futures=True)

    def _answer(self, sample: Sample) -> dict[str, Any] | Skip:
        example = self.builder(sample)
        if isinstance(example, Skip):
            return example
        messages: list[dict[str, Any]] = [
            {"role": turn.role, "content": [item for part in turn.parts for item in _items(part, example.pixels)]}
            for turn in example.teacher.turns
        ]
        try:
            reply, truncated = self._chat(messages, self.args.max_completion_length)
            # The server's template may have opened a thought, so a reply that was cut off before any tag is one.
            opened = truncated and self.args.mode == "thinking" and "<answer" not in reply and not closes_thought(reply)
            result = result_of(sample, reply, truncated, opened)
            if self.args.force_answer and result["prediction"] is None and (truncated or is_unfinished(reply, opened)):
                again = [*messages, {"role": "assistant", "content": reply}, {"role": "user", "content": _ASK_AGAIN}]
                final = self._chat(again, max(self.args.max_completion_length, FORCED_TOKENS))[0]
                reply += (THOUGHT_END if is_unfinished(reply, opened) else "\n") + final
                result = {**result_of(sample, reply, truncated, opened), "forced": True}
        except RowError as error:
            return Skip(sample.origin, one_line(error))
        return result

    def _chat(self, messages: list[dict[str, Any]], limit: int) -> tuple[str, bool]:
        body = {"model": self.name, "messages": messages, "max_tokens": limit, "temperature": 0, "stream": False}
        answered = self._request("chat/completions", body)
        try:
            choice = answered["choices"][0]
            message, truncated = choice["message"], choice.get("finish_reason") == "length"
            reply, thought = message.get("content") or "", message.get("reasoning_content") or message.get("reasoning")
        except (KeyError, IndexError, TypeError, AttributeError):
            raise UserError(f"{self.args.api_base} gave no chat completion: {str(answered)[:200]}") from None
        if thought:  # a server that parses thoughts takes their tags away
            reply = f"<think>{thought}" + (f"</think>{reply}" if reply or not truncated else "")
        return reply, truncated

    def _request(self, path: str, body: Any) -> Any:
        url, problem = f"{str(self.args.api_base).rstrip('/')}/{path}", ""
        request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
        if key := os.environ.get("OPENAI_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        for attempt in range(_TRIES):
            time.sleep(attempt**2 / 2)
            try:
                with urllib.request.urlopen(request, timeout=self.args.api_timeout) as response:
                    return json.load(response)
            except urllib.error.HTTPError as error:
                problem = f"{error.code} {one_line(error.read(500).decode(errors='replace'))}"
                if error.code in (400, 413, 422):
                    raise RowError(f"the server refuses it: {problem}") from None
                if error.code < 500 and error.code not in (408, 429):
                    break
            except (OSError, ValueError, http.client.HTTPException) as error:
                problem = one_line(error)
        raise UserError(f"no reply from {url}: {problem}. The same command goes on from here")


def _items(part: str | Visual, pixels: Any) -> Iterator[dict[str, Any]]:
    if isinstance(part, str):
        yield {"type": "text", "text": part}
        return
    for at, frame in enumerate(pixels[part]):
        if part.kind == "video":
            yield {"type": "text", "text": f"<{part.times[at]:.1f} seconds>"}
        yield {"type": "image_url", "image_url": {"url": _data_url(frame)}}


def _data_url(frame: np.ndarray) -> str:
    data = io.BytesIO()
    Image.fromarray(frame).save(data, "JPEG", quality=95)
    return "data:image/jpeg;base64," + base64.b64encode(data.getvalue()).decode()

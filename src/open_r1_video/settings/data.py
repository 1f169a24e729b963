"""Where a command's rows are, and how to read them."""

import codecs
from dataclasses import dataclass

from open_r1_video.errors import UserError, require_at_least, require_one_of, require_positive
from open_r1_video.settings.fields import Settings, listed, setting, several
from open_r1_video.settings.mixture import read_mixture

ANSWER_FORMATS = ("auto", "letter", "text", "index0", "index1", "seconds", "clip_seconds", "frames")


@dataclass
class DataConfig(Settings):
    jsonl_path: str | None = several("One or more data files: JSON, JSON Lines, CSV or Parquet.")
    video_base_dir: str | None = several(
        "Where media paths start, for all data files or for each; by default beside the file."
    )
    field_map: str | None = several("Your names for our fields, such as question=my_question video=my_clip.")
    answer_format: str = setting(
        "auto", "For options: letter, text, index0 or index1. For spans: seconds, clip_seconds or frames."
    )
    encoding: str | None = setting(None, "The files' encoding, where it is not Unicode.")
    video_extension: str | None = setting(None, "The extension of videos that are not found under their own.")
    frames_fps: float = setting(1.0, "The frame rate of videos that are folders or lists of frames.")
    allow_urls: bool = setting(False, "Fetch media that rows name by an http or https URL.")
    mixture: str | None = setting(None, "In place of --jsonl_path: a YAML file of sources, with their weights.")
    video_dir: str | None = setting(None, "In place of --jsonl_path: a folder of unlabelled videos, at any depth.")
    prompts_path: str | None = setting(None, "A file of prompts, one on each line, to ask of each of those videos.")
    clip_seconds: float | None = setting(None, "Cut those videos into clips of this many seconds.")

    def check(self) -> None:
        require_one_of(self, "answer_format", ANSWER_FORMATS)
        require_positive(self, "frames_fps")
        if self.mixture and self.jsonl_path:
            raise UserError("give either --jsonl_path or --mixture, which can list the same files")
        self._check_footage()
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"--encoding {self.encoding} is unknown; cp1252 and gb18030 are common") from None

    def _check_footage(self) -> None:
        if not self.video_dir:
            if self.prompts_path or self.clip_seconds is not None:
                flag = "prompts_path" if self.prompts_path else "clip_seconds"
                raise UserError(f"--{flag} needs --video_dir, a folder of unlabelled videos")
            return
        if self.jsonl_path or self.mixture:
            raise UserError(
                f"give either --video_dir, for unlabelled videos, or --{'mixture' if self.mixture else 'jsonl_path'}, "
                "whose videos --video_base_dir finds. A mixture can list both kinds"
            )
        if not self.prompts_path:
            raise UserError("--video_dir needs --prompts_path, a file with one prompt on each line")
        if self.clip_seconds is not None:
            require_positive(self, "clip_seconds")
            require_at_least(self, 0.1, "clip_seconds")

    def derive(self) -> dict[str, object]:
        """One path is recorded as text, and several as a list. A mixture is recorded whole, as its file may change."""
        given = {"jsonl_path": listed(self.jsonl_path), "video_base_dir": listed(self.video_base_dir)}
        derived = {name: paths if len(paths) > 1 else next(iter(paths), None) for name, paths in given.items()}
        derived |= {name: next(iter(listed(getattr(self, name))), None) for name in ("video_dir", "prompts_path")}
        return {**derived, "mixture": read_mixture(self.mixture, "--mixture") if self.mixture else None}

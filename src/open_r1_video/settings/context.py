"""What the teacher is shown: its view of a row's media, and which of the row's annotations."""

from dataclasses import dataclass, fields

from open_r1_video.errors import UserError, require_at_least, require_one_of, require_positive
from open_r1_video.settings.fields import Settings, setting


@dataclass(kw_only=True)
class TeacherView(Settings):
    teacher_video: str = setting("full", "full, or evidence: only the row's spans and its evidence_box.")
    teacher_fps: float | None = setting(None, "The teacher's own --fps.")
    teacher_max_frames: int | None = setting(None, "The teacher's own --max_frames.")
    teacher_max_pixels: int | None = setting(None, "The teacher's own --max_pixels.")
    teacher_max_video_tokens: int | None = setting(None, "The teacher's own --max_video_tokens.")
    grounding_as_evidence: bool = setting(False, "Use a grounding row's spans, which are its answer, as evidence.")

    def check(self) -> None:
        require_one_of(self, "teacher_video", ("full", "evidence"))
        require_at_least(self, 1, "teacher_max_frames", "teacher_max_pixels", "teacher_max_video_tokens")
        if self.teacher_fps is not None:
            require_positive(self, "teacher_fps")
        if self.grounding_as_evidence and self.teacher_video != "evidence":
            raise UserError("--grounding_as_evidence needs --teacher_video evidence")

    def view_flags(self) -> list[str]:
        """Those that are set. With none, the teacher has the student's view."""
        return [each.name for each in fields(TeacherView) if getattr(self, each.name) != each.default]

    def without(self, *flags: str) -> "TeacherView":
        dropped = {*flags, *(["grounding_as_evidence"] if "teacher_video" in flags else [])}
        return TeacherView(**{name: getattr(self, name) for name in self.view_flags() if name not in dropped})


@dataclass
class TeacherContextConfig(TeacherView):
    include_answer: bool = setting(True, "Show the teacher the correct answer.")
    include_temporal_text: bool = setting(True, "Show the teacher the key moments' descriptions.")
    include_temporal_video: bool = setting(False, "Show the teacher frames from the key moments.")
    include_reasoning: bool = setting(True, "Show the teacher the reference reasoning.")
    temporal_frames_count: int = setting(4, "Key frames for each time range.")
    point_frames_count: int = setting(4, "Key frames for each time point.")
    point_frames_range: float = setting(1.0, "Seconds on either side of a time point.")
    max_temporal_segments: int = setting(5, "Use the earliest this many moments that have a description.")
    teacher_frame_max_pixels: int | None = setting(None, "Bound on a key frame; by default the student's frame size.")
    temporal_fps: float | None = setting(None, "Key frames for each second of a range, in place of a fixed count.")
    temporal_max_frames: int | None = setting(None, "The most that a range gets at that rate; by default 8.")
    max_total_extra_frames: int | None = setting(None, "Above this many key frames, thin each moment in proportion.")

    def check(self) -> None:
        require_at_least(self, 1, "temporal_frames_count", "point_frames_count", "teacher_frame_max_pixels")
        require_at_least(self, 1, "temporal_max_frames", "max_total_extra_frames")
        if self.temporal_fps is not None:
            require_positive(self, "temporal_fps")
        require_at_least(self, 0, "point_frames_range", "max_temporal_segments")

"""Which of a row's annotations the teacher is shown."""

from dataclasses import dataclass

from open_r1_video.errors import require_at_least, require_positive
from open_r1_video.settings.fields import Settings, setting


@dataclass
class TeacherContextConfig(Settings):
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

"""A context section: the teacher reads a transcript of the video, which the student has to do without.

    python src/open_r1_video/sdpo.py --context_sections examples/transcript_section.py:Transcript ...

In Python, give `context_sections=[Transcript()]` to `SDPOTrainer` or `GRPOTrainer`.
"""

from open_r1_video.data.samples import Sample
from open_r1_video.teacher.section import ContextSection


class Transcript(ContextSection):
    heading = "[Transcript]\nThis is what is said in the video:\n"

    def from_row(self, sample: Sample) -> str | None:
        """A row without one gets no such section. A prompt that is too long loses the transcript's end."""
        return sample.row.get("transcript")

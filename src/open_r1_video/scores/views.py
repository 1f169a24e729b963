"""Advice for a student that gains nothing from its video: the smallest view, up to the teacher's, that would."""

from collections.abc import Callable, Iterator

from open_r1_video.scores.measures import FEWEST_VIDEOS, gain, lead_measure
from open_r1_video.scores.records import Records
from open_r1_video.scores.statistics import describe_difference
from open_r1_video.settings.context import TeacherView
from open_r1_video.settings.prompts import View

PROBED_ROWS = 128  # at most, as each view that is tried costs an evaluation
_BUDGET = ("fps", "max_frames", "max_pixels", "max_video_tokens")
_NEAR_ZERO = 0.1


def advice_on_view(student: Records, own: View, teachers: TeacherView, ask: Callable[[TeacherView], Records]) -> str:
    """Empty unless the student is nearly blind. `ask` gives its records, with their control, under another view."""
    measure, views = lead_measure(student), list(_halved_views(own, teachers))
    found = gain(student, measure) if measure else None
    if not measure or not found or not views or found["videos"] < FEWEST_VIDEOS:
        return ""
    if found["interval"][0] > 0 or found["difference"] >= _NEAR_ZERO:
        return ""

    def gain_with(view: TeacherView) -> str:
        better = gain(ask(view), measure)
        return describe_difference(better) if better and better["interval"][0] > 0 else ""

    smallest = None
    for view in views[1:]:
        if not (worth := gain_with(view)):
            break
        smallest = view, worth
    if not smallest and (worth := gain_with(views[0])):  # the teacher's own costs most, so it is tried last
        smallest = views[0], worth
    blind = f"The student hardly uses its video: its gain over a swapped one is {describe_difference(found)}."
    if not smallest:
        return f"{blind} No view up to the teacher's shows a gain either, so the questions may not need the video."
    view, worth = smallest
    flags = " ".join(f"--{name.removeprefix('teacher_')} {getattr(view, name):.10g}" for name in view.view_flags())
    return f"{blind} The smallest view tried that has one is {flags}, with {worth}. A blind student may still learn."


def _halved_views(own: View, teachers: TeacherView) -> Iterator[TeacherView]:
    """The teacher's budget, then half of it, and so on for as long as some part is above the student's."""
    budget = {name: value for name in _BUDGET if (value := getattr(teachers, f"teacher_{name}"))}
    while above := {name: value for name, value in budget.items() if value > getattr(own, name)}:
        yield TeacherView(**{f"teacher_{name}": value for name, value in above.items()})
        budget = {name: value / 2 if name == "fps" else value // 2 for name, value in above.items()}

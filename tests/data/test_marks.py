"""`<video>` and `<image>` marks in prebuilt prompts, and other trainers' content items."""

import pytest

from open_r1_video.data.media.locator import Locator
from open_r1_video.data.messages import Media, parse_prompt
from open_r1_video.errors import RowError

VIDEO, IMAGE = Media("video", "/a.mp4"), Media("image", "/b.png")


def parts(prompt, *media):
    return [
        part if isinstance(part, str) else part.source for part in parse_prompt(prompt, media, Locator("/"))[-1].parts
    ]


@pytest.mark.parametrize(
    ("prompt", "media", "expected"),
    [
        ("<image>Name the tool.", [IMAGE], ["/b.png", "Name the tool."]),
        ("Is <image> in <video>?", [VIDEO, IMAGE], ["Is ", "/b.png", " in ", "/a.mp4", "?"]),
        ("<video>Compare.", [VIDEO, IMAGE], ["/a.mp4", "/b.png", "Compare."]),
        ("What is the <video> tag for?", [IMAGE], ["/b.png", "What is the <video> tag for?"]),
    ],
)
def test_a_mark_is_replaced_by_the_rows_media(prompt, media, expected):
    assert parts(prompt, *media) == expected


@pytest.mark.parametrize(("media", "reason"), [([VIDEO], "2 <video> or <image> marks"), ([], "has no `video`")])
def test_more_marks_than_media_are_refused(media, reason):
    with pytest.raises(RowError, match=reason):
        parts("<video><video>Which is longer?", *media)


def test_items_may_keep_their_content_under_value():
    content = [{"type": "image_url", "value": "b.png"}, {"type": "text", "value": "What?"}]
    assert parts([{"role": "user", "content": content}]) == ["/b.png", "What?"]

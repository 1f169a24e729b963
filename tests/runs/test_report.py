"""report.py, in a real browser."""

import os
import shutil
import sys

import pytest
from playwright.sync_api import sync_playwright
from support.clips import ROOT, r2_row
from support.runs import metrics, rollouts, run, scripted_replies, train

from open_r1_video import report
from open_r1_video.data.formats.files import write_lines
from open_r1_video.errors import UserError

MARKUP = """</pre></title></script><script>document.title="x"</script><img id=planted src=x>"'&amp;{{ 7*7 }}"""


@pytest.fixture(scope="module")
def finished(tiny, media, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "<b id=planted>run"
    rows = [r2_row(MARKUP, question=MARKUP, temporal_grounding={"00:01": MARKUP}), r2_row("plain", "long.mp4")]
    extras = {"eval_dataset": [r2_row(0, "other.mp4")]}
    with scripted_replies([f"{MARKUP} 视频<|im_end|>"] * 2):
        train(tiny(), rows, media, folder, extras=extras, max_steps=3, include_temporal_video=True, run_name=MARKUP)
    return folder


@pytest.fixture
def open_page():
    browser_path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not browser_path:
        pytest.skip("no chromium on the PATH; install it, or name one with CHROMIUM")
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=browser_path).new_page(), []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))

        def open_page(path):
            events.clear()
            page.goto(path.as_uri())
            assert [event for event in events if not event.startswith("data:")] == [page.url]
            assert page.locator("#planted, script").count() == 0
            return page

        yield open_page


@pytest.mark.slow
def test_it_shows_curves_warnings_frames_and_coloured_tokens_and_text_stays_text(finished, open_page, tmp_path):
    run([sys.executable, ROOT / "src/open_r1_video/report.py", finished])
    page = open_page(shutil.move(finished / "report.html", tmp_path / "moved.html"))
    assert page.locator("h1").inner_text() == finished.name
    assert "no advantage to teach" in page.locator(".warning").inner_text()
    assert len(page.locator("svg[aria-label=Loss] polyline").first.get_attribute("points").split()) == 3
    assert page.locator(".rollout").count() == len(rollouts(finished)) == 6

    card, line = page.locator(".rollout").first, rollouts(finished)[-2]
    assert card.locator("h3").text_content() == MARKUP
    assert card.locator(".reply").text_content() == line["completion"]
    context = card.locator(".context").text_content()
    assert (context.startswith("[Key Temporal Frames]"), MARKUP in context, context.endswith("left one.")) == (
        True,
    ) * 3
    assert card.locator("img").evaluate_all("all => all.map(image => image.naturalWidth > 0)") == [True] * 5

    values = line["token_divergence"]
    heats = card.locator(".token").evaluate_all(
        "all => all.map(t => +getComputedStyle(t).backgroundColor.match(/[\\d.]+/g)[3])"
    )
    assert [heat for _, heat in sorted(zip(values, heats, strict=True))] == sorted(heats)
    assert min(heats) < max(heats)
    token, tip = card.locator(".token").nth(1), "token => getComputedStyle(token, '::after').content"
    assert token.evaluate(tip) == "none"
    token.hover()
    assert f"JSD {values[1]:.3f}" in token.evaluate(tip)
    assert all(repr(text) in token.get_attribute("data-tip") for text, _ in line["teacher_top"][1])


@pytest.mark.slow
def test_a_run_in_progress_is_compared_with_a_finished_one(finished, open_page, tmp_path):
    other = shutil.copytree(finished, tmp_path / "other")
    (other / "config.yaml").write_text((other / "config.yaml").read_text().replace("max_frames: 32", "max_frames: 2"))
    write_lines(other / "metrics.jsonl", [*metrics(other)[:2], {"step": 2, "loss": None}])
    (other / "rollouts.jsonl").write_bytes((other / "rollouts.jsonl").read_bytes()[:-40])
    shutil.rmtree(other / "rollout_frames")
    page = open_page(report.main([str(other), str(finished), "--max_rollouts=5"]))
    assert page.locator("tr", has_text="max_frames").locator("td").all_inner_texts() == ["2", "32"]
    lines = page.locator("svg[aria-label=Loss] polyline:not([stroke-dasharray])").all()
    assert [len(line.get_attribute("points").split()) for line in lines] == [1, 3]
    assert len({line.get_attribute("stroke") for line in lines}) == 2
    assert page.locator(".rollout").count() == 10
    assert "5 of 6 are shown" in page.inner_text("body")


def test_a_run_that_has_just_begun_has_a_report_and_another_folder_has_none(tmp_path):
    with pytest.raises(UserError, match=r"has no metrics\.jsonl"):
        report.main([str(tmp_path)])
    (tmp_path / "metrics.jsonl").touch()
    assert "No step has been logged yet" in report.main([str(tmp_path)]).read_text()


def test_no_file_but_a_logged_frame_is_embedded(tmp_path):
    (tmp_path / "private.jpg").write_bytes(b"private")
    (tmp_path / "rollout_frames").mkdir()
    write_lines(tmp_path / "metrics.jsonl", [{"step": step, "loss": 0} for step in range(5000)])
    frames = [{"seconds": 0, "file": name} for name in ("rollout_frames/../private.jpg", str(tmp_path / "private.jpg"))]
    write_lines(tmp_path / "rollouts.jsonl", [{"step": 1, "frames": frames}])
    assert "base64" not in report.main([str(tmp_path)]).read_text()

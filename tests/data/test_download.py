"""download.py against a local server that answers as the Hub does."""

import json
import sys
import tarfile
from unittest import mock

import pytest
from support.clips import r2_row
from support.hub_server import hub_server, tar, zipped
from support.runs import run

from open_r1_video.data.dataset import load_samples
from open_r1_video.data.download import hub_files, video_r2
from open_r1_video.data.formats.files import read_rows
from open_r1_video.data.samples import RowReader
from open_r1_video.errors import UserError

VIDEOS = {name: name.encode() * 3000 for name in ("star/1.mp4", "next/1.mp4", "next/a b.mp4")}
ANNOTATIONS = {
    "video-r2-grpo-dataset.json": json.dumps([r2_row(name, name) for name in list(VIDEOS)[:2]]).encode(),
    "video-r2-sft-dataset.json": json.dumps([r2_row(0, "./next/a b.mp4")]).encode(),
}


@pytest.fixture
def hub(tmp_path, capsys):
    with hub_server() as server:
        server.files = server.repos[video_r2.REPO, "main"] = dict(ANNOTATIONS)

        def download(*flags):
            server.requests.clear()
            video_r2.main(tmp_path / "data", flags)
            return capsys.readouterr()

        server.download = download
        yield server


def inside(folder):
    return {name.partition("/")[2]: data for name, data in VIDEOS.items() if name.startswith(folder)}


def fetched(tmp_path):
    media = tmp_path / "data/Video-R2"
    return {path.relative_to(media).as_posix(): path.read_bytes() for path in media.rglob("*.mp4")}


LAYOUTS = {
    "loose": VIDEOS,
    "loose in a folder": {f"videos/{name}": data for name, data in VIDEOS.items()},
    "an archive for each folder": {"videos/next.zip": zipped(inside("next")), "videos/star.tar": tar(inside("star"))},
    "one archive with a top folder": {"all.tar.gz": tar({f"./x/{name}": d for name, d in VIDEOS.items()}, "w:gz")},
    "a split archive": {"all.tar.part-aa": tar(VIDEOS)[:40000], "all.tar.part-ab": tar(VIDEOS)[40000:]},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_videos_land_where_the_rows_look_for_them(hub, tmp_path, layout):
    hub.files.update(LAYOUTS[layout])
    assert "To fetch: " in hub.download().out
    assert fetched(tmp_path) == VIDEOS
    rows = read_rows(tmp_path / "data/video-r2-grpo-dataset.json")
    assert len(load_samples(rows, RowReader(str(tmp_path / "data/Video-R2")))) == 2
    hub.download()
    assert hub.requests == []


@pytest.mark.parametrize(
    ("layout", "needed"), [("loose", "star/1.mp4"), ("an archive for each folder", "videos/star.tar")]
)
def test_a_part_can_be_fetched_and_the_rest_later(hub, tmp_path, layout, needed):
    hub.files.update(LAYOUTS[layout])
    hub.download("--annotations_only")
    assert [name for name, _ in hub.requests] == list(ANNOTATIONS)
    assert "To fetch: " in hub.download("--size_only").out
    assert hub.requests == []
    hub.download("--num_rows=1")
    assert (hub.requests, list(fetched(tmp_path))) == ([(needed, 0)], ["star/1.mp4"])
    assert [row.value["id"] for row in read_rows(tmp_path / "data/Video-R2/grpo-first-1.json")] == ["star/1.mp4"]
    hub.download()
    assert fetched(tmp_path) == VIDEOS
    assert (needed, 0) not in hub.requests


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_broken_download_goes_on_from_its_last_byte(hub, tmp_path, honours_range):
    hub.files["all.tar"], hub.broken, hub.honours_range = tar(VIDEOS), "all.tar", honours_range
    with pytest.raises(UserError, match=r"cannot fetch all\.tar.*503"):
        hub.download()
    hub.broken = None
    hub.download()
    assert (hub.requests, fetched(tmp_path)) == ([("all.tar", 5000)], VIDEOS)


def test_no_entry_lands_outside_the_target(hub, tmp_path):
    outside = {"../../escaped.mp4": b"x", str(tmp_path / "absolute.mp4"): b"x", "..\\..\\windows.mp4": b"x"}
    links = [("door", tarfile.SYMTYPE, str(tmp_path)), ("hard.mp4", tarfile.LNKTYPE, "../../escaped.mp4")]
    hub.files["a.tar"] = tar({**VIDEOS, **outside, "door/through.mp4": b"x"}, links=links)
    hub.files["b.zip"] = zipped(outside)
    assert hub.download().err.count("Warning: left out") == 8
    assert fetched(tmp_path) == {**VIDEOS, "door/through.mp4": b"x"}
    assert len(list(tmp_path.rglob("*.mp4"))) == 4


@pytest.mark.parametrize(
    ("files", "replaced", "message"),
    [
        (VIDEOS, {"star/1.mp4": b"x" * 30000}, "star/1.mp4 arrived damaged"),
        ({"all.tar": b"no archive"}, {}, "cannot unpack all.tar"),
        ({"star/1.mp4": b"x"}, {}, "lacks 2 of the videos, such as next/1.mp4"),
        ({"hd/star/1.mp4": b"x", "sd/star/1.mp4": b"y"}, {}, "cannot tell whether the rows' star/1.mp4 is"),
        ({"../up.mp4": b"x"}, {}, "would land outside"),
    ],
)
def test_a_fault_is_one_line(hub, files, replaced, message):
    hub.files.update(files)
    hub.replaced = replaced
    with pytest.raises(UserError, match=message) as raised:
        hub.download()
    assert "\n" not in str(raised.value)


def test_a_gated_or_unknown_repository_is_explained(hub):
    with pytest.raises(UserError, match=r"cannot list some/typo.*Repository Not Found"):
        hub.download("--repo_id=some/typo")
    hub.is_gated = True
    with pytest.raises(UserError, match=r"Cannot access gated repo.*hf auth login"):
        hub.download()


def test_files_in_xet_storage_are_left_to_the_library(hub, tmp_path):
    """This server has no Xet storage behind its listing, so the library itself turns to HTTP."""
    hub.files.update(VIDEOS)
    hub.lists_xet = True
    with mock.patch.object(hub_files, "hf_hub_download", wraps=hub_files.hf_hub_download) as library:
        hub.download()
    assert (library.call_count, fetched(tmp_path)) == (5, VIDEOS)


@pytest.mark.slow
def test_the_script_takes_a_mirror_and_ends_with_one_line(hub, tmp_path):
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path / "hf", "HF_TOKEN": None}
    command = [sys.executable, "dataset/video-r2/download.py", "--output_dir", tmp_path / "data"]
    said = run(command, env, succeeds=False).stderr
    assert said.splitlines()[-1].startswith("error: all is fetched, but")
    assert "Traceback" not in said

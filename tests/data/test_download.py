"""download.py against a local server that answers as the Hub does."""

import hashlib
import io
import json
import sys
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from support.clips import r2_row
from support.runs import run

from open_r1_video.data.dataset import load_samples
from open_r1_video.data.formats.files import read_rows
from open_r1_video.data.samples import RowReader

VIDEOS = {name: name.encode() * 3000 for name in ("star/1.mp4", "next/1.mp4", "next/a b.mp4")}
ANNOTATIONS = {
    "video-r2-grpo-dataset.json": json.dumps([r2_row(name, name) for name in list(VIDEOS)[:2]]).encode(),
    "video-r2-sft-dataset.json": json.dumps([r2_row(0, "./next/a b.mp4")]).encode(),
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        if path.startswith("/api/datasets/MBZUAI/Video-R2-Dataset/tree/main"):
            listed = []
            for name, data in server.files.items():
                lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 1}
                listed.append({"type": "file", "path": name, "size": len(data), "oid": lfs["oid"], "lfs": lfs})
            return self.reply(200, json.dumps(listed).encode())
        name = path.partition("/resolve/main/")[2]
        if name not in server.files:
            return self.reply(404, b"")
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests.append((name, start))
        if name == server.broken and start:
            return self.reply(503, b"")
        start *= server.honours_range
        data = server.replaced.get(name, server.files[name])[start:]
        return self.reply(206 if start else 200, data, 5000 if name == server.broken else None)

    def reply(self, status, data, sent=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[:sent])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.replaced, server.requests = dict(ANNOTATIONS), {}, []
        server.broken, server.honours_range = None, True

        def download(*flags, succeeds=True):
            server.requests.clear()
            env = {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": tmp_path / "hf",
                "HF_TOKEN": None,
            }
            command = [sys.executable, "dataset/video-r2/download.py", "--output_dir", tmp_path / "data", *flags]
            return run(command, {**env, "NO_PROXY": "127.0.0.1"}, succeeds=succeeds)

        server.download = download
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def tar(files, mode="w", links=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, kind, target in links:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, target
            archive.addfile(link)
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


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
    assert "To fetch: " in hub.download().stdout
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
    assert "To fetch: " in hub.download("--size_only").stdout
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
    assert "error: cannot fetch all.tar" in hub.download(succeeds=False).stderr
    hub.broken = None
    hub.download()
    assert (hub.requests, fetched(tmp_path)) == ([("all.tar", 5000)], VIDEOS)


def test_no_entry_lands_outside_the_target(hub, tmp_path):
    outside = {"../../escaped.mp4": b"x", str(tmp_path / "absolute.mp4"): b"x", "..\\..\\windows.mp4": b"x"}
    links = [("door", tarfile.SYMTYPE, str(tmp_path)), ("hard.mp4", tarfile.LNKTYPE, "../../escaped.mp4")]
    hub.files["a.tar"] = tar({**VIDEOS, **outside, "door/through.mp4": b"x"}, links=links)
    hub.files["b.zip"] = zipped(outside)
    assert hub.download().stderr.count("Warning: left out") == 8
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
    said = hub.download(succeeds=False).stderr
    assert message in said.splitlines()[-1]
    assert "Traceback" not in said

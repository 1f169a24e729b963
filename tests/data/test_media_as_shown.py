"""Frames and pictures reach the model as a player or a viewer shows them, by every path that decodes."""

import io
import json
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image
from support.clips import SHARED, clock_clip, needs_shared, time_shown, write_rows

from open_r1_video.data.dataset import load_sources
from open_r1_video.data.media import decoder, video
from open_r1_video.data.media.frame_cache import FrameCache
from open_r1_video.data.media.pictures import open_picture
from open_r1_video.data.media.sampling import frames_inside
from open_r1_video.data.media.visuals import MediaReader, Visual
from open_r1_video.data.messages import Media, media_in
from open_r1_video.data.sources import open_sources
from open_r1_video.settings.data import DataConfig

CASES = SHARED / "cases"
CORNERS = {"top left": (0, 0), "top right": (0, -1), "bottom left": (-1, 0), "bottom right": (-1, -1)}
BANDS = np.array([32, 128, 223, 255])


def expected(name):
    return json.loads((CASES / "expected.json").read_bytes())[name]


def shown(path, numbers, tmp_path):
    """The frames as training gets them, after checking that each decoder and the cache agree."""
    media, reader = Media("video", str(path)), MediaReader(cache=FrameCache(str(tmp_path / "cache"), 1e9))
    index = reader.index(media)
    visual = Visual(media, index.size, tuple(numbers))
    frames, wanted = reader.pixels([visual])[visual], [(number, None) for number in numbers]
    assert np.array_equal(frames, reader.pixels([visual])[visual])
    for use_decord in {False, index.suits_decord}:
        assert np.array_equal(frames, video.read_frames(index, wanted, use_decord))
    return frames


def red_corner(frame):
    return max(CORNERS, key=lambda name: int(frame[CORNERS[name]][0]) - int(frame[CORNERS[name]][1]))


def marked():
    """64 by 96, with a red top left corner. With the size, that tells all eight orientations apart."""
    picture = np.full((64, 96, 3), 40, np.uint8)
    picture[:16, :16] = 255, 0, 0
    return picture


def marked_clip(path, matrix=None, pixel_aspect=None):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=8)
        stream.height, stream.width = 64, 96
        if matrix:
            a, b, c, d = (65536 * entry for entry in matrix)
            stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 2**30])
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = pixel_aspect
        for _ in range(4):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(marked())))
        container.mux(stream.encode())
    return path


# EXIF's number, the display matrix that means the same, and where the stored top left corner is shown.
ORIENTATIONS = [
    (1, (1, 0, 0, 1), "top left", (64, 96)),
    (2, (-1, 0, 0, 1), "top right", (64, 96)),
    (3, (-1, 0, 0, -1), "bottom right", (64, 96)),
    (4, (1, 0, 0, -1), "bottom left", (64, 96)),
    (5, (0, 1, 1, 0), "top left", (96, 64)),
    (6, (0, 1, -1, 0), "top right", (96, 64)),
    (7, (0, -1, -1, 0), "bottom right", (96, 64)),
    (8, (0, -1, 1, 0), "bottom left", (96, 64)),
]


@pytest.mark.parametrize(("exif_number", "matrix", "corner", "size"), ORIENTATIONS)
def test_all_eight_orientations_are_applied(tmp_path, exif_number, matrix, corner, size):
    pictures = [shown(marked_clip(tmp_path / name, matrix), [1], tmp_path)[0] for name in ("clip.mp4", "clip.mkv")]
    exif = Image.Exif()
    exif[0x0112] = exif_number
    for name in ("still.jpg", "still.png", "still.tiff", "still.webp"):
        Image.fromarray(marked()).save(tmp_path / name, exif=exif)
        pictures.append(np.asarray(open_picture(str(tmp_path / name))))
    assert [(red_corner(picture), picture.shape[:2]) for picture in pictures] == [(corner, size)] * 6


@pytest.mark.parametrize(
    ("name", "pixel_aspect", "matrix", "size"),
    [
        ("wide.mp4", Fraction(4, 3), None, (64, 128)),
        ("narrow.mkv", Fraction(1, 2), None, (64, 48)),
        ("wide.ts", Fraction(2), None, (64, 192)),
        ("wide_then_turned.mp4", Fraction(2), (0, 1, -1, 0), (192, 64)),
    ],
)
def test_pixels_that_are_not_square_are_stretched(tmp_path, name, pixel_aspect, matrix, size):
    assert shown(marked_clip(tmp_path / name, matrix, pixel_aspect), [0, 3], tmp_path).shape == (2, *size, 3)


def stamped_in_decode_order(source, path):
    """As a careless muxer writes it."""
    with av.open(source) as old, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        packets = [packet for packet in old.demux(video=0) if packet.size]
        stamps = [packet.pts for packet in packets]
        assert stamps != sorted(stamps)
        for packet, stamp in zip(packets, sorted(stamps), strict=True):
            packet.pts = packet.dts = stamp
            packet.stream = stream
            new.mux(packet)
    return path


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("closed.mp4", "libx264", {"x264-params": "keyint=12:b-adapt=0:scenecut=0"}),
        ("open.mp4", "libx264", {"x264-params": "open-gop=1:keyint=12:b-adapt=0:scenecut=0"}),
        ("closed.mkv", "libx264", {"x264-params": "keyint=12:b-adapt=0:scenecut=0"}),
        ("mpeg4.mp4", "mpeg4", {"bf": "2", "g": "12"}),
    ],
)
def test_timestamps_in_decode_order_still_give_each_frame_its_own_time(tmp_path, name, codec, options):
    source = clock_clip(tmp_path / "honest.mp4", np.arange(40) / 10, codec, **options)
    path = stamped_in_decode_order(source, tmp_path / name)
    honest, index = shown(source, range(40), tmp_path), video.index_video(str(path))
    assert index.times == pytest.approx(np.arange(40) / 10)
    assert [time_shown(frame) for frame in honest] == pytest.approx(index.times, abs=0.15)
    assert np.array_equal(shown(path, range(0, 40, 3), tmp_path), honest[::3])
    for number in range(40):  # alone, with no neighbour to give the disorder away
        assert np.array_equal(video.read_frames(index, [(number, None)], False)[0], honest[number]), number


def test_a_codec_that_could_reorder_but_does_not_is_still_read_by_seeking(tmp_path, monkeypatch):
    index = video.index_video(clock_clip(tmp_path / "clip.mp4", np.arange(60) / 10, "mpeg2video", g="10", bf="0"))
    monkeypatch.setattr(video, "_by_count", None)
    frames = video.read_frames(index, [(number, None) for number in (0, 30, 31, 59)], False)
    assert index.doubtful_ticks
    assert [time_shown(frame) for frame in frames] == pytest.approx([0, 3, 3.1, 5.9], abs=0.15)


def test_large_frames_are_kept_from_decord(tmp_path, monkeypatch):
    path = str(marked_clip(tmp_path / "clip.mp4"))
    assert video.index_video(path).suits_decord
    monkeypatch.setattr(video, "_DECORD_MAX_PIXELS", 64 * 96 - 1)
    assert not video.index_video(path).suits_decord


def test_a_span_includes_the_frames_at_both_its_ends(tmp_path):
    index = video.index_video(clock_clip(tmp_path / "clip.mkv", np.arange(30) / 10))
    for tenths in range(1, 30):
        span = {"video_start": (tenths - 1) / 10, "video_end": tenths / 10}
        assert len(frames_inside(index, Media("video", index.path, span))) == 2


def saved(values, file_format, **options):
    data = io.BytesIO()
    Image.fromarray(values[None]).save(data, file_format, **options)
    return data.getvalue()


@pytest.mark.parametrize(
    ("source", "greys"),
    [
        *((saved((BANDS * 257).astype(np.uint16), name), BANDS) for name in ("PNG", "TIFF", "PPM")),
        (saved((BANDS * 257).astype(">u2"), "TIFF"), BANDS),
        (saved((BANDS * 257).astype(np.int32), "TIFF"), BANDS),
        (saved(BANDS.astype(np.int32), "TIFF"), BANDS),
        (saved((BANDS / 255).astype(np.float32), "TIFF"), BANDS),
        (saved(BANDS.astype(np.float32), "TIFF"), BANDS),
        (b"P5 2 1 1023\n\x01\x00\x03\xff", [64, 255]),
        # A dark picture stays dark, or a video's frames would flicker.
        *((saved(np.array([0, 100, 255], np.uint16), name), [0, 0, 1]) for name in ("PNG", "PPM")),
        (saved(np.array([-10, 0, 41, np.nan, np.inf], np.float32), "TIFF"), [0, 50, 255, 0, 255]),
        (saved(np.array([0, 2570], np.uint16), "PNG", transparency=0), [255, 10]),
        (saved(np.array([False, True]), "PNG"), [0, 255]),
        (Image.fromarray((BANDS[None] * 257).astype(np.uint16)), BANDS),
        (Image.new("LA", (1, 1), (0, 0)), [255]),
        (Image.new("CMYK", (1, 1), (0, 0, 0, 155)), [100]),
    ],
    ids=lambda _: "",
)
def test_every_depth_and_mode_keeps_its_greys(source, greys):
    assert np.asarray(open_picture(source))[0].tolist() == [[grey] * 3 for grey in greys]


@needs_shared
def test_the_reported_videos_give_their_expected_frames(tmp_path):
    [mirrored] = shown(CASES / "mirrored.mp4", [0], tmp_path)
    assert red_corner(mirrored) == expected("mirrored.mp4")["red_corner"]
    _, height, width, _ = shown(CASES / "anamorphic.mp4", [0], tmp_path).shape
    assert width / height == expected("anamorphic.mp4")["width_over_height"]
    path = CASES / "stamps-in-decode-order.mp4"
    count = len(decoder.index_video(str(path)).times)
    assert count == expected(path.name)["frames"]
    greys = np.median(shown(path, range(count), tmp_path), (1, 2, 3))  # each has a red corner
    assert greys == pytest.approx(20 + 4 * np.arange(count), abs=2)


@needs_shared
def test_the_reported_picture_gives_its_expected_greys():
    assert (
        np.unique(open_picture(str(CASES / "deep-grey.png"))).tolist()
        == (expected("deep-grey.png")["grey_of_four_bands"])
    )


@needs_shared
def test_a_rows_own_fps_times_its_folder_of_frames():
    [sample] = load_sources(open_sources(DataConfig(), CASES / "row-fps.json")).samples
    index = MediaReader().index(sample.video)
    assert index.nearest(frames_inside(index, sample.video)) == expected("row-fps.json")["frame_numbers_from_0"]


def test_a_span_may_start_at_minus_zero(media, tmp_path):
    clip = str(media / "short.mp4")
    item = {"type": "video", "video": clip, "video_start": -0.0, "video_end": 1}
    rows = [{"video": clip, "question": "?", "answer": "a", "start": start, "end": 1} for start in (-0.0, "-0.0")]
    rows.append({"prompt": [{"role": "user", "content": [item, "?"]}]})
    data = load_sources(open_sources(DataConfig(), write_rows(tmp_path / "rows.jsonl", rows)))
    videos = [next(media_in(sample.turns)) for sample in data.samples]
    assert [frames_inside(MediaReader().index(each), each).tolist() for each in videos] == [[0, 0.25, 0.5, 0.75, 1]] * 3

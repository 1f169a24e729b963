"""Which rows are about the same footage: they share media by content, or a `group` field."""

import functools
import hashlib
import io
import os
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, NamedTuple, Protocol, runtime_checkable

from PIL import Image

from open_r1_video.data.media.locator import is_picture, is_url, is_video
from open_r1_video.data.media.pictures import frames_in, open_picture
from open_r1_video.data.messages import Media, media_in
from open_r1_video.data.samples import Sample
from open_r1_video.errors import RowError

_BLOCK = 8192  # bytes read at the start, the middle and the end of a file
_FRAMES_OF_A_FOLDER = 64  # at most this many are read, evenly spaced
_THREADS = 16  # on a network file system, the time goes into waiting


class Key(NamedTuple):
    """A digest of something that a row shows. It stays the same when files are copied, moved or renamed."""

    digest: str
    frame: str = ""  # the file, if it is one frame of a video

    def identifies_footage(self) -> bool:
        """Unrelated videos share blank frames. This decodes the frame, so ask only once the digest has matched."""
        return not (self.frame and _is_blank(self.frame))


@runtime_checkable
class Footage(Protocol):
    """A method's own kind of row, such as a driving scene, that can say what it shows."""

    def footage_keys(self) -> list[Key]: ...


def keys_of(samples: Sequence[Sample | Footage]) -> list[list[Key]]:
    """Each row's keys. A row of text alone goes by its question."""
    sources = {media.source for sample in samples for media in _media(sample) if isinstance(media.source, str | tuple)}
    with ThreadPoolExecutor(_THREADS) as pool:
        every, found = list(sources), dict[object, list[Key]]()
        for share in pool.map(_keys_by_source, (every[at::_THREADS] for at in range(min(_THREADS, len(every))))):
            found |= share
    keys = []
    for sample in samples:
        own: list[Key] = []
        for source in (media.source for media in _media(sample)):
            own += found[source] if isinstance(source, str | tuple) else [picture_key(source)]
        if isinstance(sample, Sample):
            own = own or [Key(digest_of("text", sample.problem.question))]
            own += [Key(digest_of("group", sample.group))] if sample.group else []
        elif isinstance(sample, Footage):
            own = sample.footage_keys()
        keys.append(own)
    return keys


def group_names(samples: Sequence[Sample], keys: list[list[Key]] | None = None) -> list[str]:
    """A name for each row, equal for rows about the same footage. It does not depend on the order of the rows."""
    keys = keys or keys_of(samples)
    groups, names = connected(keys), dict[int, tuple[bool, str]]()
    for group, sample, own in zip(groups, samples, keys, strict=True):
        # The user's name for a group comes first, so that one more clip of it does not rename it.
        name = (not sample.group, own[-1 if sample.group else 0].digest) if own else (True, str(group))
        names[group] = min(name, names.get(group, name))
    return [names[group][1] for group in groups]


def connected(keys: Sequence[Sequence[Key]]) -> list[int]:
    """A number for each row, equal for rows that share a key, directly or through other rows."""
    parents = list(range(len(keys)))

    def root(at: int) -> int:
        while parents[at] != at:
            parents[at] = parents[parents[at]]
            at = parents[at]
        return at

    first: dict[str, int] = {}
    for at, own in enumerate(keys):
        for key in own:
            if root(other := first.setdefault(key.digest, at)) != root(at) and key.identifies_footage():
                parents[root(at)] = root(other)
    return list(map(root, range(len(keys))))


def choose_groups(
    names: Collection[str], ratio: float, seed: int, minimum: int = 1, maximum: int | None = None
) -> set[str]:
    """About `ratio` of the groups, each by a draw from its own name, so that adding one moves no other.

    Only at `minimum` or `maximum`, which by default leaves one group, does the choice depend on the others.
    """
    draws = sorted((int(digest_of(seed, name), 16) / 2**64, name) for name in names)
    count = max(sum(draw < ratio for draw, _ in draws), minimum)
    return {name for _, name in draws[: min(count, len(draws) - 1 if maximum is None else maximum)]}


def content_digest(path: str | os.PathLike[str]) -> str:
    """Of a file's size and three blocks of it, as reading every video whole would take too long.

    A URL, and a file that cannot be read, go by their names.
    """
    path = os.fspath(path)
    if is_url(path):
        address = path.partition("?")[0]  # a signed link's query changes
        return digest_of("name", address if is_video(address) or is_picture(address) else path)
    try:
        status = os.stat(path)
        return _file_digest(path, status.st_size, status.st_mtime_ns)
    except (OSError, ValueError):
        return digest_of("name", path)


def _media(sample: Sample | Footage) -> Iterator[Media]:
    return media_in(sample.turns) if isinstance(sample, Sample) else iter(())


def _keys_by_source(sources: list[str | tuple[str, ...]]) -> dict[object, list[Key]]:
    return {source: _keys_of_source(source) for source in sources}


def _keys_of_source(source: str | tuple[str, ...]) -> list[Key]:
    """The first stands for the whole video. Each frame has one too, as lists of frames may overlap."""
    frames: Sequence[str] = source
    if isinstance(source, str):
        try:
            frames = frames_in(source) if os.path.isdir(source) else ()
        except RowError:
            frames = ()
        if not frames:
            return [Key(content_digest(source))]
        frames = frames[:: -(-len(frames) // _FRAMES_OF_A_FOLDER)]
    keys = [Key(content_digest(frame), frame) for frame in frames]
    return [Key(digest_of(*(key.digest for key in keys))), *keys]


def picture_key(picture: bytes | Image.Image) -> Key:
    if isinstance(picture, bytes):
        return Key(_sampled_digest(io.BytesIO(picture), len(picture)))
    return Key(digest_of(picture.size, hashlib.blake2b(picture.tobytes()).digest()))


@functools.cache
def _file_digest(path: str, size: int, changed: int) -> str:
    with open(path, "rb", buffering=0) as file:
        return _sampled_digest(file, size)


def _sampled_digest(file: BinaryIO, size: int) -> str:
    digest = hashlib.blake2b(str(size).encode(), digest_size=8)
    for start in range(0, size, _BLOCK) if size <= 3 * _BLOCK else (0, size // 2, size - _BLOCK):
        file.seek(start)
        digest.update(file.read(_BLOCK))
    return digest.hexdigest()


@functools.lru_cache(4096)
def _is_blank(frame: str) -> bool:
    try:
        return not is_url(frame) and open_picture(frame).getcolors(1) is not None
    except RowError:
        return False


def digest_of(*values: object) -> str:
    return hashlib.blake2b(ascii(values).encode(), digest_size=8).hexdigest()

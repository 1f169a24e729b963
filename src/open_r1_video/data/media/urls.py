"""Media that rows name by URL, once the user allows it. Each is fetched once, into a cache."""

import hashlib
import http.client
import os
import tempfile
import time
import urllib.request
from pathlib import Path

from open_r1_video.errors import RowError, one_line

MAX_BYTES = 4 * 10**9


def fetch(url: str, timeout: float) -> str:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "open-r1-video", "media")
    target, deadline = folder / hashlib.sha256(url.encode(errors="replace")).hexdigest(), time.monotonic() + timeout
    if target.exists():
        return str(target)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Under another name until it is whole, as other workers may want the same file.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            with urllib.request.urlopen(url, timeout=timeout) as response, Path(scratch, "part").open("wb") as file:
                while chunk := response.read1(2**20):
                    file.write(chunk)
                    if file.tell() > MAX_BYTES or time.monotonic() > deadline:
                        raise OSError(f"it passes {MAX_BYTES // 10**9} GB or {timeout:g} s (--video_timeout)")
                if response.length:
                    raise OSError("the server sent only part of it")
            os.replace(Path(scratch, "part"), target)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise RowError(f"cannot fetch {url}: {one_line(error)}") from None
    return str(target)

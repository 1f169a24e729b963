"""SwanLab, without its login prompt, and without letting its failures end a run."""

import contextlib
import importlib.util
import os
import shlex
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from open_r1_video.errors import notify, one_line

if TYPE_CHECKING:
    from swanlab import Run

FINISH_SECONDS = 60.0  # for the last uploads, which SwanLab would retry for ever
_ID_FILE = "swanlab_id.txt"
_DEFAULT_PROJECT = "open-r1-video"


class SwanLabLog:
    def __init__(
        self,
        output_dir: str,
        name: str | None,
        settings: Mapping[str, object],
        resumed: bool,
        secret_command: bool = False,
    ) -> None:
        """With `secret_command`, SwanLab does not record the command line."""
        self._secret_command = secret_command
        self._run: Run | None = None
        self._warned = False
        with self._tolerating("start"):
            self._start(Path(output_dir).absolute(), name, settings, resumed)

    def log(self, step: int, metrics: Mapping[str, object], samples: Sequence[Mapping[str, object]]) -> None:
        if self._run is None:
            return
        with self._tolerating("log"):
            import swanlab

            data = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
            texts = [swanlab.Text(_sample_text(sample), caption=str(sample["id"])) for sample in samples]
            self._run.log({**data, "rollouts": texts} if texts else data, step=step)

    def warn(self, step: int, messages: Sequence[str]) -> None:
        if self._run is not None and messages:
            with self._tolerating("log"):
                import swanlab

                self._run.log({"warnings": [swanlab.Text(message) for message in messages]}, step=step)

    def finish(self, error: BaseException | None) -> None:
        if self._run is None:
            return
        run, self._run = self._run, None

        def finish() -> None:
            with self._tolerating("finish"):
                crashed = isinstance(error, Exception)  # and not interrupted or preempted
                run.finish(
                    "crashed" if crashed else "aborted" if error else "success", one_line(error) if crashed else None
                )

        if run.mode != "online":
            finish()
        elif not _ends_within(FINISH_SECONDS, finish):
            notify(
                f"Warning: SwanLab did not finish uploading in {FINISH_SECONDS:g} seconds. "
                f"To upload the rest later: swanlab sync {shlex.quote(str(run.dir))}"
            )

    def _start(self, folder: Path, name: str | None, settings: Mapping[str, object], resumed: bool) -> None:
        # Users set SWANLAB_PROJECT, as transformers documents, but SwanLab now fails on it at import.
        if project := os.environ.pop("SWANLAB_PROJECT", None):
            os.environ.setdefault("SWANLAB_PROJ_NAME", project)
        import swanlab
        from swanlab.sdk.internal.settings import create_settings

        chosen = create_settings()  # as `init` reads them; `swanlab.Settings()` would miss `merge_settings`
        mode = chosen.mode
        keyless = mode == "online" and not chosen.api_key
        if keyless:
            mode = "local" if importlib.util.find_spec("swanboard") else "offline"
        log_dir = os.environ.get("SWANLAB_LOG_DIR") or str(folder / "swanlog")
        id_file = folder / _ID_FILE
        earlier = id_file.read_text(encoding="utf-8").strip() if resumed and id_file.is_file() else None
        chosen.merge_settings({"interactive": False})
        if self._secret_command:
            chosen.merge_settings({"probe": {"runtime": False}})
        self._run = swanlab.init(
            project=os.environ.get("SWANLAB_PROJ_NAME") or _DEFAULT_PROJECT,
            name=name or os.environ.get("SWANLAB_EXP_NAME") or folder.name,
            mode=mode,
            log_dir=log_dir,
            config=dict(settings),
            id=earlier,
            resume="allow" if earlier else None,
            reinit=True,
            settings=chosen,
        )
        id_file.write_text(self._run.id, encoding="utf-8")
        why = "No SwanLab key was found, so it logs" if keyless else "SwanLab logs"
        if mode == "local":
            notify(f"{why} locally. To look: swanlab watch {shlex.quote(log_dir)}")
        elif mode == "offline":
            notify(f"{why} offline. To upload later: swanlab sync {shlex.quote(str(self._run.dir))}")

    @contextlib.contextmanager
    def _tolerating(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                notify(f"Warning: SwanLab failed to {action} ({one_line(error)}). Training goes on; see metrics.jsonl.")
            self._warned = True


class _Overdue(BaseException):
    """Not an `Exception`, which SwanLab would catch."""


def _ends_within(seconds: float, work: Callable[[], None]) -> bool:
    """In the main thread the work is interrupted, not left to another thread: SwanLab restores signal handlers."""
    if threading.current_thread() is not threading.main_thread():
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        thread.join(seconds)
        return not thread.is_alive()

    def interrupt(number: int, frame: object) -> NoReturn:
        raise _Overdue

    handler = signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        work()
    except _Overdue:
        return False
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
    return True


def _sample_text(sample: Mapping[str, object]) -> str:
    names = ("student_prompt", "teacher_prompt", "completion")
    return "\n\n".join(f"[{name}]\n{sample[name]}" for name in names if name in sample)

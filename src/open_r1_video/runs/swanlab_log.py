"""SwanLab, without its login prompt, and without letting its failures end a run.

Anything that may quote a row (samples, the terminal's output, an error's message) is uploaded only on request.
"""

import contextlib
import importlib.util
import itertools
import os
import secrets
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from open_r1_video.data.formats.files import read_lines
from open_r1_video.errors import notify, one_line
from open_r1_video.runs import swanlab_local
from open_r1_video.runs.files import METRICS_FILE, ROLLOUTS_FILE, WARNINGS_FILE
from open_r1_video.runs.long_log import Record, line_offsets, records_at
from open_r1_video.settings.secrets import public_url, without_secrets

if TYPE_CHECKING:
    from swanlab import Run

FINISH_SECONDS = 60.0  # for the last uploads, which SwanLab would retry for ever
_ID_FILE = "swanlab_id.txt"
_STEP_FILE = "swanlab_step.txt"  # the last step that the experiment was given
_SAMPLES = "rollouts"
_DEFAULT_PROJECT = "open-r1-video"


class SwanLabLog:
    def __init__(
        self,
        output_dir: str,
        name: str | None,
        settings: Mapping[str, object],
        step: int,
        secret_command: bool = False,
        upload_text: bool = False,
    ) -> None:
        """`step` is 0, or the one being resumed. With `secret_command`, SwanLab does not record the command line."""
        self._folder = Path(output_dir).absolute()
        self._secret_command = secret_command or _command_has_password()
        self._upload_text = self._logs_samples = upload_text
        self._run: Run | None = None
        self._warned = False
        with self._tolerating("start"):
            self._start(name or os.environ.get("SWANLAB_EXP_NAME") or self._folder.name, settings, step)
            if step:
                self._log_history()

    def log(self, step: int, metrics: Mapping[str, object], samples: Sequence[Mapping[str, object]]) -> None:
        if self._run is not None:
            with self._tolerating("log"):
                self._note_step(step)
                self._send(step, metrics, samples)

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
                reason = one_line(error) if self._upload_text else type(error).__name__
                run.finish("crashed" if crashed else "aborted" if error else "success", reason if crashed else None)

        if run.mode != "online":
            finish()
        elif not _ends_within(FINISH_SECONDS, finish):
            notify(
                f"Warning: SwanLab did not finish uploading in {FINISH_SECONDS:g} seconds. "
                f"To upload the rest later: swanlab sync {shlex.quote(str(run.dir))}"
            )

    def _start(self, name: str, settings: Mapping[str, object], step: int) -> None:
        swanlab = swanlab_local.import_swanlab()
        from swanlab.sdk.internal.settings import create_settings

        chosen = create_settings()  # as `init` reads them; `swanlab.Settings()` would miss `merge_settings`
        mode = chosen.mode
        keyless = mode == "online" and not chosen.api_key
        if keyless:
            mode = "local" if importlib.util.find_spec("swanboard") else "offline"
        log_dir = os.environ.get("SWANLAB_LOG_DIR") or str(self._folder / "swanlog")
        chosen.merge_settings({"interactive": False})
        if self._secret_command:
            chosen.merge_settings({"probe": {"runtime": False}})
        if mode != "local" and not self._upload_text:
            chosen.merge_settings({"terminal": {"proxy_type": "none"}})
        run_id = self._read(_ID_FILE) if step else None
        if run_id and mode == "local":
            swanlab_local.unlist_experiment(Path(log_dir), run_id)
        last_step = self._read(_STEP_FILE)
        if run_id and not (last_step.isdecimal() and int(last_step) <= step):
            # The cloud keeps a step's first value, so it would go on showing the steps that this run has abandoned.
            run_id = secrets.token_hex(4)
            if mode in ("online", "offline"):
                name = f"{name}-from-{step}"
                notify(
                    f"SwanLab cannot replace steps logged after {step}, so the run goes on as the experiment {name}."
                )
        self._run = swanlab.init(
            project=os.environ.get("SWANLAB_PROJ_NAME") or _DEFAULT_PROJECT,
            name=name,
            mode=mode,
            log_dir=log_dir,
            config=without_secrets(settings),
            id=run_id or None,
            resume="allow" if run_id else None,
            reinit=True,
            settings=chosen,
        )
        (self._folder / _ID_FILE).write_text(self._run.id, encoding="utf-8")
        self._note_step(step)
        if mode == "local" and not self._upload_text:
            swanlab_local.keep_out_of_sync(self._run, _SAMPLES)
            self._logs_samples = True
        why = "No SwanLab key was found, so it logs" if keyless else "SwanLab logs"
        if mode == "local":
            notify(f"{why} locally. To look: swanlab watch {shlex.quote(log_dir)}")
        elif mode == "offline":
            notify(f"{why} offline. To upload later: swanlab sync {shlex.quote(str(self._run.dir))}")

    def _send(self, step: int, metrics: Mapping[str, object], samples: Sequence[Mapping[str, object]]) -> None:
        import swanlab

        data: dict[str, object] = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        if samples and self._logs_samples:
            data[_SAMPLES] = [swanlab.Text(_sample_text(sample), caption=str(sample.get("id"))) for sample in samples]
        if data and self._run is not None:
            self._run.log(data, step=step)

    def _log_history(self) -> None:
        """From the run's own files, so that each start is a whole experiment. The cloud drops what it already has."""
        for step, lines in _by_step(read_lines(self._folder / METRICS_FILE)):
            self._send(step, {name: value for line in lines for name, value in line.items() if name != "step"}, [])
        for step, lines in _by_step(read_lines(self._folder / WARNINGS_FILE)):
            self.warn(step, [str(line.get("message")) for line in lines])
        if self._logs_samples:
            file = self._folder / ROLLOUTS_FILE
            for step, samples in _by_step(records_at(file, line_offsets(file))):
                self._send(step, {}, samples)

    def _note_step(self, step: int) -> None:
        (self._folder / _STEP_FILE).write_text(str(step), encoding="utf-8")

    def _read(self, name: str) -> str:
        file = self._folder / name
        return file.read_text(encoding="utf-8", errors="replace").strip("\0 \r\n") if file.is_file() else ""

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


def _by_step(records: Iterable[Record]) -> Iterator[tuple[int, list[Record]]]:
    groups = itertools.groupby(records, lambda record: record.get("step"))
    return ((step, list(group)) for step, group in groups if isinstance(step, int))


def _command_has_password() -> bool:
    values = (word.partition("=")[2] if word.startswith("--") else word for word in sys.orig_argv)
    return any(public_url(value) != value for value in values)

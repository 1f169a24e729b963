"""Faults that are the input's, and how they reach the user."""

import functools
import os
import signal
import sys

from tqdm import tqdm

# A scheduler sends these to every process of a job. They ask the run to save and stop.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class UserError(ValueError):
    """The user can fix this. Commands print it as one line, with no traceback."""


class RowError(UserError):
    """One row cannot be used. It is skipped whole and the run goes on."""


class MissingField(RowError):
    """A row lacks a field, which it may have under another name."""


def notify(message: str, *, any_rank: bool = False) -> None:
    """Say something once per job, without tearing a progress bar. `any_rank` is for what rank 0 may not see."""
    if any_rank or os.environ.get("RANK", "0") == "0":
        tqdm.write(message, file=sys.stderr)


@functools.cache
def notify_once(message: str) -> None:
    """For code that runs several times in a job."""
    notify(message)


def one_line(error: object) -> str:
    return " ".join(str(error).split())


def require_at_least(settings: object, minimum: float, *names: str) -> None:
    """Refuse a setting below `minimum` (or NaN) by its flag's name. Unset ones pass."""
    for name in names:
        value = getattr(settings, name)
        if value is not None and not value >= minimum:
            raise UserError(f"--{name} must be at least {minimum}, not {value}")


def require_one_of(settings: object, name: str, choices: tuple[str, ...]) -> None:
    if (value := getattr(settings, name)) not in choices:
        raise UserError(f"--{name} must be one of {', '.join(choices)}, not {value!r}")


def require_positive(settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        if not 0 < value < float("inf"):
            raise UserError(f"--{name} must be a number above 0, not {value}")


def require_share(settings: object, *names: str) -> None:
    for name in names:
        if not 0 <= getattr(settings, name) < 1:
            raise UserError(f"--{name} must be at least 0 and below 1, not {getattr(settings, name)}")

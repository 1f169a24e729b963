"""What the commands share: answering --help, starting one another, and errors as one line."""

import io
import itertools
import os
import re
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from open_r1_video import short_help
from open_r1_video.errors import UserError, one_line
from open_r1_video.flags import parse_arguments as parse_arguments
from open_r1_video.flags import parse_settings as parse_settings


def run(command: Callable[[], object]) -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # loader workers are the parallelism
    if isinstance(sys.stdout, io.TextIOWrapper):  # a job's locale may be ASCII, and rows are not
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command()
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if isinstance(error, BrokenPipeError) and not sys.stdout.isatty() and "RANK" not in os.environ:  # `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit("error: the output was closed before the command ended")
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            _end_rank(error)
        if isinstance(error, UserError):
            sys.exit(f"error: {one_line(error)}")
        raise


def answer_help(command: str, argv: Sequence[str]) -> list[str]:
    """For --help, print the command's short help and exit. --help_all becomes the parser's own --help."""
    flags = list(itertools.takewhile(lambda word: word != "--", argv))
    if {"--help_all", "--help-all"} & set(flags):
        return [re.sub(r"^--help.all$", "--help", word) for word in argv]
    if {"--help", "-h"} & set(flags):
        print(short_help.page(command.replace("_", "-"), split_command(flags)[0]))
        sys.exit(0)
    return list(argv)


def start(command: str, settings: Mapping[str, object], extra: Sequence[str] = (), first: Sequence[str] = ()) -> None:
    """Run another of the commands to its end, as a user would."""
    flags = [f"--{name}={value}" for name, value in settings.items()]
    if code := subprocess.call([sys.executable, Path(__file__).with_name(f"{command}.py"), *first, *flags, *extra]):
        raise UserError(f"{command}.py ended with exit code {code}")


def split_command(words: Sequence[str]) -> tuple[str, list[str]]:
    """A subcommand's name and its flags. Launchers put flags of their own, such as --local_rank=0, before it."""
    at = next((at for at, word in enumerate(words) if "=" not in word), 0)
    return "".join(words[at : at + 1]), [*words[:at], *words[at + 1 :]]


def _end_rank(error: Exception) -> NoReturn:
    """Leave at once, so that the launcher ends the job: a clean shutdown would wait for the other ranks."""
    rank = os.environ.get("RANK", "0")
    if isinstance(error, UserError):
        if rank != "0":
            # Most such errors are every rank's. Then rank 0 reports it, and the launcher ends the rest meanwhile.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(5)
        message = f"error{'' if rank == '0' else f' on rank {rank}'}: {one_line(error)}"
    else:
        message = f"error on rank {rank}:\n{''.join(traceback.format_exception(error))}"
    sys.stdout.flush()
    print(message, file=sys.stderr, flush=True)
    os._exit(1)

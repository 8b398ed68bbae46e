"""Which of the launch's processes this is, and how it speaks to the user. No torch."""

import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

RANK = int(os.environ.get("RANK", 0))  # torchrun sets these four
WORLD = int(os.environ.get("WORLD_SIZE", 1))
LOCAL_RANK = int(os.environ.get("LOCAL_RANK", 0))
LOCAL_WORLD = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
TERMINAL = sys.stderr.isatty()


def printable(message: str) -> str:
    """Spells out control characters: a message may quote a file, and a terminal would obey them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: ascii(control[0])[1:-1], message)


def say(message: str) -> None:
    if RANK == 0:
        tqdm.write(printable(message))  # above the progress bar
        sys.stdout.flush()


def require(*checks: tuple[object, str]) -> None:
    """Exits with the message of the first check that fails."""
    for passed, message in checks:
        if not passed:
            sys.exit(message)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).split("\n")[0]


def users_traceback(error: BaseException) -> str:
    """From the first frame that is neither the one that caught it nor Python's own machinery."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    while frames and frames.tb_frame.f_globals.get("__name__") == "runpy":
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


@contextmanager
def or_exit(message: str) -> Iterator[None]:
    """Turns a library's failure on a user's input into one line."""
    try:
        yield
    except Exception as error:
        sys.exit(f"{message}: {first_line(error)}")

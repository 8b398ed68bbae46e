"""A command from the outside: its flags, its claim on a folder, and its exit. No torch."""

import argparse
import atexit
import inspect
import io
import json
import linecache
import math
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
import types
import typing
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import metadata
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from support.console import RANK, TERMINAL, WORLD, first_line, or_exit, printable
from support.files import ROOT, Json, locked, write

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

FORMAT = 2  # of config.json, inputs/ and checkpoint/
# The settings that an earlier release's config.json may lack, as it ran.
ADDED = dict(system_prompt=None, warmup_steps=0, lr_decay="none", weight_decay=0.0, kl=0.0, lora_rank=0, slice=0)
UNSAVED = "unsaved"  # in checkpoint/ until the first save is whole: it tells a kill from a loss

# ---- Flags -----------------------------------------------------------------------------------------------


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(f"{message[0].upper()}{message[1:]}. See --help.")


def field_comments(cls: type, caller: str) -> dict[str, str]:
    """Under a profiler, __main__ is the profiler, so a script's own class is looked for in the caller's file."""
    source = "".join(linecache.getlines(caller if cls.__module__ == "__main__" else inspect.getfile(cls)))
    body = re.search(rf"(?ms)^class {cls.__name__}\b.*?(?=^\S|\Z)", source)
    return dict(re.findall(r"(?m)^    (\w+): .*?  # (.*)$", body[0] if body else ""))


def parse_flags(settings: type, doc: str | None, argv: list[str] | None = None, **choices: Collection[str]) -> Json:
    """The flags that were given. Each field of the dataclass is one, and its comment is its help."""
    classes = settings.__mro__[:-1]  # a command's own flags come before those that it shares
    comments: dict[str, str] = {}
    for cls in reversed(classes):
        comments |= field_comments(cls, inspect.stack(0)[1].filename)
    layout = argparse.RawDescriptionHelpFormatter
    parser = Parser(usage="%(prog)s [flags]", description=doc, formatter_class=layout, allow_abbrev=False)
    defaults, hints = vars(settings()), typing.get_type_hints(settings)
    for name in dict.fromkeys(name for cls in classes for name in cls.__annotations__):
        kind, comment = (
            hints[name],
            comments.get(name, "") + (f" [{defaults[name]}]" if defaults[name] else ""),
        )
        if typing.get_origin(kind) in (types.UnionType, typing.Union):  # X | None
            kind = typing.get_args(kind)[0]
        options: Json = {"type": kind, "choices": choices.get(name)}
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif typing.get_origin(kind) is list:
            options |= {"type": typing.get_args(kind)[0], "nargs": "*", "action": "extend"}
        elif typing.get_origin(kind) is typing.Literal:
            options = {"choices": typing.get_args(kind)}
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS, help=comment.replace("%", "%%"), **options)
    flags = vars(parser.parse_args(argv))
    for name, value in flags.items():
        for number in value if isinstance(value, list) else [value]:
            if type(number) in (int, float) and not name.startswith("tau") and not 0 <= number < math.inf:
                sys.exit(f"--{name} {number} must be a finite number that is not negative.")
    return flags


# ---- The claim on a folder -------------------------------------------------------------------------------


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Keeps other commands out of a folder. Rank 0 holds it for all."""
    with ExitStack() as held:
        try:
            if RANK == 0:
                folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(locked(folder / ".lock", wait=False))
        except BlockingIOError:
            sys.exit(f"Another run is using {folder}. Stop it, or choose another --out.")
        except OSError as error:
            sys.exit(f"--out {folder} cannot be written: {error.strerror}.")
        yield


class RunFolder:
    """Refuses to mix two runs in one folder, or to start over one. For rank 0 alone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.old: Json = {}  # the config.json of the run that goes on
        self.was_saved = (path / "checkpoint" / "state.json").exists() or any(path.glob("checkpoint/step-*/state.json"))
        logged = (path / "metrics.jsonl").exists() and (path / "metrics.jsonl").stat().st_size
        if logged or (path / "model").exists() or any(path.glob("checkpoint/st*")):  # or there is nothing to lose
            with or_exit(f"{path / 'config.json'} is damaged. Restore it from a copy, or choose another --out"):
                self.old = ADDED | json.loads((path / "config.json").read_text())
                itemgetter("format_version", "source_hash", "run_id", "model", "data", "epochs", "steps")(self.old)
            if self.old["format_version"] > FORMAT:
                sys.exit(
                    f"{path} was written by a newer release (format {self.old['format_version']}). Update this one."
                )
            begun = {UNSAVED, "begun"} if self.old["format_version"] == 1 else {UNSAVED}
            if not any(each.name in begun or each.name.startswith("st") for each in path.glob("checkpoint/*")):
                sys.exit(f"{path} holds a run, but no checkpoint to resume from. Choose another --out.")

    def compare(self, settings: Json, free: set[str], source_hash: str) -> None:
        """Only the settings in `free` may change between launches."""
        if not (old := self.old):
            return
        if old["format_version"] == 1:
            free = free | {"tau_low", "tau_high"}  # they had no effect
        fixed = sorted((old.keys() & settings.keys() | {"method"}) - free)
        if changes := [
            f"--{k} was {old.get(k)}, now {settings.get(k)}" for k in fixed if old.get(k) != settings.get(k)
        ]:
            sys.exit(f"{self.path} holds another run: {'; '.join(changes)}. Choose another --out.")
        if old["source_hash"] != source_hash and not settings["resume_anyway"]:
            sys.exit(f"The source has changed since {self.path} was saved. Choose another --out, or --resume_anyway.")

    def begin(self, settings: Json) -> Json:
        """Writes config.json, and returns it."""
        first = self.old or settings
        config = settings | {
            "format_version": FORMAT,
            "commit": git_commit(),
            "versions": {name: version(name) for name in ("torch", "transformers", "vllm", "math-verify")},
            "ranks": WORLD,
            "run_id": self.old.get("run_id", f"{time.time_ns():x}"),
            "first_launch": first.get(
                "first_launch", {"planned_epochs": first["epochs"], "planned_steps": first["steps"]}
            ),
        }
        write(self.path / "config.json", json.dumps(config, indent=2))
        if not self.was_saved and not any(self.path.glob("checkpoint/step-*")):
            (self.path / "checkpoint").mkdir(exist_ok=True)
            (self.path / "checkpoint" / UNSAVED).touch()
        return config


def claim_run(folder: Path) -> AbstractContextManager[None]:
    """A run's folder is new, has our config.json, or has not got that far."""
    others = set() if RANK else {path.name for path in folder.glob("*")} - {".lock", "config.json.partial"}
    ours = "config.json" in others and b'"source_hash"' in (folder / "config.json").read_bytes()
    if others and not ours and not (others == {"inputs"} and (folder / ".lock").exists()):
        if (folder / "checkpoint" / "state.json").exists():
            sys.exit(
                f"{folder / 'config.json'} is damaged or missing. Restore it from a copy, or choose another --out."
            )
        sys.exit(f"--out {folder} holds other files. Choose a new or empty folder.")
    return claim(folder)


def version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def git_commit() -> str | None:
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        return None
    return subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True).stdout.strip()


# ---- The exit --------------------------------------------------------------------------------------------

ADVICE = {  # for errors that are no fault of the code
    r"increasing `gpu_memory_util": "The engine's cache is too small. Raise --engine_memory.",
    r"MemoryError|out of memory|allocate memory|desired GPU memory": (
        "Out of memory. Lower --token_budget, --activation_gb or --engine_memory, or use more ranks."
    ),
    r"No space left|quota exceeded|File too large": "The disk is full. Free some space, then run this again to resume.",
}
GRACE_SECONDS = 3  # that a failed or interrupted command gets to unwind, so that a profiler can write its file


class Interruption:
    resume_from = "what is finished"  # a run keeps its last save here, for the message


class Unbreakable(io.FileIO):
    """A standard stream that outlives its reader, so that `| head` or a closed terminal cannot end a run."""

    def write(self, data: "ReadableBuffer") -> int:
        try:
            return super().write(data)
        except OSError:
            return memoryview(data).nbytes


def explain(error: Exception) -> str:
    for pattern, advice in ADVICE.items():
        if re.search(pattern, repr(error)):
            return f"{advice} ({first_line(error)})"
    return "".join(traceback.format_exception(error))


def run_command(main: Callable[[], object]) -> NoReturn:
    """Runs main so that a signal, a mistake or a crash ends the process at once, even inside a collective."""
    first_cause = threading.Lock()

    def end(status: int) -> NoReturn:
        sys.stdout.flush()
        os._exit(status)  # tearing down NCCL or vLLM would wait for ranks that may never answer

    def leave(status: int, message: str = "") -> NoReturn:
        if first_cause.acquire(blocking=False):
            if message:
                print("\n" * TERMINAL + printable(message), file=sys.stderr)
            atexit.register(end, status)
            if status:
                deadline = threading.Timer(GRACE_SECONDS, end, [status])
                deadline.daemon = True
                deadline.start()
        sys.exit(status)

    def interrupt(number: int, frame: object = None) -> NoReturn:
        message = f"Interrupted. Run the same command again to resume from {Interruption.resume_from}."
        leave(128 + number, "" if RANK else message)

    def watch(parent: int) -> None:  # in a thread, since a handler has to wait for the main one to leave C code
        while not select.select([signals], [], [], 1)[0]:
            if "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != parent:
                end(1)  # torchrun was killed, and could not end its workers
        time.sleep(0.5)
        interrupt(os.read(signals, 1)[0])

    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        if getattr(sys, name) is getattr(sys, f"__{name}__"):
            getattr(sys, name).flush()
            stream = io.BufferedWriter(Unbreakable(descriptor, "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(stream, errors="backslashreplace", line_buffering=True))
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupt)
    threading.Thread(target=watch, args=[os.getppid()], daemon=True).start()
    try:
        main()
    except SystemExit as stop:
        if isinstance(stop.code, str):
            leave(1, stop.code)
        leave(stop.code or 0)
    except Exception as error:
        leave(1, explain(error))
    leave(0)

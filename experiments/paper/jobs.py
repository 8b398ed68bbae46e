"""Runs each job once, after those that it needs, and keeps a summary of it."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import eval as evaluation
from experiments import baselines
from support.files import Json, read_sealed, source_hash, write
from support.model import model_hash


class Job(NamedTuple):
    module: str
    arguments: list[str]
    folder: Path
    result: Path  # exists once the job is finished
    needs: list[Path]  # the folders of the jobs whose files it reads
    identity: list[str]  # its arguments with --extra, which also changes the models that eval.py scores


def as_arguments(flags: Json) -> list[str]:
    """A command line's words. A flag whose value is None is left out."""
    words = []
    for name, value in flags.items():
        if value is True:
            words.append(f"--{name}")
        elif value is not None:
            words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


def without(words: list[str], flags: set[str]) -> list[str]:
    """A command line less these flags and their values."""
    kept, flag = [], ""
    for word in words:
        flag = word[2:].partition("=")[0] if word.startswith("--") else flag
        kept += [word] * (flag not in flags)
    return kept


def made_from(job: Job) -> Json:
    """The hashes of the code and the model that made a finished job's files."""
    if (job.folder / "config.json").exists():
        config = json.loads((job.folder / "config.json").read_text())
        return {"source": config["source_hash"], "model": config.get("model_hash")}
    settings = json.loads((job.folder / "results.json").read_text())["settings"]
    return {"source": settings.get("source"), "model": settings["weights"]}


def is_current(job: Job, made: Json) -> bool:
    """A model that is not on this machine cannot be compared, and counts as unchanged."""
    model = [value for flag, value in pairwise(job.arguments) if flag == "--model"][-1:]
    if model and Path(model[0], "config.json").exists() and made.get("model") != model_hash(model[0]):
        return False
    code = baselines if job.module == baselines.__name__ else evaluation
    return made.get("source") == source_hash(str(code.__file__))


def command(job: Job, ranks: int) -> list[str]:
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"] if ranks > 1 else []
    return [sys.executable, *launcher, "-m", job.module, *job.arguments]


def learned_nothing(job: Job) -> bool:
    """Such a run fails after it has been scored. Here that is a result: a filter may let no prompt through."""
    saved = read_sealed(job.folder / "checkpoint" / "state.json")
    return bool(saved and not saved["had_gradient"] and job.result.exists() and is_current(job, made_from(job)))


def execute(job: Job, cfg: Any) -> None:
    """Jobs that run side by side get a thread each, and show their output only if they fail."""
    crowded = cfg.parallel > 1
    environment = os.environ | ({"OMP_NUM_THREADS": "1"} if crowded else {})
    done = subprocess.run(command(job, cfg.ranks), env=environment, capture_output=crowded, text=True)
    if done.returncode and not learned_nothing(job):
        sys.exit(f"{done.stderr or ''}The job for {job.folder} failed. Once that is mended, run this again to go on.")


class Runner:
    """Gets the summary of each job that is asked for. One that is on file is used, even if its run is not here."""

    def __init__(self, cfg: Any, summarise: Callable[[Path], Json]) -> None:
        self.cfg, self.summarise, self.root = cfg, summarise, Path(cfg.out) / cfg.scale
        self.results = Path(cfg.results or self.root / "results")
        self.jobs: dict[Path, Job] = {}
        self.started: dict[Path, Future[None]] = {}
        self.pool = ThreadPoolExecutor(cfg.parallel)

    def add(self, module: str, folder: Path, flags: Json, result: str) -> Path:
        """Declares a job without running it. From then on, its folder stands for it."""
        arguments = as_arguments(flags | {"out": folder})
        needs = list(dict.fromkeys(Path(word).parent for word in arguments[:-1] if Path(word).parent in self.jobs))
        ignored = baselines.ignored_flags(flags["method"]) if "method" in flags else set()
        identity = arguments + without(shlex.split(self.cfg.extra), ignored)
        job = Job(module, arguments if module == "eval" else identity, folder, folder / result, needs, identity)
        self.jobs.setdefault(folder, job)
        return folder

    def record(self, folder: Path) -> tuple[Path, str]:
        """(The job's summary file, its command as it would be under any --out.)"""
        job, name = self.jobs[folder], "-".join(folder.relative_to(self.root).parts)
        words = [word.removeprefix(f"{self.root}/") for word in (job.module, *job.identity)]
        return self.results / "runs" / f"{name}.json", shlex.join(words)

    def on_file(self, folder: Path) -> Json | None:
        path, wanted = self.record(folder)
        summary = json.loads(path.read_text()) if path.exists() else None
        if not summary or summary["command"] != wanted:
            return None
        is_record = (self.results / "runs" / "FROZEN").exists()  # of past runs, to be drawn as they are
        return summary if is_record or is_current(self.jobs[folder], summary.get("made_from", {})) else None

    def request(self, folder: Path) -> None:
        if not self.on_file(folder):
            self.start(folder)

    def start(self, folder: Path) -> Future[None]:
        if folder not in self.started:
            job, record = self.jobs[folder], folder / "command.json"  # other flags are for the job to refuse
            done = job.result.exists() and (not record.exists() or json.loads(record.read_text()) == job.identity)
            if done and not is_current(job, made_from(job)):
                if job.module == baselines.__name__:
                    sys.exit(f"{folder} was trained with other code or from another model. Choose another --out.")
                done = False
            needs = [] if done else list(map(self.start, job.needs))  # queued before it, so it cannot block them
            self.started[folder] = self.pool.submit(self.complete, job, done, needs)
        return self.started[folder]

    def complete(self, job: Job, done: bool, needs: list[Future[None]]) -> None:
        for need in needs:
            need.result()
        if not done:
            print(shlex.join(command(job, self.cfg.ranks)), flush=True)
            if self.cfg.print:
                return
            execute(job, self.cfg)
            write(job.folder / "command.json", json.dumps(job.identity))
        path, text = self.record(job.folder)
        path.parent.mkdir(parents=True, exist_ok=True)
        write(
            path,
            json.dumps(
                {"command": text, "made_from": made_from(job)} | self.summarise(job.folder), separators=(",", ":")
            )
            + "\n",
        )

    def summary(self, folder: Path) -> Any:
        """Waits for it. Under --print, it is None for a job that has yet to run."""
        if folder in self.started:
            self.started[folder].result()
        if not (summary := self.on_file(folder)) and not self.cfg.print:
            sys.exit(f"The code or the model was changed while {folder} ran. Undo that, or choose another --out.")
        return summary

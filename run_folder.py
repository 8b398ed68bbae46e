"""A run's flags, logs, checkpoints and resuming. Nothing here comes from the paper."""

import argparse
import dataclasses
import fcntl
import inspect
import json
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
from collections.abc import Callable, Iterable
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from data import digest, first_line
from rollout import DEVICE, RANK, WORLD, Weights, gather, weight_files

FORMAT = 1  # of config.json and checkpoint/
LOGS = ("metrics.jsonl", "samples.jsonl", "rollouts.jsonl")
SHARD_BYTES = 2**30  # of a file in model/, which is all that rank 0 holds while it saves

# ---- Commands --------------------------------------------------------------------------------------------


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(f"{message[0].upper()}{message[1:]}. See --help.")


def parse_flags(settings: type, description: str | None, argv: list[str] | None = None) -> dict[str, Any]:
    """The flags that were given. Each field of the dataclass is one, and its comment is its help."""
    source = "".join(inspect.getsource(cls) for cls in settings.__mro__[:-1])
    comments = dict(re.findall(r"(?m)^    (\w+): .*?  # (.*)$", source))
    parser = Parser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)
    defaults, hints = settings(), typing.get_type_hints(settings)
    for name, comment in comments.items():
        kind, default = hints[name], getattr(defaults, name)
        if typing.get_origin(kind) in (types.UnionType, typing.Union):  # X | None
            kind = typing.get_args(kind)[0]
        options: dict[str, Any] = {"type": kind}
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif typing.get_origin(kind) is list:
            options = {"type": typing.get_args(kind)[0], "nargs": "*"}
        elif typing.get_origin(kind) is typing.Literal:
            options = {"choices": typing.get_args(kind)}
        shown = "" if not default else f" [{default}]"
        parser.add_argument(
            f"--{name}", default=argparse.SUPPRESS, help=(comment + shown).replace("%", "%%"), **options
        )
    flags = vars(parser.parse_args(argv))
    for name, value in flags.items():
        for number in value if isinstance(value, list) else [value]:
            if type(number) in (int, float) and not name.startswith("tau") and not 0 <= number < math.inf:
                sys.exit(f"--{name} {number} must be a finite number that is not negative.")
    return flags


def say(message: str) -> None:
    if RANK == 0:
        from tqdm import tqdm

        tqdm.write(message)  # above the progress bar
        sys.stdout.flush()


def run_command(main: Callable[[], object]) -> NoReturn:
    """Runs main so that a signal, a mistake or a crash ends the process at once, even inside a collective."""

    def leave(status: int, message: object = "") -> NoReturn:
        sys.stdout.flush()
        if message:
            print(f"\n{message}" if sys.stderr.isatty() else message, file=sys.stderr, flush=True)
        os._exit(status)  # an orderly exit would wait for ranks and threads that may never answer

    def watch(parent: int) -> None:  # in a thread, since a handler would wait for the main one to leave C code
        while not select.select([signals], [], [], 1)[0]:
            if "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != parent:
                os._exit(1)  # torchrun was killed, and could not end its workers
        message = "Interrupted. Run the same command again to resume from the last save."
        leave(128 + os.read(signals, 1)[0], message if RANK == 0 else "")

    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: time.sleep(5))  # the main thread stands still while watch() ends it
    threading.Thread(target=watch, args=[os.getppid()], daemon=True).start()
    try:
        main()
    except SystemExit as stop:
        leave(1, stop.code) if isinstance(stop.code, str) else leave(stop.code or 0)
    except Exception as error:
        if isinstance(error, MemoryError) or re.search(r"out of memory|allocate memory|gpu_memory_util", str(error)):
            flags = "--token_budget, --activation_gb, --engine_memory or --max_new_tokens"
            leave(1, f"Out of memory. Lower {flags}, or use more ranks. ({first_line(error)})")
        if isinstance(error, OSError | SafetensorError) and re.search(r"(?i)space|quota|too large", str(error)):
            leave(1, f"The disk is full. Free some space and run the same command to resume. ({first_line(error)})")
        leave(1, traceback.format_exc())
    leave(0)


# ---- Files -----------------------------------------------------------------------------------------------


def flush(path: Path) -> None:
    """Forces a file, or a folder's list of files, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def write(path: Path, content: str) -> None:
    """Replaces a file all at once or not at all."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(content, encoding="utf-8")
    flush(partial)
    partial.replace(path)
    flush(path.parent)


def json_lines(rows: Iterable[Any]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    flush(path)


def read_rows(files: list[Path], name: str, shape: torch.Size, start: int, stop: int) -> Tensor:
    """Rows start:stop of a tensor that lies in one of the files, or is split by rows over several, in order."""
    parts, offset = [], 0
    for path in files:
        with safe_open(path, "pt") as file:
            if name in file.keys() and (piece := file.get_slice(name)).get_shape()[1:] == list(shape[1:]):  # noqa: SIM118
                rows = piece.get_shape()[0]
                parts.append(file.get_tensor(name)[max(0, start - offset) : max(0, stop - offset)])  # memory-mapped
                offset += rows
    if offset != shape[0]:
        sys.exit(f"{files[0].parent} has no {name} of shape {list(shape)}.")
    return torch.cat(parts)


def model_reader(name: str, config: Any, seed: int) -> Callable[[str, torch.Size, int, int], Tensor]:
    """read_rows on a model's files, or on the random weights of the built-in one."""
    if name != "tiny":
        files = weight_files(name)
        return lambda *what: read_rows(files, *what)
    torch.manual_seed(seed)
    weights = transformers.AutoModelForCausalLM.from_config(type(config).from_dict(config.to_dict())).state_dict()
    return lambda name, shape, start, stop: weights[name][start:stop]


@torch.no_grad()
def fill(shards: Iterable[tuple[str, Any]], read: Callable[[str, torch.Size, int, int], Tensor]) -> None:
    """Reads this rank's rows of each sharded tensor, and no others."""
    for name, tensor in shards:
        start, local = RANK * math.ceil(len(tensor) / WORLD), tensor.to_local()
        local.copy_(read(name, tensor.shape, start, start + len(local)))


def save_model(folder: Path, weights: Weights, config: Any, tokenizer: Any) -> None:
    """A plain Hugging Face folder, whole at every moment. All ranks call this, since gathering weights takes all."""
    if RANK:
        for _ in weights:
            pass
        return
    staged, tag = folder.with_name(f"{folder.name}.partial"), f"{time.time_ns():x}"
    shutil.rmtree(staged, ignore_errors=True)
    config.save_pretrained(staged)
    tokenizer.save_pretrained(staged)
    stops, context = config.eos_token_id, config.max_position_embeddings
    transformers.GenerationConfig(eos_token_id=stops, pad_token_id=stops[0], max_length=context).save_pretrained(staged)

    files: dict[str, str] = {}  # each tensor's file; a save's names are new, so the old index stays true
    shard: dict[str, Tensor] = {}
    for name, tensor in weights:
        if shard and tensor.nbytes + sum(t.nbytes for t in shard.values()) > SHARD_BYTES:
            files |= dict.fromkeys(shard, file := f"model-{tag}-{len(files)}.safetensors")
            write_tensors(staged / file, shard)
            shard = {}
        shard[name] = tensor.cpu()
    last = f"model-{tag}-{len(files)}.safetensors" if files else "model.safetensors"
    write_tensors(staged / last, shard)
    if files:
        index = {"metadata": {}, "weight_map": files | dict.fromkeys(shard, last)}
        write(staged / "model.safetensors.index.json", json.dumps(index, indent=2))

    new = sorted(os.listdir(staged), key=lambda name: name.endswith("index.json"))  # the index goes in last
    for name in new:
        flush(staged / name)
    if not folder.exists():
        staged.rename(folder)
        return
    for name in new:
        (staged / name).replace(folder / name)
    flush(folder)
    for stale in set(folder.glob("model*.safetensors*")) - {folder / name for name in new}:
        stale.unlink()
    staged.rmdir()


def lock(folder: Path) -> Any:
    """Claims a folder for as long as the returned file stays open."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = open(folder / ".lock", "w")  # noqa: SIM115
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f"Another run is using {folder}. Stop it, or choose another --out.")
    except OSError as error:
        sys.exit(f"--out {folder} cannot be written: {error.strerror}.")
    return file


def check_folder(folder: Path, marker: str) -> None:
    """Refuses a folder that holds files but not the marker that we leave in ours."""
    ours = {".lock", f"{marker}.partial"}
    if folder.is_dir() and not (folder / marker).exists() and set(os.listdir(folder)) - ours:
        sys.exit(f"--out {folder} holds other files. Choose a new or empty folder.")


# ---- The run's folder ------------------------------------------------------------------------------------


class RunFolder:
    """Rank 0 owns the folder and writes the logs. Every rank writes and reads its own rows of a checkpoint."""

    def __init__(self, cfg: Any, free: set[str], sources: list[Path], data: str) -> None:
        """Claims cfg.out, unless that would mix two runs. The settings in `free` may change between launches."""
        self.path, self.cfg = Path(cfg.out), cfg
        self.checkpoint = self.path / "checkpoint"
        self.lines = dict.fromkeys(LOGS, 0)
        self.saved_at = time.monotonic()
        self.wandb: Any = None
        self.config = dataclasses.asdict(cfg) | {
            "format_version": FORMAT,
            "source_hash": digest(sources),
            "data_hash": data,
            "commit": git_commit(),
            "versions": {name: version(name) for name in ("torch", "transformers", "vllm", "math-verify")},
            "ranks": WORLD,
            "run_id": f"{time.time_ns():x}",
        }
        if RANK == 0:
            check_folder(self.path, "config.json")
            self.lock = lock(self.path)
            if (self.path / "config.json").exists():
                self.compare(free)
            write(self.path / "config.json", json.dumps(self.config, indent=2))

    def compare(self, free: set[str]) -> None:
        text = (self.path / "config.json").read_text(errors="replace")
        if '"source_hash"' not in text:
            sys.exit(f"--out {self.path} holds other files. Choose a new or empty folder.")
        old, new, metrics = json.loads(text), self.config, self.path / LOGS[0]
        if old["format_version"] > FORMAT:
            sys.exit(f"{self.path} was written by a newer release (format {old['format_version']}). Update this one.")
        resumable = (self.checkpoint / "state.json").exists()
        if not resumable and not (self.path / "model").exists() and not (metrics.exists() and metrics.stat().st_size):
            return  # that launch never took a step, so there is nothing to lose
        fixed = sorted((old.keys() & {f.name for f in dataclasses.fields(self.cfg)} | {"method"}) - free)
        changes = [f"--{key} was {old.get(key)}, now {new.get(key)}" for key in fixed if old.get(key) != new.get(key)]
        if changes or old["data_hash"] != new["data_hash"]:
            what = "; ".join(changes) or "the rows of --data, or the tokenizer, have changed"
            sys.exit(f"{self.path} holds another run: {what}. Choose another --out.")
        if old["source_hash"] != new["source_hash"] and not self.cfg.resume_anyway:
            sys.exit(
                f"The training source has changed since {self.path} was saved. Choose another --out, or add --resume_anyway."
            )
        new["run_id"] = old["run_id"]

    def resume(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any] | None:
        """Loads the checkpoint, if there is one, cuts the logs back to it, and returns the state saved with it."""
        saved = None
        if (self.checkpoint / "state.json").exists():
            saved = json.loads((self.checkpoint / "state.json").read_text())
            self.lines = saved["lines"]
            for p in model.parameters() if saved["adam_step"] else ():
                step = torch.tensor(float(saved["adam_step"]), device=DEVICE)
                optimizer.state[p] = {"step": step, "exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
            for kind, tensors in checkpoint_tensors(model, optimizer).items():
                files = [self.checkpoint / saved["folder"] / f"{kind}-{r}.safetensors" for r in range(saved["ranks"])]
                fill(tensors.items(), lambda *what: read_rows(files, *what))  # noqa: B023
        if RANK == 0:
            self.sweep(saved["folder"] if saved else "")
            for name, count in self.lines.items():
                with open(self.path / name, "a+b") as file:
                    file.seek(0)
                    file.truncate(sum(map(len, islice(file, count))))
            if self.cfg.wandb:
                import wandb

                options = dict(id=self.config["run_id"], name=self.path.name, config=self.config, dir=self.path)
                self.wandb = wandb.init(project=self.cfg.wandb, resume="allow", **options)
                self.wandb.define_metric("*", step_metric="step")
        return saved and saved["state"]

    def log(self, name: str, rows: list[dict[str, Any]]) -> None:
        self.lines[name] += len(rows)
        if RANK == 0 and rows:
            with open(self.path / name, "a") as file:
                file.write(json_lines(rows))
            if self.wandb and name == LOGS[0]:
                self.wandb.log({key: value for key, value in rows[0].items() if value is not None})

    def amend_metrics(self, more: dict[str, Any]) -> None:
        """Adds to the last line: only after a step is logged does the loop learn that it was the last."""
        if RANK == 0 and self.lines[LOGS[0]]:
            *lines, last = (self.path / LOGS[0]).read_text().splitlines(keepends=True)
            write(self.path / LOGS[0], "".join(lines) + json_lines([json.loads(last) | more]))
            if self.wandb:
                self.wandb.log({"step": json.loads(last)["step"]} | more)

    def overdue(self) -> bool:
        return any(gather(time.monotonic() - self.saved_at > 60 * self.cfg.save_minutes))

    def save(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        """The tensors go into a new folder. Replacing state.json then makes that folder the checkpoint."""
        folder = self.checkpoint / gather(f"step-{state['step']}-{time.time_ns():x}")[0]
        folder.mkdir(parents=True, exist_ok=True)
        for kind, tensors in checkpoint_tensors(model, optimizer).items():
            local = {name: tensor.detach().to_local() for name, tensor in tensors.items()}
            write_tensors(folder / f"{kind}-{RANK}.safetensors", local)
        gather(None)
        if RANK == 0:
            for path in (folder, *(self.path / name for name in LOGS)):
                flush(path)
            adam_step = next((int(moments["step"]) for moments in optimizer.state.values()), 0)
            saved = dict(format_version=FORMAT, folder=folder.name, ranks=WORLD, adam_step=adam_step, lines=self.lines)
            write(self.checkpoint / "state.json", json.dumps(saved | {"state": state}, default=vars))
            self.sweep(folder.name)
        gather(None)
        self.saved_at = time.monotonic()

    def sweep(self, keep: str) -> None:
        """Deletes older checkpoints, and any that a kill left half written."""
        for folder in self.checkpoint.glob("step-*"):
            if folder.name != keep:
                shutil.rmtree(folder)

    def close(self) -> None:
        if self.wandb:
            self.wandb.finish()
        if RANK == 0:
            self.lock.close()


def checkpoint_tensors(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, dict[str, Any]]:
    tensors: dict[str, dict[str, Any]] = {"weights": dict(model.named_parameters())}
    for kind in ("exp_avg", "exp_avg_sq") if optimizer.state else ():
        tensors[kind] = {name: optimizer.state[p][kind] for name, p in model.named_parameters()}
    return tensors


def version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def git_commit() -> str | None:
    here = Path(__file__).parent
    if not (here / ".git").exists() or not shutil.which("git"):
        return None
    return subprocess.run(["git", "rev-parse", "HEAD"], cwd=here, capture_output=True, text=True).stdout.strip()

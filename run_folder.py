"""A run's flags, logs, checkpoints and resuming. None of the method is here."""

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
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, NoReturn

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from data import Chat, Row, digest, first_line
from rollout import DEVICE, RANK, WORLD, Weights, gather, own_rows, weight_files

FORMAT = 1  # of config.json and checkpoint/
LOGS = ("metrics.jsonl", "samples.jsonl", "rollouts.jsonl")
TERMINAL = sys.stderr.isatty()
SHARD_BYTES = 2**29  # of a file in model/, which is all that rank 0 holds while it saves
Reader = Callable[[str, torch.Size, int, int], Tensor]  # from a tensor's name, its shape, start and stop to those rows

# ---- Commands --------------------------------------------------------------------------------------------


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(f"{message[0].upper()}{message[1:]}. See --help.")


def parse_flags(settings: type, doc: str | None, argv: list[str] | None = None, **choices: Any) -> dict[str, Any]:
    """The flags that were given. Each field of the dataclass is one, and its comment is its help."""
    classes = settings.__mro__[:-1]  # a command's own flags come before those that it shares
    comments = dict(re.findall(r"(?m)^    (\w+): .*?  # (.*)$", "".join(map(inspect.getsource, classes))))
    layout = argparse.RawDescriptionHelpFormatter
    parser = Parser(usage="%(prog)s [flags]", description=doc, formatter_class=layout, allow_abbrev=False)
    defaults, hints = vars(settings()), typing.get_type_hints(settings)
    for name in dict.fromkeys(name for cls in classes for name in cls.__annotations__):
        kind, comment = hints[name], comments.get(name, "") + (f" [{defaults[name]}]" if defaults[name] else "")
        if typing.get_origin(kind) in (types.UnionType, typing.Union):  # X | None
            kind = typing.get_args(kind)[0]
        options: dict[str, Any] = {"type": kind, "choices": choices.get(name)}
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif typing.get_origin(kind) is list:
            options |= {"type": typing.get_args(kind)[0], "nargs": "*"}
        elif typing.get_origin(kind) is typing.Literal:
            options = {"choices": typing.get_args(kind)}
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS, help=comment.replace("%", "%%"), **options)
    flags = vars(parser.parse_args(argv))
    for name, value in flags.items():
        for number in value if isinstance(value, list) else [value]:
            if type(number) in (int, float) and not name.startswith("tau") and not 0 <= number < math.inf:
                sys.exit(f"--{name} {number} must be a finite number that is not negative.")
    return flags


def require(*checks: tuple[Any, str]) -> None:
    """Exits with the message of the first check that fails."""
    for passed, message in checks:
        if not passed:
            sys.exit(message)


def say(message: str) -> None:
    if RANK == 0:
        tqdm.write(message)  # above the progress bar
        sys.stdout.flush()


ADVICE = {  # for errors that are no fault of the code
    r"increasing `gpu_memory_util": "The engine's cache is too small. Raise --engine_memory or lower --context.",
    r"MemoryError|out of memory|allocate memory|desired GPU memory": (
        "Out of memory. Lower --token_budget, --activation_gb, --engine_memory or --max_new_tokens, or use more ranks."
    ),
    r"No space left|quota exceeded|File too large": "The disk is full. Free some space, then run this again to resume.",
}


def run_command(main: Callable[[], object]) -> NoReturn:
    """Runs main so that a signal, a mistake or a crash ends the process at once, even inside a collective."""

    def leave(status: int, message: object = "") -> NoReturn:
        sys.stdout.flush()
        if message:
            print(f"\n{message}" if TERMINAL else message, file=sys.stderr, flush=True)
        os._exit(status)  # an orderly exit would wait for ranks and threads that may never answer

    def watch(parent: int) -> None:  # in a thread, since a handler would wait for the main one to leave C code
        while not select.select([signals], [], [], 1)[0]:
            if "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != parent:
                os._exit(1)  # torchrun was killed, and could not end its workers
        message = f"Interrupted. Run the same command again to resume from {RunFolder.last_save}."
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
        if isinstance(stop.code, str):
            leave(1, stop.code)
        leave(stop.code or 0)
    except Exception as error:
        for pattern, advice in ADVICE.items():
            if re.search(pattern, repr(error)):
                leave(1, f"{advice} ({first_line(error)})")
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
    staged = path.with_name(f"{path.name}.partial")
    staged.write_text(content, encoding="utf-8")
    flush(staged)
    staged.replace(path)
    flush(path.parent)


def json_lines(rows: Iterable[Any]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    flush(path)


def read_slice(files: list[Path], name: str, shape: torch.Size, start: int, stop: int) -> Tensor:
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


def model_reader(name: str, config: Any, seed: int) -> Reader:
    """read_slice on a model's files, or on the random weights of the built-in one."""
    if name != "tiny":
        return partial(read_slice, weight_files(name))
    torch.manual_seed(seed)
    weights = transformers.AutoModelForCausalLM.from_config(type(config).from_dict(config.to_dict())).state_dict()
    return lambda name, shape, start, stop: weights[name][start:stop]


@torch.no_grad()
def fill(shards: Iterable[tuple[str, Any]], read: Reader) -> None:
    """Reads this rank's rows of each sharded tensor, and no others."""
    for name, tensor in shards:
        start, local = RANK * math.ceil(len(tensor) / WORLD), own_rows(tensor)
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


# ---- The run's folder ------------------------------------------------------------------------------------


class RunFolder:
    """Rank 0 owns the folder and writes the logs. Every rank writes and reads its own rows of a checkpoint."""

    last_save = "what is finished"  # for the message on an interruption

    def __init__(self, cfg: Any, free: set[str], source: list[Any]) -> None:
        """Claims cfg.out, unless that would mix two runs. The settings in `free` may change between launches."""
        self.path, self.cfg, self.checkpoint = Path(cfg.out), cfg, Path(cfg.out) / "checkpoint"
        self.lines, self.saved_at = dict.fromkeys(LOGS, 0), time.monotonic()
        self.save_minutes = cfg.save_minutes / 8  # doubles with each save, so an early stop or a full disk costs little
        files = sorted({Path(inspect.getfile(code)).resolve() for code in source}, key=lambda path: path.name)
        self.config = dataclasses.asdict(cfg) | {
            "format_version": FORMAT,
            "source_hash": digest(files),
            "commit": git_commit(),
            "versions": {name: version(name) for name in ("torch", "transformers", "vllm", "math-verify")},
            "ranks": WORLD,
            "run_id": f"{time.time_ns():x}",
        }
        self.old: dict[str, Any] = {}  # the config.json of the run that we resume
        if RANK == 0:
            others = {path.name for path in self.path.glob("*")} - {".lock", "config.json.partial"}
            ours = "config.json" in others and b'"source_hash"' in (self.path / "config.json").read_bytes()
            if others and not ours:
                sys.exit(f"--out {self.path} holds other files. Choose a new or empty folder.")
            self.lock = lock(self.path)
            logged = LOGS[0] in others and (self.path / LOGS[0]).stat().st_size
            if logged or "model" in others:  # otherwise there is nothing to lose
                if not any(self.checkpoint.glob("*")):
                    sys.exit(f"{self.path} holds a run, but no checkpoint to resume from. Choose another --out.")
                self.old = json.loads((self.path / "config.json").read_text())
                self.compare(free)

    def compare(self, free: set[str]) -> None:
        old, new = self.old, self.config
        if old["format_version"] > FORMAT:
            sys.exit(f"{self.path} was written by a newer release (format {old['format_version']}). Update this one.")
        fixed = sorted((old.keys() & vars(self.cfg).keys() | {"method"}) - free)
        if changes := [f"--{k} was {old.get(k)}, now {new.get(k)}" for k in fixed if old.get(k) != new.get(k)]:
            sys.exit(f"{self.path} holds another run: {'; '.join(changes)}. Choose another --out.")
        if old["source_hash"] != new["source_hash"] and not self.cfg.resume_anyway:
            sys.exit(f"The source has changed since {self.path} was saved. Choose another --out, or --resume_anyway.")
        new["run_id"] = old["run_id"]

    def inputs_changed(self) -> bool:
        """Since the run began. Its id is that moment."""
        paths = [Path(name) for name in (self.cfg.model, *self.cfg.data)]
        times = [each.stat().st_mtime_ns for path in paths if path.exists() for each in (path, *path.rglob("*"))]
        return self.old["data"] != self.cfg.data or max(times, default=0) > int(self.old["run_id"], 16)

    def begin(self, data_hash: str) -> None:
        if self.old.get("data_hash", data_hash) != data_hash:
            if self.old["source_hash"] == self.config["source_hash"] or self.inputs_changed():
                sys.exit(f"{self.path} holds another run: its --data or its tokenizer differs. Choose another --out.")
            say("The changed source prepares other rows from the same --data. The run goes on with those.")
        if RANK == 0:
            write(self.path / "config.json", json.dumps(self.config | {"data_hash": data_hash}, indent=2))
            self.checkpoint.mkdir(exist_ok=True)
            (self.checkpoint / "begun").touch()  # tells a kill during the first save from an emptied folder

    def resume(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any] | None:
        """Loads the checkpoint, if there is one, cuts the logs back to it, and returns the state saved with it."""
        saved, RunFolder.last_save = None, "the start, as nothing is saved yet (see --save_every)"
        if (self.checkpoint / "state.json").exists():
            saved = json.loads((self.checkpoint / "state.json").read_text())
            self.lines, RunFolder.last_save = saved["lines"], f"step {saved['state']['step']:,}"
            say(f"Resuming after {self.last_save}.")
            for p in model.parameters() if saved["adam_step"] else ():
                step = torch.tensor(float(saved["adam_step"]), device=DEVICE)
                optimizer.state[p] = {"step": step, "exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
            for kind, tensors in checkpoint_tensors(model, optimizer).items():
                files = [self.checkpoint / saved["folder"] / f"{kind}-{r}.safetensors" for r in range(saved["ranks"])]
                fill(tensors.items(), partial(read_slice, files))
        elif self.old:
            say("The run was stopped before its first save, so it starts again from step 0.")
        if RANK == 0:
            self.sweep(saved["folder"] if saved else "")
            for name, count in self.lines.items():
                with open(self.path / name, "a+b") as file:
                    file.seek(0)
                    file.truncate(sum(map(len, islice(file, count))))
        return saved and saved["state"]

    def append(self, name: str, rows: list[dict[str, Any]]) -> None:
        self.lines[name] += len(rows)
        if RANK == 0 and rows:
            with open(self.path / name, "a") as file:
                file.write(json_lines(rows))

    def overdue(self) -> bool:
        return any(gather(time.monotonic() - self.saved_at > 60 * self.save_minutes))

    def save(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        """The tensors go into a new folder. Replacing state.json then makes that folder the checkpoint."""
        folder = self.checkpoint / gather(f"step-{state['step']}-{time.time_ns():x}")[0]
        folder.mkdir(parents=True, exist_ok=True)
        for kind, tensors in checkpoint_tensors(model, optimizer).items():
            local = {name: own_rows(tensor.detach()) for name, tensor in tensors.items()}
            write_tensors(folder / f"{kind}-{RANK}.safetensors", local)
        gather(None)
        if RANK == 0:
            for path in (folder, *(self.path / name for name in LOGS)):
                flush(path)
            adam_step = next((int(moments["step"]) for moments in optimizer.state.values()), 0)
            saved = dict(format_version=FORMAT, folder=folder.name, ranks=WORLD, adam_step=adam_step, lines=self.lines)
            write(self.checkpoint / "state.json", json.dumps(saved | {"state": state}, default=vars))
            RunFolder.last_save = f"step {state['step']:,}"
            self.sweep(folder.name)
        gather(None)
        self.saved_at, self.save_minutes = time.monotonic(), min(2 * self.save_minutes, self.cfg.save_minutes)

    def sweep(self, keep: str) -> None:
        """Deletes older checkpoints, and any that a kill left half written."""
        for folder in self.checkpoint.glob("step-*"):
            if folder.name != keep:
                shutil.rmtree(folder)

    def close(self) -> None:
        if RANK == 0:
            self.lock.close()
        gather(None)  # no rank leaves while another still needs it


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


# ---- Logs ------------------------------------------------------------------------------------------------


class Log:
    """Turns the loop's groups and steps into the three logs, the progress bar and Weights & Biases."""

    PHASES = ("sync", "sample", "grade", "wait", "check", "train", "eval", "save")

    def __init__(self, folder: RunFolder, state: Any, total_prompts: int) -> None:
        self.folder, self.state, self.cfg = folder, state, folder.cfg
        self.sums: dict[str, float] = defaultdict(int)  # since the last line of metrics.jsonl
        self.rollouts: list[dict[str, float]] = []  # likewise
        self.before: dict[str, Any] = {}  # the evaluation before the first step, which goes into that step's line
        self.wandb: Any = None
        if self.cfg.wandb and RANK == 0:
            import wandb

            run: Any = dict(id=folder.config["run_id"], name=folder.path.name, config=folder.config, dir=folder.path)
            self.wandb = wandb.init(project=self.cfg.wandb, resume="allow", **run)
            self.wandb.define_metric("*", step_metric="step")
        self.unit, total = ("step", self.cfg.steps) if self.cfg.steps else ("prompts", total_prompts)
        done, unit, pause = getattr(state, self.unit), f" {self.unit}", 0.2 if TERMINAL else 30
        self.bar = tqdm(total=total, initial=done, unit=unit, mininterval=pause, smoothing=0, disable=RANK > 0)
        self.clock = time.perf_counter()

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.sums[f"time_{phase}"] += time.perf_counter() - start

    def baseline(self, evaluation: dict[str, Any]) -> None:
        self.before = {f"{name}_before": value for name, value in evaluation.items()}
        say(f"step 0: held-out accuracy {evaluation['eval_accuracy']:.1%}")
        self.sums.clear()
        self.clock = time.perf_counter()

    def round(self, groups: list[Any], rows: list[Row], chat: Chat, gap: float, killed: int) -> None:
        for group in groups:
            for tokens, logps, r, R in zip(group.responses, group.logps, group.core, group.rewards, strict=True):
                rewards = {"reward": R, "core_reward": r, "auxiliary_reward": R - r}
                shape = {"length": len(tokens), "cut_off": tokens[-1] not in chat.stop_ids}
                self.rollouts.append(rewards | shape | {"entropy": -fmean(logps)})  # Eq. 19, from sampled tokens
        self.state.round_metrics["logprob_gap"] = gap
        self.sums["prompts"] += len(groups)
        self.sums["checks_killed"] += killed
        for group, row in zip(groups[:2], rows, strict=False):
            line = {"id": row.id, "sampled_at": group.sampled_at, "problem": row.problem, "answer": row.answer}
            line |= {"responses": list(map(chat.decode, group.responses)), "rewards": group.rewards}
            self.folder.append("rollouts.jsonl", [line])

    def samples(self, groups: list[Any], step: int | None) -> list[dict[str, Any]]:
        lines = []
        for g in groups:
            line = {"id": g.id, "sampled_at": g.sampled_at, "step": step, "core": g.core, "rewards": g.rewards}
            line |= {"M": g.M if g.core else None, "D": g.D if g.core else None, "alpha": g.alpha}
            tokens = {"prompt_ids": g.prompt, "demo_ids": g.demo or None, "response_ids": g.responses}
            lines.append(line | tokens if self.cfg.log_tokens else line)
        self.folder.append("samples.jsonl", lines)
        return lines

    def filtered(self) -> None:
        self.sums["filtered"] += len(self.samples(self.state.filtered, None))
        self.state.filtered.clear()

    def step(self, batch: list[Any], terms: list[Any], metrics: dict[str, Any]) -> None:
        """alpha, M and D are over the step's prompts. Rewards and lengths are over all that was last sampled."""
        self.filtered()
        state, sums, samples = self.state, self.sums, self.samples(batch, self.state.step)
        if self.rollouts:
            state.round_metrics |= {name: fmean(r[name] for r in self.rollouts) for name in self.rollouts[0]}
            state.round_metrics["filtered"] = sums["filtered"] / sums["prompts"]
        line = {"step": state.step, "prompts": state.prompts, "demonstrations": state.demonstrations}
        for name in ("alpha", "M", "D"):
            values = [sample[name] for sample in samples if sample[name] is not None]
            line[name] = fmean(values) if values else None
        for kind in ("sft", "rl"):  # of the prompts, those that get a gradient of this kind
            line[f"{kind}_share"] = len({id(t.sequences[0].prompt) for t in terms if t.kind == kind}) / len(batch)
        line |= state.round_metrics | metrics | self.before
        line |= {"tokens_generated": sum(r["length"] for r in self.rollouts), "checks_killed": sums["checks_killed"]}
        line |= {f"time_{phase}": sums[f"time_{phase}"] for phase in self.PHASES}
        line["time_wait"], line["seconds"] = fmean(gather(line["time_wait"])), time.perf_counter() - self.clock
        line["wait_share"] = line["time_wait"] / line["seconds"]
        self.clock, self.rollouts, self.before = time.perf_counter(), [], {}
        sums.clear()
        self.folder.append("metrics.jsonl", [line])
        self.show(line)

    def amend(self, more: dict[str, Any]) -> None:
        """Adds to the last line: only after a step is logged does the loop learn that it was the last."""
        if RANK == 0 and self.state.step:
            *lines, last = (self.folder.path / LOGS[0]).read_text().splitlines(keepends=True)
            write(self.folder.path / LOGS[0], "".join(lines) + json_lines([line := json.loads(last) | more]))
            self.show(line)

    def show(self, line: dict[str, Any]) -> None:
        if self.wandb:
            self.wandb.log({name: value for name, value in line.items() if value is not None})
        shown = {name: f"{line[name]:.3f}" for name in ("alpha", "core_reward", "loss") if line.get(name) is not None}
        self.bar.set_postfix(shown, refresh=False)
        self.bar.update(line[self.unit] - self.bar.n)
        if "eval_accuracy" in line:
            rest = "".join(f", {name} {value}" for name, value in shown.items())
            say(f"step {line['step']}: held-out accuracy {line['eval_accuracy']:.1%}{rest}")

    def close(self) -> None:
        self.bar.close()
        if self.wandb:
            self.wandb.finish()

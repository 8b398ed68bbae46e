"""Saving and resuming. Every rank writes and reads its own rows of each tensor. docs/runs.md has the format."""

import json
import shutil
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.optim import Optimizer

from run_folder import FORMAT, Interruption
from support.console import RANK, WORLD, say
from support.files import Json, flush, write
from support.model import Reader, fill, read_slice, write_tensors
from support.ranks import barrier, gather, own_rows, whole


class Checkpoint:
    """A run's latest save. The tensors go into a new folder, and replacing state.json makes that folder count."""

    def __init__(self, folder: Path, every: int, minutes: float) -> None:
        self.folder = folder
        self.every = every
        self.minutes = minutes
        self.interval = minutes / 8  # doubles with each save, so an early stop or a full disk costs little
        self.saved_at = time.monotonic()
        self.saved: Json = {}  # what state.json holds
        Interruption.resume_from = "the start, as nothing is saved yet (see --save_every)"
        if (folder / "state.json").exists():
            self.remember(json.loads((folder / "state.json").read_text()))
            say(f"Resuming after {Interruption.resume_from}.")

    def remember(self, saved: Json) -> None:
        self.saved = saved
        Interruption.resume_from = f"step {saved['state']['step']:,}"

    def is_due(self, step: int) -> bool:
        last_step = self.saved["state"]["step"] if self.saved else 0
        if self.every and step % self.every == 0 and step > last_step:
            return True
        return any(gather(time.monotonic() - self.saved_at > 60 * self.interval))

    def reader(self, kind: str = "weights") -> Reader:
        tensors = self.folder / self.saved["folder"]
        return partial(read_slice, [tensors / f"{kind}-{rank}.safetensors" for rank in range(self.saved["ranks"])])

    def save(self, policy: nn.Module, optimizer: Optimizer, state: Json, log: Json) -> None:
        folder = self.folder / gather(f"step-{state['step']}-{time.time_ns():x}")[0]
        folder.mkdir(parents=True, exist_ok=True)
        described, by_rows, others = take_apart(policy, optimizer)
        files = {f"{kind}-{RANK}": tensors for kind, tensors in by_rows.items()}
        for name, tensors in (files if RANK else files | {"others": others}).items():
            write_tensors(folder / f"{name}.safetensors", tensors)
            flush(folder / f"{name}.safetensors")
        barrier()
        saved = {"format_version": FORMAT, "folder": folder.name, "ranks": WORLD, "optimizer": described}
        saved |= log | {"state": state}
        if RANK == 0:
            flush(folder)
            write(self.folder / "state.json", json.dumps(saved))
            for older in set(self.folder.glob("step-*")) - {folder}:  # with any that a kill left half written
                shutil.rmtree(older)
        barrier()
        self.remember(saved)
        self.saved_at = time.monotonic()
        self.interval = min(2 * self.interval, self.minutes)

    def restore(self, policy: nn.Module, optimizer: Optimizer) -> None:
        """Gives a new optimizer the saved one's state."""
        parameters = dict(policy.named_parameters())
        if self.saved["format_version"] == 1:
            described, others = version_1_adam(self.saved["adam_step"], list(parameters)), {}
        else:
            described = self.saved["optimizer"]
            others = load_file(self.folder / self.saved["folder"] / "others.safetensors")
        if described["type"] != type(optimizer).__name__:
            say(f"The saved optimizer was {described['type']}, so {type(optimizer).__name__} starts afresh.")
            return

        def put_together(name: str, value: object) -> object:
            p = parameters[name]
            match value:
                case {"by_rows": str(kind)}:
                    tensor = torch.zeros_like(p)
                    fill([(name, tensor)], self.reader(kind))
                    return tensor
                case {"whole": str(key)} if others[key].dim():  # beside a sharded parameter, a replicated tensor
                    tensor = p.new_zeros(others[key].shape)
                    own_rows(tensor).copy_(others[key])
                    return tensor
                case {"whole": str(key)}:
                    return others[key]
                case dict():
                    return {key: put_together(name, each) for key, each in value.items()}
                case list():
                    return [put_together(name, each) for each in value]
            return value

        names = {p: name for name, p in parameters.items()}
        order = [names[p] for group in optimizer.param_groups for p in group["params"]]
        state = {
            i: put_together(name, described["state"][name])
            for i, name in enumerate(order)
            if name in described["state"]
        }
        groups = optimizer.state_dict()["param_groups"]
        for group, changed in zip(groups, described["groups"], strict=False):
            group |= changed
        optimizer.load_state_dict({"state": state, "param_groups": groups})  # it puts step counts on their device


def take_apart(policy: nn.Module, optimizer: Optimizer) -> tuple[Json, dict[str, dict[str, Tensor]], dict[str, Tensor]]:
    """(The optimizer as JSON, this rank's rows of what has a parameter's shape, all other tensors whole.)"""
    by_rows: dict[str, dict[str, Tensor]] = defaultdict(dict)
    others: dict[str, Tensor] = {}

    def set_aside(tensor: Tensor) -> Json:
        key = str(len(others))
        others[key] = whole(tensor).cpu().contiguous()
        return {"whole": key}

    state: dict[str, Json] = defaultdict(dict)
    for name, p in policy.named_parameters():
        by_rows["weights"][name] = own_rows(p.detach())
        for kind, value in optimizer.state.get(p, {}).items():  # a frozen parameter has none
            if isinstance(value, Tensor) and value.shape == p.shape:
                by_rows[kind][name] = own_rows(value)
                value = {"by_rows": kind}
            state[name][kind] = value
    groups = [  # some optimizers count in these. What has not changed is left to the source
        {key: value for key, value in group.items() if key != "params" and value != optimizer.defaults.get(key)}
        for group in optimizer.param_groups
    ]
    described = {"type": type(optimizer).__name__, "state": state, "groups": groups}
    return json.loads(json.dumps(described, default=set_aside)), by_rows, others


def version_1_adam(step: int, names: list[str]) -> Json:
    """Format version 1 knew one optimizer, which held both moments of every parameter or of none."""
    moments = {"step": step, "exp_avg": {"by_rows": "exp_avg"}, "exp_avg_sq": {"by_rows": "exp_avg_sq"}}
    return {"type": "AdamW", "state": dict.fromkeys(names if step else (), moments), "groups": []}

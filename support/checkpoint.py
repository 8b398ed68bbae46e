"""Saving and resuming. Every rank writes and reads its own rows of each tensor. docs/runs.md has the format."""

import json
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.optim import Optimizer

from run_folder import FORMAT, UNSAVED
from support import lora, version1
from support.console import RANK, WORLD, say
from support.files import Json, damaged, read_sealed, seal, write_sealed
from support.model import Reader, fill, read_slice, write_tensors
from support.ranks import barrier, from_rank_0, gather_lists, own_rows, whole
from support.stock import tensors


class Checkpoint:
    """A run's latest save. The tensors go into a new folder, which counts from when it has its state.json."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.saved = from_rank_0(self.latest)  # what state.json holds; empty before the first save
        if self.saved:
            mine = dict(list(self.saved["files"].items())[RANK::WORLD])
            if path := damaged(folder / self.saved["folder"], mine):
                sys.exit(f"{path} is damaged or missing. {self.last_resort()}")
            barrier()

    def last_resort(self) -> str:
        return f"Restore it from a copy, or start from --model {self.folder.parent / 'model'} with another --out."

    def latest(self) -> Json:
        """From state.json or, if that is lost, from the copy beside the tensors."""
        main = self.folder / "state.json"
        copies = sorted(self.folder.glob("step-*/state.json"), key=lambda path: int(path.parent.name.split("-")[1]))
        if saved := read_sealed(main) or version1.checkpoint(main):
            return saved
        if copies and (saved := read_sealed(copies[-1])):
            say(f"{main} is damaged or missing, so its copy in {copies[-1].parent} is used.")
            return saved
        if main.exists() or copies or (any(self.folder.glob("step-*")) and not (self.folder / UNSAVED).exists()):
            sys.exit(f"{main} is damaged or missing. {self.last_resort()}")
        return {}

    def state(self, epoch_size: int, group: Callable[..., object]) -> Json:
        """The loop's saved state, with `group` called on the fields of each group in it."""
        if not self.saved:
            return {}
        state = self.saved["state"]
        if self.saved["format_version"] == 1:
            state = version1.state(state, epoch_size)
        lists = state.keys() & {"queue", "filtered", "buffer", "unfinished"}
        return state | {name: [group(**each) for each in state[name]] for name in lists}

    def weights(self, start: Callable[[], Reader]) -> Reader:
        """The start model's until the first save, and under LoRA for all but the adapters."""
        if not self.saved:
            return start()
        if "adapter" not in self.saved:
            return self.reader()
        saved, frozen = self.reader(), start()
        return lambda name, *rows: (saved if lora.is_adapter(name) else frozen)(name, *rows)

    def reader(self, kind: str = "weights") -> Reader:
        folder = self.folder / self.saved["folder"]
        return partial(read_slice, [folder / f"{kind}-{rank}.safetensors" for rank in range(self.saved["ranks"])])

    def save(self, policy: nn.Module, optimizer: Optimizer, step: int, more: Json) -> None:
        """Nothing older is deleted until this save is whole."""
        folder = self.folder / from_rank_0(lambda: f"step-{step}-{time.time_ns():x}")
        folder.mkdir(parents=True, exist_ok=True)
        described, by_rows, others = take_apart(policy, optimizer)
        files = {f"{kind}-{RANK}.safetensors": rows for kind, rows in by_rows.items()}
        if RANK == 0:
            files["others.safetensors"] = others
        with ThreadPoolExecutor(2) as pool:  # one file goes to the disk while the next is written
            sealing = []
            for name, content in files.items():
                write_tensors(folder / name, content)
                sealing.append(pool.submit(seal, folder, [name]))
        hashes = dict(gather_lists([pair for each in sealing for pair in each.result().items()]))
        self.saved = dict(format_version=FORMAT, folder=folder.name, ranks=WORLD, files=hashes, optimizer=described)
        self.saved |= more
        if RANK == 0:
            write_sealed(folder / "state.json", self.saved)
            write_sealed(self.folder / "state.json", self.saved)
            (self.folder / UNSAVED).unlink(missing_ok=True)
            for older in set(self.folder.glob("step-*")) - {folder}:  # with any that a kill left half written
                shutil.rmtree(older)
        barrier()

    def restore(self, policy: nn.Module, optimizer: Optimizer) -> None:
        """Gives a new optimizer the saved one's state."""
        parameters = dict(policy.named_parameters())
        described = self.saved["optimizer"]
        others = cache(lambda: load_file(self.folder / self.saved["folder"] / "others.safetensors"))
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
                case {"whole": str(key)} if others()[key].dim():  # beside a sharded parameter, a replicated tensor
                    tensor = p.new_zeros(others()[key].shape)
                    own_rows(tensor).copy_(others()[key])
                    return tensor
                case {"whole": str(key)}:
                    return others()[key]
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
    is_adapted = bool(lora.adapters(policy))
    for name, p in tensors(policy).items():
        if is_adapted and not lora.is_adapter(name):  # inputs/model has it
            continue
        if isinstance(p, nn.Parameter) or RANK == 0:  # a buffer is not split
            by_rows["weights"][name] = torch.atleast_1d(own_rows(p.detach()))
        for kind, value in optimizer.state.get(p, {}).items():  # a frozen parameter has none
            if isinstance(value, Tensor) and value.shape == p.shape:
                by_rows[kind][name] = torch.atleast_1d(own_rows(value))
                value = {"by_rows": kind}
            state[name][kind] = value
    groups = [  # some optimizers count in these. What has not changed is left to the source
        {key: value for key, value in group.items() if key != "params" and value != optimizer.defaults.get(key)}
        for group in optimizer.param_groups
    ]
    described = {"type": type(optimizer).__name__, "state": state, "groups": groups}
    return json.loads(json.dumps(described, default=set_aside)), by_rows, others

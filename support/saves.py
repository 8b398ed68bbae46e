"""What a run keeps, and when: its checkpoint, model/, adapter/, best/ and models/step-N/."""

import json
import time
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from run_folder import Interruption
from support.checkpoint import Checkpoint
from support.console import RANK, or_exit, say
from support.files import Json, damaged, write
from support.inputs import model_folder
from support.log import Log
from support.lora import save_adapter
from support.model import Model, full_weights, save_model
from support.ranks import from_rank_0, gather

RANKED_BY = ("eval_accuracy", "eval_core_reward")


class Saves:
    """All ranks call each method together."""

    def __init__(self, checkpoint: Checkpoint, model: Model, policy: nn.Module, optimizer: Optimizer, config: Json):
        self.checkpoint = checkpoint
        self.folder = checkpoint.folder.parent
        self.model = model
        self.policy = policy
        self.optimizer = optimizer
        self.config = config  # the run's settings
        self.minutes = (
            config["save_minutes"] / 8
        )  # doubles with each save, so an early stop or a full disk costs little
        self.saved_at = time.monotonic()
        self.step = 0  # of the last save
        Interruption.resume_from = "the start, as nothing is saved yet (see --save_every)"
        if checkpoint.saved:
            checkpoint.restore(policy, optimizer)
            self.saved(checkpoint.saved["state"]["step"])
            say(f"Resuming after {Interruption.resume_from}.")

    def saved(self, step: int) -> None:
        self.step = step
        self.saved_at = time.monotonic()
        Interruption.resume_from = f"step {step:,}"

    def write_model(self, name: str | Path) -> dict[str, str]:
        return save_model(self.folder / name, self.model, full_weights(self.policy, self.model.config.dtype))

    def are_due(self, step: int) -> bool:
        every = self.config["save_every"]
        if every and step % every == 0 and step > self.step:
            return True
        return any(gather(time.monotonic() - self.saved_at > 60 * self.minutes))

    def save(self, state: Json, log: Log) -> None:
        """The checkpoint holds the hashes of model/, so that a finished run can tell whether that is still its own."""
        with log.timing("save"):
            more = log.bookmark() | {"model": self.write_model("model"), "state": state}
            if rank := self.config["lora_rank"]:
                base = model_folder(self.folder.resolve())  # with the run's RoPE, which the start model may lack
                more["adapter"] = save_adapter(self.folder / "adapter", self.policy, rank, base)
            self.checkpoint.save(self.policy, self.optimizer, state["step"], more)
        self.saved(state["step"])
        self.minutes = min(2 * self.minutes, self.config["save_minutes"])

    def model_is_intact(self) -> bool:
        saved = self.checkpoint.saved
        folders = saved.keys() & {"model", "adapter"}  # format version 1 has the hashes of neither
        return from_rank_0(lambda: bool(folders) and not any(damaged(self.folder / x, saved[x]) for x in folders))

    def keep(self, step: int, metrics: Json, log: Log) -> None:
        """The model after this step, if --keep_every asks for it, and if the metrics hold its best evaluation."""
        record: Json = {"step": step} | {name: value for name, value in metrics.items() if name.startswith("eval_")}
        with log.timing("save"):
            if self.config["keep_every"] and step % self.config["keep_every"] == 0:
                self.write_model(Path("models", f"step-{step}"))
            if "eval_accuracy" in record and from_rank_0(lambda: self.is_best(record)):
                record["files"] = self.write_model("best")
                if RANK == 0:
                    write(self.folder / "best" / "evaluation.json", json.dumps(record, indent=2))

    def is_best(self, record: Json) -> bool:
        """best/ keeps its own score, since it may be newer than the checkpoint that a run resumes from."""
        path = self.folder / "best" / "evaluation.json"
        if not path.exists():
            return True
        with or_exit(f"{path} is damaged. Move its folder away"):
            best = json.loads(path.read_text())
            if harmed := damaged(path.parent, best["files"]):
                say(f"{harmed} is damaged or missing, so best/ starts again.")
                return True
            if best["eval_key"] == record["eval_key"]:
                return [record[name] for name in RANKED_BY] > [best[name] for name in RANKED_BY]
        aside = self.folder / f"best-{best['eval_key']}-step-{best['step']}"
        path.parent.rename(aside)
        say(f"The benchmarks have changed, so best/ starts again. The best model on the earlier ones is now {aside}.")
        return True

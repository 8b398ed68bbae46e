"""--lora_rank: low-rank adapters (Hu et al., 2021) on frozen projections. W becomes W + ALPHA / rank * B A."""

import json
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor, nn

from support.console import RANK
from support.files import seal, write
from support.ranks import whole

ALPHA = 32  # with a scale of ALPHA / rank, one learning rate suits every rank


class Adapter(nn.Module):
    def __init__(self, projection: nn.Module, rank: int) -> None:
        super().__init__()
        self.transposed = not isinstance(projection, nn.Linear)  # transformers' Conv1D stores [in, out]
        rows, columns = projection.get_parameter("weight").shape[:: -1 if self.transposed else 1]
        self.A = nn.Parameter(torch.empty(rank, columns, device="meta"))
        self.B = nn.Parameter(torch.empty(rows, rank, device="meta"))
        self.scale = ALPHA / rank
        self.is_on = True
        projection.register_forward_hook(self.add)

    def add(self, projection: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + F.linear(self.scale * F.linear(inputs[0], self.A), self.B) if self.is_on else output

    def merged(self, weight: Tensor) -> Tensor:
        A, B = whole(self.A.detach()), whole(self.B.detach())
        total = torch.addmm(weight.float(), *((A.T, B.T) if self.transposed else (B, A)), alpha=self.scale)
        return total if weight.dtype == torch.float32 else rounded_fairly(total)


def rounded_fairly(exact: Tensor) -> Tensor:
    """To bf16, up or down by chance, so that it is right on average. The nearest value would be the frozen weight,
    wherever the update is under half a step of bf16. The chances are the same at every call."""
    generator = torch.Generator(exact.device).manual_seed(0)
    noise = torch.randint(2**16, exact.shape, generator=generator, dtype=torch.int32, device=exact.device)
    return noise.add_(exact.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32).bfloat16()


def adapt(model: nn.Module, projections: list[str], rank: int) -> None:
    """Freezes a model that has no weights yet, and gives these of its modules an adapter."""
    if not projections:
        sys.exit("--lora_rank finds no projection to adapt in this model's blocks. Leave it out.")
    model.requires_grad_(False)
    for projection in map(model.get_submodule, projections):
        projection.adapter = Adapter(projection, rank)


def adapters(model: nn.Module) -> dict[str, Adapter]:
    """By their projections' names."""
    return {name.removesuffix(".adapter"): each for name, each in model.named_modules() if isinstance(each, Adapter)}


def is_adapter(name: str) -> bool:
    return name.endswith((".adapter.A", ".adapter.B"))


def initial(name: str, shape: torch.Size, seed: int) -> Tensor:
    """As PEFT starts one: A like a linear layer, and B at 0. It is the same on any number of ranks."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    bound = shape[1] ** -0.5 if name.endswith("A") else 0.0
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


@contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """Meanwhile, it is the start model."""
    for adapter in adapters(model).values():
        adapter.is_on = False
    yield
    for adapter in adapters(model).values():
        adapter.is_on = True


def save_adapter(folder: Path, model: nn.Module, rank: int, base: str) -> dict[str, str]:
    """In PEFT's format. All ranks call this, and rank 0 gets the hashes of its files."""
    found = adapters(model)
    tensors = {
        f"base_model.model.{name}.lora_{kind}.weight": whole(p.detach()).cpu()
        for name, adapter in found.items()
        for kind, p in adapter.named_parameters()
    }
    if RANK:
        return {}
    config = dict(peft_type="LORA", task_type="CAUSAL_LM", base_model_name_or_path=base, r=rank, lora_alpha=ALPHA)
    config |= dict(target_modules=list(found), fan_in_fan_out=any(each.transposed for each in found.values()))
    folder.mkdir(exist_ok=True)
    write(folder / "adapter_config.json", json.dumps(config, indent=2))
    (folder / "adapter_model.partial").write_bytes(save(tensors, metadata={"format": "pt"}))
    seal(folder, ["adapter_model.partial"])  # on the disk before it takes the last one's place
    (folder / "adapter_model.partial").replace(folder / "adapter_model.safetensors")
    return seal(folder, ["adapter_config.json", "adapter_model.safetensors"])

"""This rank's device, and the collectives between ranks."""

import glob
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributed.tensor import DTensor

from support.console import LOCAL_RANK, LOCAL_WORLD, RANK, WORLD, or_exit

T = TypeVar("T")
CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda", LOCAL_RANK) if CUDA else torch.device("cpu")
NVIDIA_DEVICES = "/dev/nvidia[0-9]*"


def require_usable_gpus() -> None:
    """PyTorch takes an NVIDIA device that it cannot use for none at all, and the run would go to the CPU."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles")  # the last is Slurm's
    if not CUDA and not hidden and glob.glob(NVIDIA_DEVICES):
        advice = "See docs/gpus.md for the driver, or set CUDA_VISIBLE_DEVICES= to use the CPU"
        with or_exit(f"This machine has an NVIDIA GPU that torch {torch.__version__} cannot use. {advice}. The cause"):
            torch.cuda.init()
            raise RuntimeError("no device is visible")


def start_ranks() -> None:
    """Joins the process group, which under plain `python` has one member."""
    if CUDA:
        if (visible := torch.cuda.device_count()) < LOCAL_WORLD:
            sys.exit(f"--nproc_per_node={LOCAL_WORLD} needs a GPU per rank, and {visible} are visible.")
        torch.cuda.set_device(DEVICE)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length; the flash kernel does not
    if not dist.is_initialized():
        os.environ.update(RANK=str(RANK), LOCAL_RANK=str(LOCAL_RANK))  # vLLM reads them
        backend = "nccl" if CUDA else "gloo"
        store = dist.HashStore() if WORLD == 1 else None
        patience = timedelta(hours=6)  # a collective must outlast rank 0's downloads, and the slowest rank's benchmark
        dist.init_process_group(backend, rank=RANK, world_size=WORLD, store=store, timeout=patience)


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * WORLD
    if WORLD > 1:
        dist.all_gather_object(values, value)
    return values


def gather_lists(items: list[T]) -> list[T]:
    return [item for share in gather(items) for item in share]


def from_rank_0(work: Callable[[], T]) -> T:
    """Rank 0 does the work while the others wait, and all get its result."""
    return cast(T, gather(None if RANK else work())[0])


def barrier() -> None:
    gather(None)


def whole(tensor: Tensor) -> Tensor:
    """All the rows of a tensor that FSDP may have split over the ranks."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_rows(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def on_device(values: ArrayLike, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.as_tensor(values, dtype=dtype).to(DEVICE, non_blocking=True)


def device_bytes() -> int:
    """The memory that one rank can count on. On a CPU, half is left to other programs."""
    if CUDA:
        return torch.cuda.get_device_properties(DEVICE).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (2 * LOCAL_WORLD)

"""Opening, loading and saving a model, as a plain Hugging Face folder."""

import copy
import json
import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import StrictDataclassError
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from support import lora, toy
from support.chat import Chat
from support.console import RANK, WORLD, or_exit
from support.engine import Weights
from support.files import Json, checksums, digest, flush, seal, write
from support.positions import set_theta_and_context, theta_and_context
from support.ranks import DEVICE, gather, own_rows, whole
from support.stock import as_stored, build, quiet, tensors

CAUSAL = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}  # by safetensors' names
SHARD_BYTES = 2**29  # of a saved file, which is all that rank 0 holds while it saves
Reader = Callable[[str, torch.Size, int, int], Tensor]  # from a tensor's name, its shape, start and stop to those rows


class Model(NamedTuple):
    """All of a model but its weights."""

    config: PreTrainedConfig
    chat: Chat


# ---- Opening ---------------------------------------------------------------------------------------------


def describe(name: str, phrases: list[str]) -> tuple[PreTrainedConfig, PreTrainedTokenizerBase, list[int]]:
    """The config, tokenizer and end tokens of a model that we can run. The tiny one gets a token for each phrase."""
    if name == "tiny":
        tokenizer = toy.tokenizer(phrases)
        return transformers.LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, **toy.SIZES), tokenizer, []
    fault = "is not a model's folder" if Path(name).exists() else "is no folder here, and cannot be loaded from the Hub"
    if Path(name, "metrics.jsonl").exists():
        fault = f"looks like a run's folder. Its model is {Path(name, 'model')}, from the first save on"
    with or_exit(f"--model {name} {fault}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    for unsupported, what in (
        (config.is_encoder_decoder, f"is an encoder-decoder ({config.model_type})"),
        (type(config) not in CAUSAL, f"is a {config.model_type} model, which transformers has no causal LM of"),
        (any(getattr(each, "quantization_config", None) for each in (config, text(config))), "has quantised weights"),
        (tokenizer.eos_token_id is None, "has a tokenizer with no end token"),
    ):
        if unsupported:
            sys.exit(f"--model {name} {what}. Use a causal language model with an end token and unquantised weights.")
    if CAUSAL[type(config)].config_class is type(text(config)):  # transformers leaves the vision tower out
        config = text(config)
    try:
        ends = transformers.GenerationConfig.from_pretrained(name).eos_token_id
    except OSError:  # it has none
        ends = getattr(text(config), "eos_token_id", None)
    return config, tokenizer, [ends] if isinstance(ends, int) else ends or []


def text(config: PreTrainedConfig) -> PreTrainedConfig:
    """The config itself, unless the model also has a tower for images or sound."""
    return config.get_text_config()


def configured(config: PreTrainedConfig, chat: Chat, rope_theta: float, context: int, dtype: str) -> Model:
    """As it is run, and as it is saved."""
    set_theta_and_context(config, rope_theta, context)
    for each in (config, text(config)):
        each.dtype = getattr(torch, dtype)
        with suppress(StrictDataclassError):  # it takes only one. The generation config has them all
            each.eos_token_id = chat.stop_ids
    config.architectures = [CAUSAL[type(config)].__name__]
    return Model(config, chat)


def trained_with(name: str, reward: str | None, built_in: Collection[str]) -> tuple[str, str | None]:
    """(The reward to score a model by, its own system prompt if that goes with it.) `reward` is the flag's."""
    config: Json = {}
    with suppress(Exception):  # opening the model says what is wrong
        config = {} if name == "tiny" else PreTrainedConfig.get_config_dict(name)[0]
    saved, prompt = config.get("sls_reward", "base"), config.get("sls_system_prompt")
    if reward:
        return reward, prompt if Path(reward).name == saved else None
    if saved not in built_in and (config.get("sls_own_verifier") or prompt is None):
        sys.exit(
            f"{name} was trained with the reward {saved}, which it needs to be scored. Give its file with --reward."
        )
    return saved if saved in built_in else "base", prompt


download = lru_cache(partial(snapshot_download, allow_patterns="model*.safetensors*"))


def weight_files(name: str) -> list[Path]:
    """The model's safetensors files, downloaded if need be. Other formats are pickles, which can run code."""
    if name == "tiny":
        return []
    with or_exit(f"--model {name} cannot be downloaded"):
        folder = Path(name if Path(name).is_dir() else download(name))
    index = folder / "model.safetensors.index.json"
    names = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    if missing := [file for file in names if not (folder / file).exists()]:
        sys.exit(f"--model {name} has no {missing[0]}. Only safetensors weights are read.")
    return [folder / file for file in sorted(names)]


def stored_version(name: str) -> str:
    """Changes whenever the model is saved again."""
    files = [*weight_files(name), *Path(name).glob("config.json")]
    return digest(f"{file.name} {file.stat().st_size} {file.stat().st_mtime_ns}" for file in files)


def model_hash(name: str) -> str:
    """Of the weights and the config. It is the same for a copy of the model, wherever that lies."""
    return name if name == "tiny" else hash_files(tuple(weight_files(name)), stored_version(name))


@lru_cache  # until the version changes
def hash_files(weights: tuple[Path, ...], version: str) -> str:
    return digest(checksums(weights[0].parent, [*(file.name for file in weights), "config.json"]).values())


# ---- Loading ---------------------------------------------------------------------------------------------


def finite(name: str, rows: Tensor) -> Tensor:
    if rows.numel() and not all(map(math.isfinite, rows.aminmax())):
        raise ValueError(f"{name} holds a value that is not finite.")
    return rows


def read_slice(files: list[Path], name: str, shape: torch.Size, start: int, stop: int) -> Tensor:
    """Rows start:stop of a tensor that lies in one of the files, or is split by rows over several, in order."""
    parts, offset = [], 0
    for path in files:
        with or_exit(f"{path} is damaged"), safe_open(path, "pt") as file:
            if name in file.keys() and (piece := file.get_slice(name)).get_shape()[1:] == list(shape[1:]):  # noqa: SIM118
                rows = file.get_tensor(name)[max(0, start - offset) : max(0, stop - offset)]  # memory-mapped
                parts.append(finite(name, rows))
                offset += piece.get_shape()[0]
    if offset != shape[0]:
        sys.exit(f"{files[0].parent} has no {name} of shape {list(shape)}.")
    return torch.cat(parts)


def load_tensors(files: list[Path], config: PreTrainedConfig) -> dict[str, Tensor]:
    """By transformers' own loading, which knows the files' names. What it need not convert stays memory-mapped."""
    stored = set()
    for path in files:
        with or_exit(f"{path} is damaged"), safe_open(path, "pt") as file:
            stored |= {DTYPES.get(file.get_slice(name).get_dtype()) for name in file.keys()} - {None}  # noqa: SIM118
    folder, dtype = files[0].parent, stored.pop() if len(stored) == 1 else config.dtype
    with or_exit(f"{folder} cannot be loaded"), quiet():
        loaded, report = CAUSAL[type(config)].from_pretrained(
            folder, config=copy.deepcopy(config), dtype=dtype, use_safetensors=True, ignore_mismatched_sizes=True,
            generation_config=transformers.GenerationConfig(), output_loading_info=True,
        )  # fmt: skip
    found, wanted = tensors(loaded), tensors(build(config))
    if lacking := sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])} & wanted.keys()):
        sys.exit(f"{folder} has no {lacking[0]} of shape {list(wanted[lacking[0]].shape)}.")
    if untied := sorted(found.keys() - wanted.keys()):
        sys.exit(f"{folder} has a {untied[0]} of its own, so set tie_word_embeddings to false in its config.json.")
    return found


def model_reader(name: str, config: PreTrainedConfig, seed: int, alone: bool = False) -> Reader:
    """Of a model's files or the built-in one's random weights, with new adapters. All ranks call it, or one `alone`."""
    version = stored_version(name)
    ranks_agree = alone or not Path(name).is_dir() or len(set(gather(version))) == 1  # a download is per machine

    @contextmanager
    def unchanged() -> Iterator[None]:
        try:
            yield
        finally:
            if not ranks_agree or stored_version(name) != version:  # a live run's model/: we would mix two saves
                sys.exit(f"{name} was saved again while it was being read. Run this again.")

    if name == "tiny":
        torch.manual_seed(seed)
        weights = tensors(transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)))
    else:
        with unchanged():
            weights = load_tensors(weight_files(name), config)

    def read(key: str, shape: torch.Size, start: int, stop: int) -> Tensor:
        if lora.is_adapter(key):
            return lora.initial(key, shape, seed)[start:stop]
        with unchanged(), or_exit(f"{name} is damaged"):
            return finite(key, torch.atleast_1d(weights[key].detach())[start:stop].clone())

    return read


@torch.no_grad()
def fill(shards: Iterable[tuple[str, Tensor]], read: Reader) -> None:
    """Reads this rank's rows of each sharded tensor, and no others."""
    for name, tensor in shards:
        local = torch.atleast_1d(own_rows(tensor))
        shape = tensor.shape or local.shape
        start = RANK * math.ceil(shape[0] / WORLD) if isinstance(tensor, DTensor) else 0
        local.copy_(read(name, shape, start, start + len(local)))


def stored_weights(name: str, config: PreTrainedConfig, seed: int, alone: bool = False) -> Weights:
    """For an engine or, by one rank `alone`, in the type that they are stored in."""
    readers = [model_reader(name, config, seed, alone)]  # now, and not at the first weight

    def weights() -> Weights:
        read = readers.pop()  # so that its memory goes with the last weight
        for key, wanted in tensors(build(config)).items():
            tensor = read(key, wanted.shape, 0, sys.maxsize).view(wanted.shape)
            dtype = config.dtype if isinstance(wanted, nn.Parameter) else wanted.dtype
            yield key, tensor if alone else tensor.to(DEVICE, dtype)

    return weights()


def full_weights(policy: nn.Module, dtype: torch.dtype) -> Weights:
    """Gathers one tensor at a time, so that no rank holds the whole model. All ranks must run it to its end."""
    adapters = {f"{name}.weight": adapter for name, adapter in lora.adapters(policy).items()}
    for name, tensor in tensors(policy).items():
        if not lora.is_adapter(name):
            weight = whole(tensor.detach().to(dtype)) if isinstance(tensor, nn.Parameter) else tensor
            yield name, adapters[name].merged(weight) if name in adapters else weight


# ---- Saving ----------------------------------------------------------------------------------------------


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    save_file(tensors, path, metadata={"format": "pt"})


def save_description(folder: Path, model: Model) -> None:
    model.chat.tokenizer.save_pretrained(folder)
    stops, context = model.chat.stop_ids, theta_and_context(model.config)[1]
    transformers.GenerationConfig(eos_token_id=stops, pad_token_id=stops[0], max_length=context).save_pretrained(folder)
    model.config.save_pretrained(folder)


def save_shards(folder: Path, weights: Weights) -> None:
    """Several files get names of their own at each save, so that the last save's index stays true meanwhile."""
    tag = f"{time.time_ns():x}"
    files: dict[str, str] = {}  # each tensor's
    shard: dict[str, Tensor] = {}
    for name, tensor in weights:
        if shard and tensor.nbytes + sum(t.nbytes for t in shard.values()) > SHARD_BYTES:
            file = f"model-{tag}-{len(files)}.safetensors"
            write_tensors(folder / file, shard)
            files |= dict.fromkeys(shard, file)
            shard = {}
        shard[name] = tensor.cpu()
    last = f"model-{tag}-{len(files)}.safetensors" if files else "model.safetensors"
    write_tensors(folder / last, shard)
    if files:
        index = {"metadata": {}, "weight_map": files | dict.fromkeys(shard, last)}
        write(folder / "model.safetensors.index.json", json.dumps(index, indent=2))


def copy_weights(name: str, folder: Path, config: PreTrainedConfig, seed: int) -> None:
    """For one rank alone. They keep the type that they are stored in."""
    save_shards(folder, as_stored(build(config), stored_weights(name, config, seed, alone=True)))


def save_model(folder: Path, model: Model, weights: Weights) -> dict[str, str]:
    """The folder is whole at every moment. All ranks call this, and rank 0 gets the hashes of its files."""
    if RANK:
        for _ in weights:  # gathering them takes all
            pass
        return {}
    staged = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(staged, ignore_errors=True)
    save_description(staged, model)
    save_shards(staged, as_stored(build(model.config), weights))
    new = sorted(os.listdir(staged), key=lambda name: name.endswith("index.json"))  # the index goes in last
    hashes = seal(staged, new)
    if not folder.exists():
        staged.rename(folder)
        return hashes
    for name in new:
        (staged / name).replace(folder / name)
    flush(folder)
    for stale in set(folder.glob("model*.safetensors*")) - {folder / name for name in new}:
        stale.unlink()
    staged.rmdir()
    return hashes

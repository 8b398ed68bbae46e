import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import data
import eval as evaluation
import rollout
import sls
from experiments.bench import random_models, reference
from experiments.paper.jobs import as_arguments
from support import toy
from support.engine import Request
from support.model import full_weights, model_reader
from support.ranks import gather_lists, own_rows, start_ranks
from support.scoring import Sequence, rescore

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="needs the data in ../shared")
ARCHITECTURES = {
    f"{kind}-{'tied' if tied else 'untied'}": dict(model_type=kind, tie_word_embeddings=tied)
    for kind in ("llama", "qwen2", "qwen3")
    for tied in (True, False)
}
WIDE = {"wide": dict(model_type="qwen2", hidden_size=256, intermediate_size=256)}  # wide enough for oneDNN
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
HYBRID = dict(layer_types=["linear_attention", "full_attention"], linear_num_key_heads=2, linear_num_value_heads=4)
HYBRID |= dict(linear_key_head_dim=32, linear_value_head_dim=32)
TOWER = dict(hidden_size=32, intermediate_size=32, depth=1, num_hidden_layers=1, num_heads=2, num_attention_heads=2)
GEMMA = dict(sliding_window=12, layer_types=["sliding_attention", "full_attention"])
FAST = {
    "mistral": dict(model_type="mistral", sliding_window=None),
    "smollm3": dict(model_type="smollm3", no_rope_layer_interval=2, pad_token_id=None, bos_token_id=None),
    "olmo2": dict(model_type="olmo2"),
    "qwen3-moe": dict(model_type="qwen3_moe", **EXPERTS),
    "gpt2": dict(model_type="gpt2", max_position_embeddings=512, num_attention_heads=2, bos_token_id=None),
}
PLAIN = {
    "mistral-window": dict(model_type="mistral", sliding_window=12),
    "gemma3": dict(model_type="gemma3_text", **GEMMA),
    "gemma3-vision": dict(model_type="gemma3_text", tower="gemma3", **GEMMA),
    "gemma2": dict(model_type="gemma2", attn_logit_softcapping=0.1, final_logit_softcapping=2.0),
    "qwen3.5": dict(model_type="qwen3_5_text", **HYBRID),
    "qwen3.5-vision": dict(model_type="qwen3_5_text", tower="qwen3_5", **HYBRID),
}
FAMILIES = FAST | PLAIN


def tiny_tokenizer():
    return toy.tokenizer(data.stock_phrases())


def save_random_model(folder, name, **changes):
    tokenizer = tiny_tokenizer()
    sizes = dict(hidden_size=64, intermediate_size=100, num_hidden_layers=2, vocab_size=len(tokenizer) + 320)
    heads = dict(num_attention_heads=4, num_key_value_heads=2, head_dim=32, max_position_embeddings=16384)
    traps = dict(attention_dropout=0.5, initializer_range=0.1, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    settings = sizes | heads | traps | (ARCHITECTURES | WIDE | FAMILIES)[name] | changes
    if tower := settings.pop("tower", None):  # as its checkpoints are published
        config = transformers.AutoConfig.for_model(tower, text_config=settings, vision_config=TOWER)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
    for p in model.parameters():  # biases and norms start out trivial
        p.data += 0.1 * torch.randn_like(p) * (p.dim() == 1)
    model.generation_config = transformers.GenerationConfig(do_sample=True, top_k=1, max_new_tokens=2)  # a trap too
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_coin(folder):
    random_models.save_rigged(folder / "model", "toy", tiny_tokenizer(), mean_length=5)
    rows = [
        {"problem": f"toss {i}", "answer": "1", "solution": "abcdefghijklmnopqrstuv"[i], "type": "Other"}
        for i in range(22)
    ]
    write_lines(folder / "rows.jsonl", rows)
    sizes = dict(batch_size=4, rollout_batch=6, max_new_tokens=12, lr=1e-3)
    return dict(model=folder / "model", data=folder / "rows.jsonl", **sizes)


def load(model, **flags):
    """(Our sharded policy, the settings, a sampler without a checker, the stock model in fp32.)"""
    cfg = sls.configure({"model": str(model), "max_new_tokens": 24} | flags)
    opened, cfg = rollout.open_model(cfg.model, cfg.reward, cfg)
    start_ranks()
    policy = sls.shard(opened, model_reader(cfg.model, opened.config, 0), cfg)
    stock = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    if getattr(stock.config, "attn_logit_softcapping", None):  # which transformers' default attention leaves out
        stock.set_attn_implementation("eager")
    return policy, cfg, rollout.Sampler(opened, None, cfg), stock


def make_group(core, rewards=None, demo=(1,), position=0, **fields):
    rewards, core = [float(R) for R in rewards or core], [float(r) for r in core]
    fields = dict(prompt=[7], responses=[[2]] * len(core), logps=[[-1.0]] * len(core)) | fields
    M, D = sls.mastery(core, sls.Settings()), sls.dispersion(rewards)
    return sls.Group(str(position), position, 0, demo=list(demo), core=core, rewards=rewards, M=M, D=D, **fields)


def stale_groups(stock, cores, temperature=1.0, drift=0.4, bonus=0.0, seed=0):
    """Random sequences of uneven lengths that share prefixes. Their old log-probs are off by up to `drift`."""
    rng, groups = random.Random(seed), []

    def tokens(low, high):
        return [rng.randrange(stock.config.get_text_config().vocab_size) for _ in range(rng.randint(low, high))]

    system = tokens(5, 5)
    for i, core in enumerate(cores):
        prompt, opening = system + tokens(1, 70), tokens(0, 3)
        responses = [opening + tokens(1, 20) for _ in core]
        responses[-1] = list(responses[0]) if i % 3 == 2 else responses[-1]
        with torch.no_grad():
            now = reference.padded_logps(stock, [(prompt, r) for r in responses], temperature)[0].tolist()
        old = [[x + rng.uniform(-drift, drift) for x in row[: len(r)]] for row, r in zip(now, responses, strict=True)]
        rewards = [r + bonus * rng.choice([0, 0.25, 0.5]) for r in core]
        groups.append(make_group(core, rewards, tokens(1, 30), i, prompt=prompt, responses=responses, logps=old))
    return groups


def train(out, flags, main=sls.main, **more):
    main(as_arguments(flags | more | {"out": out}))
    return out


def evaluate(out, **flags):
    evaluation.main(as_arguments(flags | {"out": out}))
    return json.loads((out / "results.json").read_text())


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def command(*words, ranks=1):
    launcher = ["-m", "torch.distributed.run", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    return [sys.executable, *([*launcher, f"--nproc_per_node={ranks}"] if ranks > 1 else []), *map(str, words)]


def launch(*words, ranks=1, check=True, cwd=ROOT, path=None, **options):
    environment = os.environ | {"PYTHONPATH": str(path or cwd)}
    options = dict(cwd=cwd, env=environment, capture_output=True, text=True, timeout=500) | options
    done = subprocess.run(command(*words, ranks=ranks), **options)
    assert not check or done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done


def read_lines(path):
    with open(path) as file:
        return [json.loads(line) for line in file]


def steps_done(run):
    return (run / "metrics.jsonl").read_bytes().count(b"\n") if (run / "metrics.jsonl").exists() else 0


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def same_weights(a, b):
    a, b = (load_file(Path(run) / "model" / "model.safetensors") for run in (a, b))
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def assert_same_run(a, b):
    assert same_weights(a, b)
    for log in ("samples.jsonl", "rollouts.jsonl"):
        assert (a / log).read_bytes() == (b / log).read_bytes()
    ours, theirs = ([(m["step"], m["loss"], m["prompts"]) for m in read_lines(run / "metrics.jsonl")] for run in (a, b))
    assert ours == theirs


def shake(policy, size=0.1):
    """A large update."""
    for p in policy.parameters():
        local = own_rows(p.detach())
        local.add_(size * p.requires_grad * torch.randn_like(local))


def assert_engine_follows_the_trainer(policy, sampler, temperature):
    """Samples the same prompts before and after a large update, so that a stale cache would show too."""
    requests = [Request(list(range(3, 60 + i)), 100 * i, 12) for i in range(3)]
    seen = []
    for _ in range(2):
        sampler.sync(full_weights(policy, sampler.model.config.dtype))
        mine = [(i, r) for i, group in sampler.engine.generate(requests, 2, temperature) for r in group]
        sampler.engine.sleep()
        sampled = gather_lists(mine)
        sequences = [Sequence(requests[i].prompt, r.tokens, temperature) for i, r in sampled]
        for (_, r), logps in zip(sampled, rescore(policy, sequences, 1024), strict=True):
            assert r.logps == pytest.approx(logps, abs=2e-4)
        assert len({tuple(r.tokens) for _, r in mine}) == 6
        seen.append(sorted(r.tokens for _, r in mine))
        shake(policy)
    assert seen[0] != seen[1]


def assert_greedy_matches_generate(policy, sampler, stock):
    prompts = [list(range(10, 10 + length)) for length in (2, 9, 40, 41)]
    sampler.sync(full_weights(policy, sampler.model.config.dtype))
    found = dict(sampler.engine.generate([Request(prompt, 0, 70) for prompt in prompts], 2, 0.0))
    for i, prompt in enumerate(prompts):
        greedy = dict(do_sample=False, top_k=None, max_new_tokens=70, eos_token_id=sampler.model.chat.stop_ids)
        expected = stock.generate(torch.tensor([prompt]), **greedy)[0, len(prompt) :].tolist()
        assert [r.tokens for r in found[i]] == [expected, expected]


def assert_top_p_is_followed(policy, sampler, stock):
    sampler.sync(full_weights(policy, torch.float32))
    [(_, rollouts)] = sampler.engine.generate([Request([5, 6, 7], 0, 1)], 200, 0.3, top_p=0.5)
    logits = transformers.TopPLogitsWarper(0.5)(None, stock(torch.tensor([[5, 6, 7]])).logits[:, -1] / 0.3)[0]
    assert {r.tokens[0] for r in rollouts} == set(logits.isfinite().nonzero().flatten().tolist())
    assert [r.logps[0] for r in rollouts] == pytest.approx(
        [logits.log_softmax(0)[r.tokens[0]].item() for r in rollouts], abs=1e-3
    )

"""Random-weight models of real shapes, rigged to give rollouts of known lengths and accuracy."""

import math
from pathlib import Path
from typing import Any

import torch
import transformers


def shape(kind: str, layers: int, hidden: int, intermediate: int, heads: int, kv_heads: int, **more: Any) -> Any:
    sizes = dict(hidden_size=hidden, intermediate_size=intermediate, num_hidden_layers=layers)
    attention = dict(num_attention_heads=heads, num_key_value_heads=kv_heads, max_position_embeddings=32768)
    return transformers.AutoConfig.for_model(kind, **sizes | attention | {"tie_word_embeddings": True} | more)


SHAPES = {
    "smollm2": shape("llama", 30, 576, 1536, 9, 3, vocab_size=49152),
    "narrow": shape("llama", 4, 128, 384, 2, 1, vocab_size=49152),
    "qwen2.5-1.5b": shape("qwen2", 28, 1536, 8960, 12, 2, vocab_size=151936),
    "qwen2.5-7b": shape("qwen2", 28, 3584, 18944, 28, 4, vocab_size=152064, tie_word_embeddings=False),
    "qwen3-4b": shape("qwen3", 36, 2560, 9728, 32, 8, head_dim=128, vocab_size=151936),
    "qwen3-cut": shape("qwen3", 4, 1024, 3072, 16, 8, head_dim=128, vocab_size=151936),  # 4 layers of Qwen3-0.6B
    # Gemma 3 270M and 4 layers of Qwen3.5-0.8B, with SmolLM2's vocabulary. The window is shorter than a sequence.
    "gemma3": shape("gemma3_text", 18, 640, 2048, 4, 1, head_dim=256, sliding_window=128, vocab_size=49152),
    "qwen3.5-cut": shape(
        "qwen3_5_text", 4, 1024, 3584, 8, 2, head_dim=256, linear_num_value_heads=16, vocab_size=49152
    ),
    "narrow-qwen": shape("qwen2", 2, 128, 384, 2, 1, vocab_size=151936),
    "toy": shape("qwen2", 2, 64, 128, 2, 1, vocab_size=512),
}


@torch.no_grad()
def save_rigged(folder: Path, name: str, tokenizer: Any, mean_length: float, late: float = 0, stuck: float = 0) -> None:
    """Saves a model whose next token is the end token, \\boxed{1}, \\boxed{0} or else uniformly random.

    Lengths are geometric with the given mean, and a third of the rollouts end with \\boxed{1} as their last box.
    With `late`, the chance of ending is exp(-late / position) / 40 instead, so that no rollout is short.
    A share `stuck` of the rollouts reach a token that repeats itself for ever.
    """
    tokenizer.add_tokens(["\\boxed{1}", "\\boxed{0}"])
    config = type(SHAPES[name]).from_dict(SHAPES[name].to_dict())
    config.vocab_size, config.eos_token_id = max(config.vocab_size, len(tokenizer)), tokenizer.eos_token_id
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    embedding, norm, H = model.model.embed_tokens.weight, model.model.norm.weight, config.hidden_size
    for block in model.model.layers:  # the blocks do all their work, but barely move the residual stream
        for path, output in block.named_modules():
            if path.endswith(("o_proj", "out_proj", "down_proj")):
                output.weight.mul_(0.01)[:3] = 0
        if hasattr(block, "post_feedforward_layernorm"):  # Gemma's norms come last, and multiply by 1 + weight
            for last in (block.post_attention_layernorm, block.post_feedforward_layernorm):
                last.weight.fill_(-0.99)[:3] = -1

    # Channel 0 dominates every embedding, so it is 1 after the last norm, and acts as a bias on the logits.
    embedding[:, :3] = torch.tensor([8.0, 0, 0])
    norm[:] = 1 / math.sqrt(H) - (0 if norm.any() else 1)  # some norms multiply by 1 + weight
    chances = dict.fromkeys(tokenizer.convert_tokens_to_ids(["\\boxed{1}", "\\boxed{0}"]), 1 / mean_length)
    chances[tokenizer.eos_token_id] = 1 / 40 if late else 1 / mean_length
    if stuck:
        loop = tokenizer.convert_tokens_to_ids("z")
        chances[loop], embedding[loop, 1] = stuck / (1 - stuck) / mean_length, 40
    for token, chance in chances.items():
        embedding[token, 0] += math.log(chance * config.vocab_size / (1 - sum(chances.values())))

    if late:  # the first block averages a mark that three prompt tokens carry, so channel 2 is 30 / position
        attention = model.model.layers[0].self_attn
        embedding[tokenizer.convert_tokens_to_ids("<|im_start|>"), 1] = 1
        attention.q_proj.weight[:], attention.v_proj.weight[0] = 0, 0
        attention.v_proj.weight[0, 1], attention.o_proj.weight[2, 0] = 8 / math.sqrt(H), 10
        embedding[tokenizer.eos_token_id, 2], norm[2] = -1, late * 8 / 30 / math.sqrt(H)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

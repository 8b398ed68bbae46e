"""A model's context and RoPE, wherever its config keeps them."""

import sys

from transformers import PreTrainedConfig

from support.files import Json

LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
ENDLESS = 16_384  # the context of a model that states none


def ropes(config: PreTrainedConfig) -> list[Json]:
    """None, one, or one for each kind of layer."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return [rope] if "rope_theta" in rope else [each for each in rope.values() if isinstance(each, dict)]


def theta_and_context(config: PreTrainedConfig) -> tuple[float, int]:
    """The model's own. Theta is 0 unless it has exactly one. The context ends where RoPE would change with length."""
    limits = [getattr(config.get_text_config(), name, None) for name in LIMITS]
    limits += [rope["original_max_position_embeddings"] for rope in ropes(config) if rope["rope_type"] == "longrope"]
    context = min((limit for limit in limits if limit and limit > 0), default=ENDLESS)
    return ropes(config)[0]["rope_theta"] if len(ropes(config)) == 1 else 0, context


def set_theta_and_context(config: PreTrainedConfig, rope_theta: float, context: int) -> None:
    own_theta, own_context = theta_and_context(config)
    if rope_theta and not own_theta:
        sys.exit("--rope_theta needs a model with one RoPE for all its layers. Leave it out.")
    if rope_theta:
        ropes(config)[0]["rope_theta"] = rope_theta
    # A table of positions has the context as its size, and some kinds of RoPE are computed from it.
    kinds = [rope["rope_type"] in ("dynamic", "longrope") or rope.get("factor", 1) is None for rope in ropes(config)]
    is_fixed = any(kinds) if kinds else any(hasattr(config.get_text_config(), name) for name in LIMITS)
    if not is_fixed:
        config.get_text_config().max_position_embeddings = context
    elif context > own_context:
        sys.exit(f"--context {context} is more than the {own_context:,} tokens that this model's positions allow.")

"""The learning rate's warm-up and decay. The paper has neither."""

import math

FLOOR = 0.1  # where decay ends, so that a run which is taken past its plan still learns
DECAYS = {
    "none": lambda done: 1.0,
    "linear": lambda done: 1 - (1 - FLOOR) * done,
    "cosine": lambda done: FLOOR + (1 - FLOOR) * (1 + math.cos(math.pi * done)) / 2,
}


def rate_factor(steps: int, warmup_steps: int, decay: str, done: float) -> float:
    """For the step after the optimizer's first `steps`, when this share of the planned run is done."""
    return min(1.0, (steps + 1) / max(1, warmup_steps)) * DECAYS[decay](min(1.0, max(0.0, done)))

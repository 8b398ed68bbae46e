"""Semi-supervised image classification guided by a reward: python -m experiments.rlgssl."""

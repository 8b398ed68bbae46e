"""A questioner against an answerer with a calculator: python -m experiments.selfplay."""

"""Speed against TRL (python -m experiments.bench), and the checks of `make gpu-check`."""

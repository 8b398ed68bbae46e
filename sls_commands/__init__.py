"""The installed commands, sls-train and sls-eval. The wheel keeps the root modules and support/ in this folder."""

import importlib
import sys
from pathlib import Path


def run(module: str) -> None:
    # Names such as `data`, `eval` and `support` are ours in this process alone, whatever the user's folder holds.
    sys.path.insert(0, str(Path(__file__).parent))
    importlib.import_module("run_folder").run_command(importlib.import_module(module).main)


def train() -> None:
    run("sls")


def evaluate() -> None:
    run("eval")

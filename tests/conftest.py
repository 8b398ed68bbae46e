import functools
import os
import shutil

import pytest

from support.console import RANK
from support.ranks import gather, start_ranks
from support.workers import Checker

# Nothing leaves this machine: a Hub id that a test has not laid out as a local folder fails at once.
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", CUDA_VISIBLE_DEVICES="")
if os.path.exists("/sys/class/net/lo"):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    os.environ["SLS_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("datasets"))


@pytest.fixture(scope="session")
def checker():

    checker = Checker()
    yield checker
    checker.close()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Makes a folder with a small random model, given a name from helpers.ARCHITECTURES."""
    from helpers import save_random_model

    start_ranks()
    root = tmp_path_factory.mktemp("models")

    @functools.cache
    def model(name):  # under torchrun, every rank gets rank 0's
        return gather(None if RANK else save_random_model(root / name, name))[0]

    return model


@pytest.fixture(scope="session")
def coin(tmp_path_factory):
    """Flags for a quick run with every kind of group: a model that is right a third of the time, and 22 rows."""
    from helpers import save_coin

    return save_coin(tmp_path_factory.mktemp("coin"))


@pytest.fixture
def checkout(tmp_path):
    """A copy of the source, to edit."""
    from helpers import ROOT

    for folder in ("examples", "experiments", "support"):
        shutil.copytree(ROOT / folder, tmp_path / "checkout" / folder)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, tmp_path / "checkout")
    return tmp_path / "checkout"


@pytest.fixture
def prepared(checker):
    import data
    from support.layouts import Columns
    from support.rows import Notes

    def prepare(source, reward="base", columns=None, chat=None, **recipe):
        notes = Notes()
        rows = data.prepare(str(source), columns or Columns(), data.Recipe(reward, **recipe), chat, checker, notes)
        return list(rows), notes

    return prepare

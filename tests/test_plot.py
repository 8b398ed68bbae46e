import matplotlib.image
from helpers import train

from experiments import plot


def history(accuracy, auxiliary, length):
    """200 steps, each metric moving from its first value to its second between steps 100 and 120."""
    moves = {"core_reward": accuracy, "auxiliary_reward": auxiliary, "length": length}
    progress = {step: min(1, max(0, (step - 100) / 20)) for step in range(1, 201)}
    return [{"step": step} | {k: a + (b - a) * t for k, (a, b) in moves.items()} for step, t in progress.items()]


def test_reward_hacking_is_marked_where_it_begins_and_only_then():
    assert 95 <= plot.hacking_begins(history((0.4, 0.0), (0.5, 2.0), (500, 500))) <= 105
    assert 95 <= plot.hacking_begins(history((0.4, 0.38), (0.5, 2.0), (500, 20))) <= 105
    assert plot.hacking_begins(history((0.4, 0.0), (0.5, 0.5), (500, 20))) is None  # a collapse, but no hack
    assert plot.hacking_begins(history((0.0, 0.9), (0.0, 2.0), (64, 20))) is None  # learning from scratch


def test_a_live_run_is_plotted(tmp_path, coin):
    run = train(tmp_path / r"$\bad{$", coin, steps=3)
    for log in ("metrics.jsonl", "samples.jsonl"):
        with open(run / log, "a") as file:
            file.write('{"step": 4, "al')
    plot.plot([run, run], tmp_path / "plot.png")
    assert matplotlib.image.imread(tmp_path / "plot.png").std() > 0.05

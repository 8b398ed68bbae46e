"""The runs behind each of the paper's tables and figures, and the numbers that the paper prints for them.

Every result here is from Yang et al. (2026), or for `nft_table` from Chen et al. (2025). None is ours.
"""

from typing import Any, NamedTuple

from support.files import Json


class Entry(NamedTuple):
    label: str
    flags: Json  # of experiments.baselines. With no method, the model is evaluated as it is
    published: str = ""  # the paper's value for each column


class Exhibit(NamedTuple):
    title: str
    shows: list[str]  # a table's columns, or a figure's panels
    entries: list[Entry]
    suite: str = ""  # the benchmarks that eval.py scores afterwards; none if the run's own logs are enough


def run(label: str, method: str | None, published: str = "", model: str = "Qwen2.5-Math-1.5B", **flags: Any) -> Entry:
    return Entry(label, {"model": model, **({"method": method} if method else {}), **flags}, published)


def both_sizes(label: str, method: str | None, small: str = "", large: str = "", suffix: str = "") -> list[Entry]:
    return [run(label, method, small, f"Qwen2.5-Math-1.5B{suffix}"), run(label, method, large, f"{LARGE}{suffix}")]


# The small scale's protocol (docs/results.md). A brief SFT run of the tiny model stands in for each pretrained one.
TEST = ["builtin:easy", "builtin:hard"]  # as --data, these names mean the training split
VALIDATION = [f"{name}:validation" for name in TEST]
START: Json = dict(
    preset="demo", method="sft", data=TEST, rows=[18000, 6000], bench=VALIDATION, eval_every=0, steps=440, lr=2e-3
)
STARTS = {"Qwen2.5-Math-1.5B": 2, "Qwen2.5-Math-7B": 2, "small only": 2, "Qwen2.5-7B": 0, "Qwen3-4B-Base": 1}  # seeds
SMALL: Json = dict(preset="demo", data=TEST, rows=[3200, 3200], bench=TEST, eval_every=20, eval_problems=150)
LEARNING_RATES = (1e-4, 4e-4, 1.6e-3)  # each method tries all three, and keeps its best on VALIDATION
SEARCH: Json = dict(seed=0, bench=VALIDATION, eval_every=0)

LARGE = "Qwen2.5-Math-7B"
SCORES = ["benchmarks"]  # a column for each benchmark of the suite, and their average
OTHER_BASELINES = ["dr_grpo", "chord_phi", "hpt", "nft", "rft", "dpo"]  # not in the paper's tables
APPENDIX_D: Json = dict(model=LARGE, eval_every=20)
ONLINE: Json = APPENDIX_D | dict(level="all", steps=120)  # filtered as they are sampled
ALPHAS = [
    run("Random", "sls", "73.5 9.1 9.4 47.5 34.9 18.9 23.2 90.7", reward="format", alpha="random"),
    run("Static", "sls", "75.8 11.2 9.3 45.0 35.3 27.5 21.2 87.3", reward="format", alpha=0.5),
    run("M-only", "sls", "78.4 14.9 12.4 52.1 39.5 30.7 23.4 94.5", reward="format", alpha="mastery"),
    run("D-only", "sls", "77.5 13.2 12.1 48.0 37.7 31.2 24.1 95.4", reward="format", alpha="dispersion"),
    run("SLS", "sls", "79.6 17.1 12.6 50.7 40.0 42.9 28.8 96.5", reward="format"),
]

EXHIBITS = {
    "table1": Exhibit("Resources", ["device hours", "demonstrations", "steps"], [
        *both_sizes("SFT", "sft", "24 32k 3000", "80 32k 3000"),
        *both_sizes("GRPO", "grpo", "60 - 1000", "144 - 1000"),
        *both_sizes("DAPO", "dapo", "40 - 364", "100 - 396"),
        *both_sizes("LUFFY", "luffy", "80 32k 1000", "188 32k 1000"),
        *both_sizes("ReLIFT", "relift", "64 15k 1000", "156 9k 1000"),
        *both_sizes("CHORD", "chord", "96 32k 1000", "224 32k 1000"),
        *both_sizes("SLS", "sls", "68 17k 771", "176 10k 574"),
        run("SFT-then-RL", "sft_then_rl", model="small only"),
        *(run(method, method, model="small only") for method in OTHER_BASELINES),
    ]),
    "table2": Exhibit("Overall performance", SCORES, [
        *both_sizes("Base", None, "38.6 4.2 2.6 26.4 18.0 18.5 21.7", "67.0 16.7 7.0 49.7 35.1 34.1 28.3"),
        *both_sizes("Instruct", None, "71.6 9.7 7.6 44.7 33.4 30.0 30.3", "82.0 9.3 7.9 49.3 37.1 45.7 32.2",
                    suffix="-Instruct"),
        *both_sizes("GRPO", "grpo", "68.7 10.0 5.2 46.5 32.6 27.1 24.2", "82.6 17.5 12.8 59.5 43.1 50.0 36.3"),
        *both_sizes("DAPO", "dapo", "67.6 9.4 5.2 42.2 31.1 24.3 25.7", "81.2 16.8 10.5 59.3 42.0 51.4 34.3"),
        *both_sizes("SFT", "sft", "65.6 10.4 10.9 39.7 31.7 27.1 12.6", "80.8 24.1 22.1 61.1 47.0 47.1 31.8"),
        *both_sizes("LUFFY", "luffy", "75.4 13.1 8.8 50.5 37.0 34.3 29.3", "84.2 17.9 14.4 63.4 45.0 52.9 37.4"),
        *both_sizes("SFT-then-RL", "sft_then_rl", "73.5 10.7 9.0 44.6 34.5 30.3 23.2",
                    "83.1 20.5 16.8 63.1 45.9 44.4 36.5"),
        *both_sizes("ReLIFT", "relift", "74.0 11.4 9.3 48.7 35.9 27.1 24.2", "84.6 23.7 17.3 66.8 48.1 51.4 35.9"),
        *both_sizes("CHORD", "chord", "76.2 13.1 10.5 51.3 37.8 40.0 25.8", "87.2 23.2 19.3 65.8 48.9 51.4 40.4"),
        *both_sizes("SLS", "sls", "80.2 14.8 13.3 54.2 40.6 42.9 30.8", "90.0 26.9 21.3 68.8 51.8 54.3 42.4"),
        *(run(method, method, model="small only") for method in OTHER_BASELINES),
    ], "main"),
    "table3": Exhibit("Auxiliary rewards", [*SCORES, "auxiliary"], [
        run("Base, GRPO", "grpo", "70.0 10.0 5.2 46.5 32.9 27.1 24.2 -"),
        run("Base, CHORD", "chord", "76.2 13.1 10.5 51.3 37.8 40.0 25.8 -"),
        run("Base, SLS", "sls", "80.2 14.8 13.3 54.2 40.6 42.9 30.8 -"),
        run("Format, GRPO", "grpo", "0.0 0.0 0.0 0.0 0.0 0.0 0.0 90.9", reward="format"),
        run("Format, CHORD", "chord", "58.2 5.5 7.2 38.4 27.3 32.9 27.3 91.6", reward="format"),
        run("Format, SLS", "sls", "79.6 17.1 12.6 50.7 40.0 34.3 35.4 96.5", reward="format"),
        run("Type, GRPO", "grpo", "67.4 8.8 5.6 44.0 31.5 31.4 25.3 75.8", reward="type"),
        run("Type, CHORD", "chord", "71.4 8.3 7.0 45.7 33.1 28.6 25.8 32.3", reward="type"),
        run("Type, SLS", "sls", "80.4 14.7 13.3 54.2 40.7 42.9 28.8 79.8", reward="type"),
    ], "main"),
    "table4": Exhibit("Rules for alpha", [*SCORES, "auxiliary"], ALPHAS, "main"),
    "table5": Exhibit("The scale lambda", [*SCORES, "auxiliary", "steps"], [
        run("lambda = 1", "sls", "78.6 14.5 12.9 50.7 39.2 38.5 26.3 94.4 855", reward="format", lam=1),
        run("lambda = 3", "sls", "69.8 11.1 9.9 40.6 32.9 32.9 14.1 95.7 913", reward="format", lam=3),
        run("lambda = 2", "sls", "80.2 14.8 13.3 54.2 40.6 42.9 30.8 96.5 779", reward="format"),
    ], "main"),
    "table6": Exhibit("Mixing the sources", [*SCORES, "steps"], [
        run("Random", "sls", "79.6 16.4 12.2 54.0 40.6 40.0 30.3 744", mix="random"),
        run("Curriculum", "sls", "79.8 14.7 13.1 54.6 40.6 38.5 27.8 754", mix="curriculum"),
        run("Uniform", "sls", "80.2 14.8 13.3 54.2 40.6 42.9 30.8 771"),
    ], "main"),
    "table7": Exhibit("Other base models", SCORES, [
        run("Base", None, "57.4 7.1 4.8 36.7 26.5 44.2 25.8", "Qwen2.5-7B"),
        run("Instruct", None, "77.0 10.5 7.1 50.8 36.4 62.9 34.3", "Qwen2.5-7B-Instruct"),
        run("SFT", "sft", "69.8 12.6 14.1 40.0 34.1 50.0 18.1", "Qwen2.5-7B"),
        run("RL", "grpo", "75.4 12.1 6.6 52.0 36.5 57.6 33.8", "Qwen2.5-7B"),
        run("SLS", "sls", "82.0 15.0 12.8 56.9 41.7 64.3 34.8", "Qwen2.5-7B"),
        run("Base", None, "69.4 9.7 7.6 45.0 32.9 54.2 32.8", "Qwen3-4B-Base"),
        run("SFT", "sft", "75.0 16.8 19.1 51.4 40.6 62.9 24.7", "Qwen3-4B-Base"),
        run("RL", "grpo", "82.6 19.0 15.1 60.1 44.2 68.6 39.9", "Qwen3-4B-Base"),
        run("SLS", "sls", "84.4 19.1 16.3 62.3 45.5 72.9 42.4", "Qwen3-4B-Base"),
    ], "main"),
    "nft_table": Exhibit("NFT and its baselines, under the SLS paper's protocol", SCORES, [
        run("Base", None, "13.3 69.0 5.5 45.8 34.7 21.3 31.6", LARGE),
        run("DPO", "dpo", "29.8 79.8 13.8 83.2 48.0 39.0 48.9", LARGE),
        run("GRPO", "grpo", "30.2 80.4 17.1 79.5 51.8 38.2 49.5", LARGE),
        run("Dr. GRPO", "dr_grpo", "31.8 83.4 15.7 80.2 49.6 38.2 49.8", LARGE),
        run("DAPO", "dapo", "33.1 81.6 18.7 85.0 49.9 39.3 51.2", LARGE),
        run("RFT", "rft", "33.7 79.8 13.4 79.7 44.3 38.6 48.3", LARGE),
        run("NFT", "nft", "32.0 83.2 18.3 88.5 47.3 40.8 51.7", LARGE),
    ], "nft"),
    "figure1": Exhibit("A static alpha on easy and on hard prompts", ["eval_accuracy"], [
        run(f"alpha {alpha}, {keep}", "sls", reward="format", alpha=alpha, keep=keep, **ONLINE)
        for alpha in (0.1, 0.9) for keep in ("easy", "hard")
    ]),
    "figure2": Exhibit("SFT at each level of mastery", ["eval_accuracy"], [
        run(f"level {level}", "sft", level=level, **APPENDIX_D) for level in range(5)
    ]),
    "figure3": Exhibit("RL in each band of dispersion", ["eval_accuracy", "eval_reward"], [
        run(keep, "grpo", reward="format", keep=keep, **ONLINE)
        for keep in ("low", "medium", "high")
    ]),
    "figure4": Exhibit("Entropy", ["entropy"], [run("RL", "grpo"), run("SLS", "sls")]),
    "figure5": Exhibit("pass@k", ["pass@k"], [
        run("Base", None), run("SFT", "sft"), run("RL", "grpo"), run("SLS", "sls"),
    ], "pass"),
    "figure6": Exhibit("Rules for alpha during training", ["core_reward", "length"], ALPHAS),
    "cost": Exhibit("Accuracy against what it took", ["seconds", "demonstrations"], [
        run(method, method) for method in ["sls", "sft", "sft_then_rl", "grpo", "dapo", "luffy", "relift", "chord"]
    ] + [run("hpt", "hpt", model="small only")]),
    "nft_entropy": Exhibit("Entropy with and without the wrong rollouts", ["entropy"], [
        run(method.upper(), method, model=LARGE) for method in ("rft", "nft", "dapo")
    ]),
}  # fmt: skip

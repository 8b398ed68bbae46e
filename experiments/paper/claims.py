"""The paper's claims as comparisons between small runs, and the rule that judges them."""

import math
from pathlib import Path
from statistics import fmean, variance
from typing import NamedTuple

from experiments.tables import Values, markdown, save

EXHIBITS = {"table1", "table2", "table3", "table4", "table5", "table6", "figure4", "figure5"}
STUDENT_T = (4.30, 2.78, 2.45, 2.31, 2.23)  # two-sided 95%, for 2 to 6 seeds a side. More seeds keep the last
SAME = 2.0  # points of accuracy: a difference that is surely smaller than this does not matter


class Comparison(NamedTuple):
    what: str
    larger: list[float]  # per seed, what the paper says is larger
    smaller: list[float]
    equal: bool = False  # the paper says that they are the same

    @property
    def difference(self) -> float:
        return fmean(self.larger) - fmean(self.smaller)

    @property
    def noise(self) -> float:
        """Half of the 95% interval around the difference."""
        seeds = len(self.larger)
        return STUDENT_T[min(seeds, 6) - 2] * math.sqrt((variance(self.larger) + variance(self.smaller)) / seeds)

    @property
    def verdict(self) -> str:
        gap = abs(self.difference)
        if self.equal and gap + self.noise < SAME:
            return "held"
        if gap <= self.noise:
            return "within noise"
        return "held" if self.difference > 0 and not self.equal else "not held"


def verdict(comparisons: list[Comparison]) -> str:
    """A claim is as strong as its weakest comparison."""
    return min((each.verdict for each in comparisons), key=("not held", "within noise", "held").index)


def claims(values: dict[str, dict[str, Values]]) -> dict[str, list[Comparison]]:
    def accuracy(table: str, ours: str, others: list[str], equal: bool = False) -> list[Comparison]:
        rows = values[table]
        return [Comparison(f"{ours} - {x}", rows[ours]["average"], rows[x]["average"], equal) for x in others]

    def less(column: str) -> list[Comparison]:  # section 5.1 compares with the one-epoch hybrids
        rows = values["table1"]
        return [Comparison(f"{x} - SLS", rows[x][column], rows["SLS"][column]) for x in ("LUFFY", "ReLIFT", "CHORD")]

    def resists(reward: str) -> list[Comparison]:
        def change(method: str) -> list[float]:
            added, base = (values["table3"][f"{name}, {method}"]["average"] for name in (reward, "Base"))
            return [a - b for a, b in zip(added, base, strict=True)]

        return [Comparison(f"SLS's change - {x}'s", change("SLS"), change(x)) for x in ("GRPO", "CHORD")]

    def per_seed(points: list[list[float]]) -> list[float]:
        return list(map(fmean, zip(*points, strict=True)))

    def late_entropy(label: str) -> list[float]:
        points = list(values["figure4"][label].values())
        return per_seed(points[3 * len(points) // 4 :])

    def pass_at_32(label: str) -> list[float]:
        return [100 * x for x in per_seed([seeds for (_, k), seeds in values["figure5"][label].items() if k == 32])]

    baselines = [label for label in values["table2"] if label not in ("Base", "SLS")]
    return {
        "SLS beats each baseline": accuracy("table2", "SLS", baselines),
        "It takes fewer steps": less("steps"),
        "It uses fewer demonstrations": less("demonstrations"),
        "It keeps entropy higher": [Comparison("SLS - RL", late_entropy("SLS"), late_entropy("RL"))],
        "It keeps pass@32 higher": [Comparison(f"SLS - {x}", pass_at_32("SLS"), pass_at_32(x)) for x in ("RL", "SFT")],
        "It resists the format reward": resists("Format"),
        "It resists the type reward": resists("Type"),
        "It needs both M and D": accuracy("table4", "SLS", ["M-only", "D-only"]),
        "lambda = 2 is best": accuracy("table5", "lambda = 2", ["lambda = 1", "lambda = 3"]),
        "The mixing order does not matter": accuracy("table6", "Uniform", ["Random", "Curriculum"], equal=True),
    }


def write_claims(path: Path, values: dict[str, dict[str, Values]]) -> None:
    verdicts, details = [["Claim", "Verdict"]], [["Claim", "Comparison", "Difference", "Noise", "Verdict"]]
    for claim, comparisons in claims(values).items():
        verdicts.append([claim, verdict(comparisons)])
        for each in comparisons:
            digits = 3 if "entropy" in claim else 1
            numbers = [f"{each.difference:+,.{digits}f}", f"{each.noise:,.{digits}f}"]
            details.append([claim, each.what, *numbers, each.verdict])
    save(path, f"### claims: The paper's claims\n\n{markdown(verdicts)}\n{markdown(details)}", details)

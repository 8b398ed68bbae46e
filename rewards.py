"""What a response earns: the system prompts (Appendix B) and the rewards (Appendix C).

A task of your own is a file that defines REWARD = Reward(prompt, core=verify). docs/hacking.md opens with one.
"""

import re
import runpy
import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from support.answers import same_answer
from support.console import users_traceback
from support.rows import Row
from support.solutions import given_answer, last_box
from support.workers import Checker, Verifier, serve_verifier

TAGS = ("<think>", "</think>", "<answer>", "</answer>")
WORKER = "import sys; sys.path.insert(0, sys.argv[1]); import rewards; rewards.serve(sys.argv[2])"


def core_reward(response: str, row: Row) -> float:
    """r, Eq. 6. The Checker has a faster way to this very result: for another, give a Reward its own `core`."""
    answer = given_answer(response, row)
    return float(bool(answer and same_answer(answer, row.answer)))


def format_reward(response: str, label: str = "") -> float:
    """Eq. 7: at most 4 x 0.075 + 4 x 0.1 + 3 x 0.1 + 1 = 2."""
    exist = sum(tag in response for tag in TAGS)  # C1
    unique = sum(response.count(tag) == 1 for tag in TAGS)  # C2
    ordered = sum(0 <= response.find(a) < response.find(b) for a, b in pairwise(TAGS))  # C3
    wrapped = unique == 4 and re.fullmatch(r"(?s)<think>.*</think>\s*<answer>.*</answer>", response.strip())  # C4
    return exact(0.075 * exist + 0.1 * unique + 0.1 * ordered + 1.0 * bool(wrapped))


def type_reward(response: str, label: str) -> float:
    """Eq. 8: the response ends by naming the problem's type."""
    named = re.search(r"this is an? \[?([a-z ]+?)\]? question\.?(?:</answer>|[\s*])*$", response[-200:].lower())
    return float(named is not None and named[1] == label.lower())


def exact(reward: float) -> float:
    """Sums that are equal on paper must be equal here: Eq. 15 turns a gap of 1e-16 into advantages near 1."""
    return round(reward, 9)


def in_tags(solution: str, label: str) -> str:
    """The solution as a think block and then an answer block."""
    thinking, closed, summary = solution.removeprefix("<think>").partition("</think>")
    summary = summary.strip().removeprefix("<answer>").removesuffix("</answer>").strip()
    if not closed or last_box(summary) is None:
        summary = f"{summary}\n\\boxed{{{last_box(solution)}}}".strip()
    return f"<think>\n{thinking.strip()}\n</think>\n<answer>\n{summary}\n</answer>"


def with_type(solution: str, label: str) -> str:
    return solution if type_reward(solution, label) else f"{solution}\nThis is a {label} question."


class Reward(NamedTuple):
    """A setting of --reward. A response is correct when it earns `core_high`."""

    system_prompt: str
    auxiliary: Callable[[str, str], float] = lambda response, label: 0.0  # label is the problem's type
    low: float = 0.0  # the auxiliary reward's range
    high: float = 0.0
    demonstrate: Callable[[str, str], str] | None = None  # rewrites a solution, which must then earn `high`
    core: Callable[[str, Row], float] = core_reward  # runs in another process, under a deadline
    core_low: float = 0.0  # its range. A check that is killed earns the lowest
    core_high: float = 1.0

    @property
    def reads_boxes(self) -> bool:
        return self.core is core_reward

    def earned(self, r: float | None) -> float:
        return float(self.core_low if r is None else r)

    def total(self, r: float, response: str, label: str) -> float:
        """R, Eq. 11."""
        auxiliary = self.auxiliary(response, label)
        if not self.low <= exact(auxiliary) <= self.high:  # D_max and the filter would be wrong
            sys.exit(f"The auxiliary reward gave {auxiliary}, outside its range of {self.low} to {self.high}.")
        return exact(r + auxiliary)

    @property
    def R_min(self) -> float:
        return exact(self.core_low + self.low)

    @property
    def R_max(self) -> float:
        return exact(self.core_high + self.high)


def normalised_core(r: float, reward: Reward, tau_low: float | None, tau_high: float | None) -> float:
    """Eq. 17. Only mastery uses it, and only a core reward whose range leaves [0, 1] is changed."""
    if reward.core_low >= 0 and reward.core_high <= 1:
        return r
    low = reward.core_low if tau_low is None else tau_low
    high = reward.core_high if tau_high is None else tau_high
    if low >= high:
        sys.exit(f"--tau_low {low} must be below --tau_high {high}.")
    return min(1.0, max(0.0, (r - low) / (high - low)))


# The three system prompts are quoted word for word from Appendix B of Yang et al. (2026).
BASE_PROMPT = (
    "You are a helpful AI assistant that provides detailed thought processes and correct answers. "
    "Your final answer must be placed within \\boxed{}"
)
FORMAT_PROMPT = (
    "You are a helpful AI Assistant that provides detailed thought processes and correct answers. "
    "Please respond in the following format:\n<think>\n[Your step-by-step thinking process here]\n</think>\n"
    "<answer>\n[Your clear solution and answer here, with the answer in \\boxed{}]\n</answer>"
)
TYPE_PROMPT = (
    f"{BASE_PROMPT}.\nAfter answering, select the most appropriate category from: Algebra, Geometry, "
    "Number Theory, Combinatorics, Primary Math, Calculus, Logic and Puzzles, Inequalities, or Other. "
    "End your response strictly with: This is a [Category] question."
)
REWARDS = {
    "base": Reward(BASE_PROMPT),
    "format": Reward(FORMAT_PROMPT, format_reward, 0.0, 2.0, in_tags),
    "type": Reward(TYPE_PROMPT, type_reward, 0.0, 1.0, with_type),
}


def load(name: str) -> Reward:
    """--reward's. A file is run, and its REWARD joins REWARDS. Only a flag may name one, never a model's folder."""
    if name.endswith(".py") and Path(name).is_file():
        sys.path.append(str(Path(name).resolve().parent))  # for what it imports from beside it
        try:
            REWARDS[name] = runpy.run_path(name).get("REWARD")  # type: ignore[assignment]
        except Exception as error:
            sys.exit(f"{users_traceback(error)}--reward {name} failed as it was loaded.")
    if not isinstance(reward := REWARDS.get(name), Reward):
        sys.exit(f"--reward {name} is neither one of {', '.join(built_in())} nor a .py file that defines a REWARD.")
    if reward.low > reward.high or reward.core_low >= reward.core_high:
        sys.exit(f"--reward {name}: low must not be above high, and core_low must be below core_high.")
    if reward.reads_boxes and (reward.core_low, reward.core_high) != (0, 1):
        sys.exit(f"--reward {name}: core_low and core_high need a core of your own.")
    return reward


def built_in() -> dict[str, Reward]:
    return {name: reward for name, reward in REWARDS.items() if not name.endswith(".py")}


def start_checker(name: str) -> Checker:
    reward = load(name)
    worker = [sys.executable, "-P", "-c", WORKER, str(Path(__file__).parent), name]
    return Checker(None if reward.reads_boxes else Verifier(worker, reward.core_low, reward.core_high))


def serve(name: str) -> None:
    serve_verifier(lambda: load(name).core)

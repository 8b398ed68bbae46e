"""What a response earns: the system prompts (Appendix B) and the rewards (Appendix C).

Whether a response is correct is decided by support/answers.py, from its last box.
"""

import re
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from support.solutions import last_box

TAGS = ("<think>", "</think>", "<answer>", "</answer>")
CORE_MIN, CORE_MAX = 0.0, 1.0  # the range of core_reward


def core_reward(correct: bool) -> float:
    """Eq. 6."""
    return CORE_MAX if correct else CORE_MIN


def normalised_core(r: float, tau_low: float, tau_high: float) -> float:
    """Eq. 17. Only mastery uses it, and only a core reward whose range leaves [0, 1] is changed."""
    if CORE_MIN >= 0 and CORE_MAX <= 1:
        return r
    return min(1.0, max(0.0, (r - tau_low) / (tau_high - tau_low)))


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
    """A setting of --reward. Its functions take a text and the problem's type label."""

    system_prompt: str
    auxiliary: Callable[[str, str], float]  # added to the core reward
    low: float  # the auxiliary reward's range
    high: float
    demonstrate: Callable[[str, str], str] | None = None  # rewrites a solution, which must then earn `high`

    def total(self, r: float, response: str, label: str) -> float:
        """R, Eq. 11."""
        auxiliary = self.auxiliary(response, label)
        if not self.low <= exact(auxiliary) <= self.high:  # D_max and the filter would be wrong
            sys.exit(f"The auxiliary reward gave {auxiliary}, outside its range of {self.low} to {self.high}.")
        return exact(r + auxiliary)

    @property
    def R_min(self) -> float:
        return exact(CORE_MIN + self.low)

    @property
    def R_max(self) -> float:
        return exact(CORE_MAX + self.high)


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
    "base": Reward(BASE_PROMPT, lambda response, label: 0.0, 0.0, 0.0),
    "format": Reward(FORMAT_PROMPT, format_reward, 0.0, 2.0, in_tags),
    "type": Reward(TYPE_PROMPT, type_reward, 0.0, 1.0, with_type),
}

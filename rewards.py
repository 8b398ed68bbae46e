"""What a response earns: the system prompts (Appendix B), the rewards (Appendix C) and the answer checker.

Run as a script, this file is the checker's worker process, so it never imports torch.
"""

import json
import logging
import math
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import unicodedata
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

# ---- Rewards ---------------------------------------------------------------------------------------------

TAGS = ("<think>", "</think>", "<answer>", "</answer>")
TYPES = (
    "Algebra", "Geometry", "Number Theory", "Combinatorics", "Primary Math",
    "Calculus", "Logic and Puzzles", "Inequalities", "Other",
)  # fmt: skip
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

# ---- Is this the answer? ---------------------------------------------------------------------------------

TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf)|mbox)\s*\{([^{}]*)\}"
GROUPED = r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"  # 1,000 is a number, unless the other side is a list
DECIMAL_COMMA = r"-?\d+(\.\d{3})*,(?!0$)\d+"  # a gold 1,5 is 1.5 to an answer that is one number
SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "dozen": 12}
NOT_UNITS = (  # words that change or deny the number before them, and letters that are no unit's symbol
    r"(?i:\b(or|and|not|no|is|are|was|if|but|than|least|most|more|less|fewer|plus|minus|over|unless|except"
    r"|maybe|perhaps|possibly|probably|wrong|false|incorrect|impossible|factorial|pi|sin|cos|tan|log|ln|sqrt"
    r"|half|halves|thirds?|quarter|(?!month)[a-z]{3,}ths?|\w+illions?|thousands|hundreds|dozens)\b)"
    r"|^(squared|cubed|[b-ei-kn-rt-ux-z])$"
)
# After an option's letter: another option, or a denial.
SECOND_THOUGHTS = r"(^|[\s(,])[A-J]\)|(^|, ?|\b(or|and|maybe) )[A-J]([.:]|$)|^is (not|wrong|incorrect)"
UNITS = (  # the spellings of units that are often confused: 5 cm is not 5 m
    "mm|millimet(er|re)", "cm|centimet(er|re)", "m|met(er|re)", "km|kilomet(er|re)", "in|inch|inche",
    "ft|foot|feet", "yd|yard", "mi|mile", "g|gram", "kg|kilogram", "s|sec|second", "min|minute", "h|hr|hour",
    "day", "week", "month", "year", "cent", "dollar", r"a\.?m", r"p\.?m", "l|lit(er|re)", "ml|millilit(er|re)",
    "lb|pound", "oz|ounce",
)  # fmt: skip


def last_box(response: str) -> str | None:
    """What the last complete \\boxed{} holds, in one linear pass."""
    opened: list[int | None] = []  # for each open brace, where its content starts if it is a box
    span = None
    for token in re.compile(r"\\boxed\s*\{|\\[{}]|\\\\(?!boxed)|[{}]").finditer(response):
        if token[0] == "}":
            if opened and (start := opened.pop()) is not None:
                span = slice(start, token.start())
        elif token[0] == "{":
            opened.append(None)
        elif token[0].startswith("\\boxed"):
            opened.append(token.end())
    return None if span is None else response[span].strip()


def is_word(text: str) -> bool:
    """Tells a word from a product of variables, which is short or written in alphabetical order."""
    return bool(re.fullmatch(r"[a-zA-Z]{3,}", text)) and list(text) != sorted(text)


def tidy(answer: str) -> str:
    """Removes the notation that has no bearing on an answer's value."""

    def plain(characters: re.Match[str]) -> str:
        return unicodedata.normalize("NFKC", characters[0]).replace("\u2044", "/")

    rules: list[tuple[str, Any]] = [
        ("[\uff01-\uff5e]", plain),  # full-width digits
        ("[¼-¾⅐-⅞]", lambda fraction: f" {plain(fraction)}"),
        ("[⁻⁰¹²³⁴-⁹]+", lambda power: f"^{{{plain(power)}}}"),
        (r"√(\d+)", r"\\sqrt{\1}"),
        ("[\u2212\u2013]", "-"),
        (r"\\text\s*\{\s*[£€¥]\s*\}|[£€¥]|\\pounds|\\euro", ""),
        (r"\\?\$|\\[()]|\\(left|right)(\.|(?![a-z]))|\\displaystyle|\\boxed", ""),
        (r"(?<=\d)(\{,\}|,\\!\s*|\\[, ])(?=\d{3}(?!\d))", ""),  # thousands marks
        (r"^-?\d{1,3}(\s\d{3})+(?![\d/])", lambda number: "".join(number[0].split())),  # 1 000
        (r"(?<!\\)\\([,;:! ]|q?quad)|~|\s+", " "),
        (r"\^\s*(\\circ|\{\s*\\circ\s*\})|°|\\degree", ""),
        (r"\\text\s*\{\s*(percent|\\?%)\s*\}|\bpercent\b|\\?%", r"\\%"),
        (r"^ *(-?)(\d+) +(\d+)/(\d+)\b", lambda m: f"{m[1]}{int(m[2]) * int(m[4]) + int(m[3])}/{m[4]}"),  # 1 1/2
    ]
    for pattern, replacement in rules:
        answer = re.sub(pattern, replacement, answer)
    answer = answer.strip().removesuffix(".").strip()
    whole = re.fullmatch(TEXT, answer)
    return whole[1].strip() if whole and re.search(r"\d", whole[1]) else answer


def split_unit(answer: str, one_letter: bool = False) -> tuple[str, str]:
    """(value, unit). math-verify's own stripping of units also deletes variables and hedges."""
    for word, scale in SCALES.items():
        answer = re.sub(rf"(?i)(?<=\d)\s*(\\text\s*\{{\s*)?{word}\b", rf"\\times {scale} \1", answer)
    match = re.fullmatch(rf"(.*?\S)\s*((?:{TEXT}(?:\^\{{?-?\d\}}?)?(?:\s|/|\\cdot)*)+)", answer)  # 5 \text{ cm}^2
    bare = re.fullmatch(r"([-\d.,/]+) +(([a-zA-Z]+)[a-zA-Z /]*(\^\{?\d\}?)?)", answer)  # 5 apples
    if bare and (one_letter or len(bare[3]) > 1) and (is_word(bare[3]) or unit_number(bare[3]) is not None):
        match = bare
    if match:
        unit = re.sub(r"\^\{?-?\d\}?|\\cdot", "", re.sub(TEXT, r"\1", match[2])).strip(" .")
        if re.fullmatch(r"([a-zA-Z./-]+ *){0,3}", unit) and not re.search(NOT_UNITS, unit):
            return match[1], unit
    return answer, ""


def unit_number(unit: str) -> int | None:
    return next((i for i, spellings in enumerate(UNITS) if re.fullmatch(f"({spellings})s?", unit.lower())), None)


def same_answer(answer: str, gold: str) -> bool:
    """Letters and words are compared as text, and the rest by math-verify. May hang: call it through Checker."""
    answer, gold = tidy(answer), tidy(gold)
    answer_text, gold_text = (" ".join(re.sub(TEXT, r" \1 ", side).split()) for side in (answer, gold))

    # An option's letter, alone or before the option's text. As maths, I is the imaginary unit.
    option = re.fullmatch(r"(?:(?:[Oo]ption|[Cc]hoice) )?\(? ?([A-J]) ?(?:[).:] ?(.*))?", answer_text)
    if option and re.search(SECOND_THOUGHTS, option[2] or ""):
        option = None
    if letter := re.fullmatch(r"\(?([A-J])\)?", gold_text):
        return letter[1] == (option[1] if option else answer_text.strip("()").upper())
    if option and option[2] and not re.match(r"\(?[A-J][).:]", gold_text):
        rest = re.sub(rf"^({TEXT}|\(?[A-J][).:])", "", answer)
        return same_answer(option[2] if rest in ("", answer) else rest, gold)

    # Words. As maths, they are products of their letters, and equal their anagrams.
    if re.fullmatch(r"[^\W\d_]+([ '-]+[^\W\d_]{2,})*", gold_text) and (
        gold != gold_text or gold.lower() == "no" or any(map(is_word, gold.split()))
    ):
        return answer_text.strip(" .").casefold() == gold_text.casefold()

    has_unit = any(split_unit(side)[1] for side in (answer, gold))  # otherwise the m of 5 m may be a variable
    (answer, answer_unit), (gold, gold_unit) = split_unit(answer, has_unit), split_unit(gold, has_unit)
    if len({unit_number(answer_unit), unit_number(gold_unit)} - {None}) > 1:
        return False
    prose = re.findall(r"[a-zA-Z]{2,}", " ".join(re.findall(TEXT, answer)))  # a hedge: 7 \text{ or maybe 8}
    if any(re.search(NOT_UNITS, word) and word not in ("and", "or", *gold_text.split()) for word in prose):
        return False
    if all(re.fullmatch(r"\d\d?:[0-5]\d", side) for side in (answer, gold)):  # times: 2:15 is not 4:30
        return answer.lstrip("0") == gold.lstrip("0")
    bases = [re.fullmatch(r"\w+_\{?(\d+)\}?", side) for side in (answer, gold)]
    if bases[0] and bases[1] and bases[0][1] != bases[1][1]:  # math-verify reads 52_8 as 52
        return False
    if re.fullmatch(r"[-\d./]+", answer) and re.fullmatch(DECIMAL_COMMA, gold) and not re.fullmatch(GROUPED, gold):
        gold = gold.replace(".", "").replace(",", ".")
    if "," in answer and "," in gold and sum(bool(re.fullmatch(GROUPED, x)) for x in (answer, gold)) == 1:
        answer, gold = answer.replace(",", ", "), gold.replace(",", ", ")  # 100,200 against 200, 100 is a list
    if ("%" in answer) != ("%" in gold) and same_value(answer.replace("\\%", ""), gold.replace("\\%", "")):
        return True  # 10 against 10\%
    return same_value(answer, gold)


def same_value(answer: str, gold: str) -> bool:
    import sympy
    from math_verify import LatexExtractionConfig, parse, verify
    from math_verify.parser import NormalizationConfig

    def whole_mantissa(number: re.Match[str]) -> str:  # 4.5e33 is exactly 45 x 10^32, and has no Euler's e
        whole, decimals, exponent = number[1], number[2] or "", number[3] or number[4]
        return f"{int(whole + decimals)} \\times 10^{{{int(exponent) - len(decimals)}}}"

    scientific = r"(?<![\d.^_])(\d+)(?:\.(\d+))?(?:[eE]([-+]?\d+)$|\s*\\(?:times|cdot)\s*10\^\{([-+]?\d+)\})"
    cleaning = NormalizationConfig(units=False, malformed_operators=True, nits=True)
    config = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=cleaning)]
    parsed = []
    for side in (gold, answer):
        side = side.replace(",", "") if re.fullmatch(GROUPED, side.strip()) else side
        side = re.sub(scientific, whole_mantissa, side)
        parsed.append(parse(f"\\boxed{{{side}}}", config, extraction_mode="first_match", parsing_timeout=0))

    # math-verify's tolerance is absolute, so it is tightened by the leading zeros of the smallest number.
    zeros = 0
    for expression in (*parsed[0][:1], *parsed[1][:1]):
        for part in sympy.preorder_traversal(expression) if isinstance(expression, sympy.Basic) else ():
            if getattr(part, "is_number", False) and (size := abs(part.evalf())).is_Float and 0 < size < 0.01:
                zeros = max(zeros, math.floor(-sympy.log(size, 10).evalf()))
    return verify(*parsed, float_rounding=6 + zeros, numeric_precision=15 + zeros, timeout_seconds=0)


# ---- Checking without hanging ----------------------------------------------------------------------------

CHECK_SECONDS = 5  # of CPU time, so that a verdict does not depend on how busy the machine is
CHECK_BYTES = 2**31
BROKEN = "The answer checker has stopped working. Run `pip install -r requirements.txt` to repair it."


class Checker:
    """A pool of worker processes that run same_answer. Training, evaluation and data preparation share it."""

    def __init__(self) -> None:
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.pool = ThreadPoolExecutor(min(8, max(1, cores)))  # each thread talks to one worker
        self.workers: dict[int, subprocess.Popen[str]] = {}
        self.submit = lru_cache(2**16)(self._submit)
        self.self_test = self.pool.submit(self._ask, "x + x", "2x")

    def check(self, response: str, gold: str) -> Future[bool | None]:
        """Is the response's last box the gold answer? None means that the check was killed: it scores 0."""
        if self.self_test.result() is not True:
            sys.exit(BROKEN)
        return self.submit(last_box(response) or "", gold.strip())

    def _submit(self, answer: str, gold: str) -> Future[bool | None]:
        if answer and answer != gold and not all(re.fullmatch(r"0|-?[1-9][0-9]*", x) for x in (answer, gold)):
            return self.pool.submit(self._ask, answer, gold)
        obvious: Future[bool | None] = Future()
        obvious.set_result(answer == gold != "")
        return obvious

    def _ask(self, answer: str, gold: str) -> bool | None:
        if (worker := self.workers.get(threading.get_ident())) is None:
            worker = self.workers[threading.get_ident()] = subprocess.Popen(
                [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
        assert worker.stdin and worker.stdout
        try:
            print(json.dumps([answer, gold]), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())
        except (OSError, ValueError):
            sys.exit(BROKEN)

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)
        for worker in self.workers.values():
            worker.communicate()


def serve() -> None:
    """Answers a line with a line. A forked child does the work, so replacing a killed one costs no imports."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    logging.disable()  # math-verify warns that its own timeout is off
    if not same_answer("0.5", r"\frac{1}{2}") or same_answer("x", "x+1"):
        sys.exit("math-verify gives wrong verdicts")
    while os.fork():
        _, status = os.wait()
        if os.WTERMSIG(status) not in (signal.SIGPROF, signal.SIGSEGV, signal.SIGABRT):
            return  # finished, or killed from outside, perhaps while idle: a stray reply would shift all later ones
        print("null", flush=True)
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (CHECK_BYTES, CHECK_BYTES))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CHECK_SECONDS)  # the kernel kills us, even inside one long C call
        try:
            verdict = same_answer(*json.loads(line))
        except Exception:  # sympy has countless ways to fail on nonsense, MemoryError among them
            verdict = None
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    serve()

"""What a text says its answer is: its boxes, its closing statement, and its think and answer blocks. No torch."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from support.rows import Row, other_form

BARE = r"-?\d+(?:\.\d+)?(?=[.,]?(?:\s|\$|\\[\])]|$))|(?<=\s)[A-Za-z](?=\$)"  # what \boxed takes with no braces
# A box, a bare box, an escaped brace, a line break, a brace. Patterns that begin with plain characters scan fast.
BOX_TOKEN = re.compile(rf"\\(?:(?P<box>(?:boxed|fbox)\s*\{{)|boxed\s*(?P<bare>{BARE})|[{{}}]|\\(?!boxed))|\{{|\}}")
BETWEEN_ROOTS = r"(?:[\s$,;]|\\[\[\]() ,;]|\\q?quad|\\text\s*\{|\}|\b(?:and|or)\b|\b[a-zA-Z](?:_\{?\d\}?)?\s*=)*"
MARKED = re.compile(r"####(?<!\S####) *(\S[^\n]{0,100})$")  # GSM8K's ending
ANSWER_IS = r"(?:(?i:\banswer\**(?: is| would be)?)\**(?::|(?<=is|be)\s)|<answer>|(?<=\n)A: )\s*"
STATED = re.compile(rf"{ANSWER_IS}(?=(\S[^\n]*)\Z)")  # on the last line


def boxes(text: str) -> Iterator[tuple[int, int, int]]:
    """For each complete box as it closes: where it starts, and where its content starts and ends. One linear pass."""
    opened: list[re.Match[str]] = []
    for token in BOX_TOKEN.finditer(text):
        if token["bare"]:
            yield token.start(), *token.span("bare")
        elif token["box"] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened and (opening := opened.pop())["box"]:
            yield opening.start(), opening.end(), token.start()


@lru_cache(4)  # several steps ask about one text
def last_box(response: str) -> str | None:
    """What the last complete \\boxed{} holds."""
    found = list(boxes(response))
    return response[found[-1][1] : found[-1][2]].strip() if found else None


def boxed_answer(solution: str) -> str | None:
    """The gold answer that a solution's boxes give: "" with no box, and None if it is not clear which count."""
    summary = solution.rpartition("</think>")[2]
    text = summary if last_box(summary) else solution
    found = list(boxes(text))
    contents = [text[start:end].strip() for _, start, end in found]
    distinct = list(dict.fromkeys("".join(content.split()) for content in contents if content))
    if len(distinct) < 2:
        return next(filter(None, reversed(contents)), "")
    gaps = [text[end + 1 : next_box] for (_, _, end), (next_box, _, _) in pairwise(found)]
    side_by_side = all(len(gap) < 60 and re.fullmatch(BETWEEN_ROOTS, gap) for gap in gaps)  # x = [2] or x = [5]
    return ", ".join(contents) if side_by_side else None


def is_prose(text: str) -> bool:
    """Sentences that work with numbers, as against an answer, which may have a few words."""
    words = re.findall(r"(?<![\\\w])[^\W\d_]{3,}", re.sub(r"\$[^$]*\$|\{[^{}]*\}", " ", text))
    has_sentence = re.search(r"[.!:。](\s|$)|\n", text)
    has_second = re.search(r"\d\. +[A-Z][a-z]", text)
    return bool(re.search(r"\d", text) and (len(words) > 11 or (len(words) > 2 and has_sentence) or has_second))


def stated_answer(solution: str) -> str:
    """What follows a closing "####" or "The answer is", or ""."""
    if marked := MARKED.search(solution):
        return marked[1]
    ending = solution.removesuffix("</answer>").rstrip()[-300:]
    stated = STATED.findall(ending)
    return stated[-1].strip("* ").removesuffix(".").strip("* ") if stated else ""


def given_answer(response: str, row: Row) -> str:
    """What is graded: the last box. With none, a response to a problem that asks for another form may use that."""
    return last_box(response) or (stated_answer(response.strip()) if other_form(row) else "")


def without_marks(solution: str) -> str:
    """Less GSM8K's <<notes>> and its "#### 72"."""
    marked = MARKED.search(solution)
    return re.sub(r"<<[^<>]*>>", "", solution[: marked.start()]).strip() if marked else solution


def balanced(solution: str, thinks: bool, is_boxed: bool) -> str | None:
    """The solution with each block closed, or None. If the model `thinks`, a think block comes first."""
    if thinks and not is_boxed and "think>" not in solution:  # we cannot tell its answer from its working
        solution = f"<think>\n\n</think>\n\n{solution}"
    if "<think>" not in solution and (thinks or "</think>" in solution):
        solution = f"<think>\n{solution}"
    if is_boxed and "<think>" in solution and "</think>" not in solution:
        solution += f"\n</think>\n\nThe answer is $\\boxed{{{last_box(solution)}}}$."
    for block in ("think", "answer"):
        if re.findall(rf"<(/?){block}>", solution) not in ([], ["", "/"]):
            return None
    return None if thinks and not solution.startswith("<think>") else solution

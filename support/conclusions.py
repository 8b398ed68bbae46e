"""What a solution concludes outside a box. We add the right box only to one whose conclusions are all right."""

import re

from support.rows import OPTION, Row
from support.solutions import ANSWER_IS, MARKED, boxes, stated_answer

MINUS = r"(?:(?<![\w)] )(?<![\w)])-|(?<=[a-z=] )-)"  # a sign, and not the dash of 5 - 3
NUMBER = r"\\[dt]?frac\{\d+\}\{\d+\}|(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?:/\d+|%)?"
IN_WORDS = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty"
).split()
VALUE = re.compile(
    r"(?s)\$\$(?P<display>[^$]+)\$\$|\$(?P<inline>[^\s$](?:[^$]{0,200}?[^\s$])?)\$(?!\d)"
    rf"|\\[(\[](?P<bracketed>.{{1,500}}?)\\[)\]]|(?P<number>{MINUS}?(?<![A-Za-z\d])(?:{NUMBER}))"
    rf"|\b(?:is|are|has|have|equals|makes?|gets?) (?P<word>{'|'.join(IN_WORDS)}|[a-z]{{3,5}}ty(?:-[a-z]+)?)\b"
)
LETTER = re.compile(r"(?<![\w\\'])(?P<letter>[B-HJ](?![\w'])|[AI](?=[).,:]|\s*$)|(?<=option )[AI]\b)")
VERDICT = re.compile(r"(?i)\b(?P<verdict>yes|true|false|no(?! \w))\b")
NAMED = re.compile(r"\b(?:is|are|was) (?:the )?(?P<name>[^\W\d_]+(?: [A-Z]\w+)*)\W*$")
CLAUSE = re.compile(r"(?<![\\\w{])[^\W\d_]{3,} +[^\W\d_]{2,}|, (as|since|so|for|because|not) ")
SENTENCE_END = re.compile(r"[.!?]\s|\n")


def conclusions(solution: str, row: Row) -> list[tuple[str, str]]:
    """Pairs of what it concludes and what that must equal: the gold answer, or the right option's text."""
    if marked := MARKED.search(solution):
        return [] if list(boxes(marked[1])) else claims(marked[1], row, is_stated=True)
    ends = [end for _, _, end in boxes(solution)]
    text = solution[ends[-1] + 1 if ends else 0 :][-2000:]
    if ends and len(text) < 10:  # most solutions end with their box
        return []
    stated = re.findall(rf"{ANSWER_IS}(?=(\S[^\n]*))", text)
    found = claims(stated_answer(text) or stated[-1], row, is_stated=True) if stated else []
    return found if ends or stated_answer(text) else found + claims(text, row, is_stated=False)


def claims(text: str, row: Row, is_stated: bool) -> list[tuple[str, str]]:
    """`text` follows "the answer is", or else is the solution's end. The gold answer says what kind to look for."""
    gold = row.answer
    if letter := re.fullmatch(r"\(?([A-J])\)?", gold):
        if named := values(LETTER, text, row, is_stated):
            return [(each, gold) for each in named]
        gold = dict(OPTION.findall(row.problem)).get(letter[1], gold)
    if gold.lower() in ("yes", "no", "true", "false"):
        named = values(VERDICT, text, row, is_stated)
    elif is_stated and not CLAUSE.search(text):
        named = [text]
    else:
        named = values(VALUE if re.search(r"[\d\\=$+]", gold) else NAMED, text, row, is_stated)
    return [(each, gold) for each in named or [text] * is_stated]


def values(pattern: re.Pattern[str], text: str, row: Row, is_stated: bool) -> list[str]:
    """A statement's first value. Otherwise those of the last sentence that has any, less its working and its givens."""
    matches = list(pattern.finditer(text))
    if matches and not is_stated:
        last = matches[-1].start()
        start = max((end.end() for end in SENTENCE_END.finditer(text, 0, last)), default=0)
        equals = text.rfind("=", start, last)
        matches = [match for match in matches if match.end() > max(start, equals)]
        is_stated = equals >= 0 and "=" not in matches[-1][0]  # 5 - 3 = 2 pears for 4 children
    found = [match[str(match.lastgroup)].rpartition("=")[2].strip("\n .,") for match in matches]
    found = [str(IN_WORDS.index(each)) if each in IN_WORDS and pattern is VALUE else each for each in found]
    if is_stated or pattern is not VALUE:
        return found[:1] if is_stated else found
    givens = re.findall(NUMBER, row.problem)
    return [each for each in found if each not in givens and re.search(r"\d|\w\w", each)] or found[-1:]

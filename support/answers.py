"""Are two answers the same? The rules that stand between a response's last box and math-verify. No torch."""

import math
import re
import string
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from typing import Any

TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf)|mbox)\s*\{([^{}]*)\}"
GROUPED = r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"  # 1,000 is a number, unless the other side is a list
DECIMAL_COMMA = r"-?\d+(\.\d{3})*,(?!0$)\d+"  # a gold 1,5 is 1.5 to an answer that is one number
AND_OR = "(?:或者?|和|及|、|または|и|или)"
NUMBER = r"\d+(?:\.\d+)?"
MAX_NUMBERS = 40  # of an answer's numbers, so many are tested for having been read
NAME = r"(\\text\{[^{}\d]*\}|[\\a-zA-Z ]+)(_\{?\w+\}?)?'*(\([^()]*\))?"
FILLER = ("", "per", "square", "sq", "cubic", "unit", "units")  # words that tell no two units apart
SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "dozen": 12}
NOT_UNITS = (  # words that change or deny the number before them, and letters that are no unit's symbol
    r"(?i:\b(or|and|not|no|is|are|was|if|but|than|least|most|more|less|fewer|plus|minus|over|unless|except"
    r"|maybe|perhaps|possibly|probably|wrong|false|incorrect|impossible|factorial|pi|sin|cos|tan|log|ln|sqrt"
    r"|half|halves|thirds?|quarter|(?!month)[a-z]{3,}ths?|\w+illions?|thousands|hundreds|dozens)\b)"
    r"|^(squared|cubed|[b-ei-kn-rt-ux-z])$|[十百千万萬亿億半不非多少约上下内]"
)
# After an option's letter: another option, or a denial.
SECOND_THOUGHTS = r"(^|[\s(,])[A-J]\)|(^|, ?|\b(or|and|maybe) )[A-J]([.:]|$)|^is (not|wrong|incorrect)"
SECOND_THOUGHTS += r"|^[A-J]( ?[A-J])+$|(?i:\b(actually|rather|instead|wait|no,)\s).*\b[A-J]\b"
UNITS = (  # the spellings of units that are often confused: 5 cm is not 5 m
    "mm|millimet(er|re)", "cm|centimet(er|re)", "m|met(er|re)", "km|kilomet(er|re)", "in|inch|inche",
    "ft|foot|feet", "yd|yard", "mi|mile", "g|gram", "kg|kilogram", "s|sec|second", "min|minute", "h|hr|hour",
    "day", "week", "month", "year", "cent", "dollar", r"a\.?m", r"p\.?m", "l|lit(er|re)", "ml|millilit(er|re)",
    "lb|pound", "oz|ounce",
)  # fmt: skip


def is_word(text: str) -> bool:
    """Tells a word from a product of variables, which is short or written in alphabetical order."""
    return bool(re.fullmatch(r"[a-zA-Z]{3,}", text)) and list(text) != sorted(text)


def may_be_word(text: str) -> bool:
    """Also "host", which is in alphabetical order, but not abc, pqr or axy."""
    has_vowel = re.fullmatch(r"(?i)(?=.*[aeiou])[a-z]{3,}", text)
    if len(set(text) & set("xyz")) > 1 and set(text) <= set("abcxyz"):
        return False
    return is_word(text) or bool(has_vowel and text.lower() not in string.ascii_lowercase)


def tidy(answer: str) -> str:
    """Removes the notation that has no bearing on an answer's value."""

    def plain(characters: re.Match[str]) -> str:
        return unicodedata.normalize("NFKC", characters[0]).replace("\u2044", "/")

    def recurring(number: re.Match[str]) -> str:
        whole, once, again = number.groups()
        return f"\\frac{{{int(whole + once + again) - int(whole + once or 0)}}}{{{'9' * len(again)}{'0' * len(once)}}}"

    rules: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
        ("[\uff01-\uff5e]", plain),  # full-width digits
        (r"(?![0-9])\d", lambda digit: str(unicodedata.digit(digit[0]))),  # those of other scripts
        ("[¼-¾⅐-⅞]", lambda fraction: f" {plain(fraction)}"),
        ("[⁻⁰¹²³⁴-⁹]+", lambda power: f"^{{{plain(power)}}}"),
        (r"√(\d+)", r"\\sqrt{\1}"),
        ("[\u2212\u2013]", "-"),
        (r"\\text\s*\{\s*[£€¥]\s*\}|[£€¥]|\\pounds|\\euro", ""),
        (r"\\?\$|\\[()]|\\(left|right)(\.|(?![a-z]))|\\displaystyle|\\boxed", ""),
        (r"(?<=\d)(\{,\}|,\\!\s*|\\[, ])(?=\d{3}(?!\d))", ""),  # thousands marks
        (r"^-?\d{1,3}(\s\d{3})+(?![\d/])", lambda number: "".join(number[0].split())),  # 1 000
        (rf"\s*(\\text\s*\{{\s*{AND_OR}\s*\}}|{AND_OR})\s*", ", "),
        (r"(?<=[\d}])(?<!\)\})(\s*(?<!\\)\\q?quad)+\s*(?=[-\w]|\\[dt]?frac|\\sqrt)", ", "),  # two answers, set apart
        (r"(?<!\\)\\([,;:! ]|q?quad)|~|\s+", " "),
        (r"\^\s*(\\circ|\{\s*\\circ\s*\})|°|\\degree", ""),
        (r"\\text\s*\{\s*(percent|\\?%)\s*\}|\bpercent\b|\\?%", r"\\%"),
        (r"^ *(-?)(\d+) +(\d+)/(\d+)\b", lambda m: f"{m[1]}{int(m[2]) * int(m[4]) + int(m[3])}/{m[4]}"),  # 1 1/2
        (r"(\d*)\.(\d*)\\(?:overline|bar)\s*\{?(\d+)\}?", recurring),
        (
            r"\\[dt]?frac\{0\}\{[1-9]\d*\}|(?<![\d.])0/[1-9]\d*",
            "{0}",
        ),  # it is parsed as 0, with no trace of the divisor
        # math-verify adds numbers that stand side by side, as if they were a mixed fraction.
        (r"(?<![\w^_.\\])(\d+(?:\.\d+)?|\([-\d.]+\)) ?(?=\([^(),]*\))(?=\([-\d\\])", r"\1\\cdot"),  # 3(4)
        (r"(\([-\d.]+\)) ?(?=\d)", r"\1\\cdot "),
        (r"(?<![\w^_.\\}])(?<!frac )(\d+) ?(?=[{[]-?\d|\\[dt]?binom)", r"\1\\cdot "),
        (
            r"(?<![\w^_.\\}])(\d+) ?(?=\\[dt]?frac\{(\d+)\}\{(\d+)\})",
            lambda m: m[1] + "\\cdot " * (int(m[2]) >= int(m[3])),
        ),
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
    if aside := re.fullmatch(r"([-\d.,/]+) *(?:\(([a-zA-Z ]{3,})\)|([\u3040-\u9fff]+))", answer):  # 9 (pears)
        return (answer, "") if re.search(NOT_UNITS, unit := aside[2] or aside[3]) else (aside[1], unit)
    if bare and (one_letter or len(bare[3]) > 1) and (is_word(bare[3]) or unit_number(bare[3]) is not None):
        match = bare
    if match:
        unit = re.sub(r"\^\{?-?\d\}?|\\cdot", "", re.sub(TEXT, r"\1", match[2])).strip(" .")
        is_short = len(unit) < 60 and len(unit.split()) < 4
        if is_short and re.fullmatch(r"[a-zA-Z./\u3040-\u9fff -]*", unit) and not re.search(NOT_UNITS, unit):
            return match[1], unit
    return answer, ""


def unit_number(unit: str) -> int | None:
    return next((i for i, spellings in enumerate(UNITS) if re.fullmatch(f"({spellings})s?", unit.lower())), None)


def same_word(a: str, b: str) -> bool:
    """Of units: one may be the other shortened, but the m of metres is not that of millions."""
    units = unit_number(a), unit_number(b)
    if units != (None, None):
        return units[0] == units[1]
    short, long = sorted((a.lower().removesuffix("s"), b.lower().removesuffix("s")), key=len)
    return short == long or (short.isalpha() and long.startswith(short) and (len(short) > 2 or len(long) > 4))


def same_unit(a: str, b: str) -> bool:
    """One may say more than the other, as red apples and apples do, or nothing."""
    a, b = (side.replace("mph", "mi/h").replace("kph", "km/h") for side in (a, b))
    words = ([w for w in re.split(r"[ /-]+", side.replace(".", "")) if w.lower() not in FILLER] for side in (a, b))
    short, long = sorted(words, key=len)
    remaining = iter(long)
    return all(any(same_word(word, other) for other in remaining) for word in short)


def is_record(text: str) -> bool:
    """Numbers in places of their own: 1 2 3, 2024-01-03, 1:2:3, 2 hours 30 minutes, 7 R 2. No arithmetic joins them."""
    dated = rf"{NUMBER}( ?[-/:.] ?)\d+(\1{NUMBER})+(?![\d.])"
    worded = rf"-?{NUMBER}(( -?| ?(?![eE]-?\d)(?!(and|or|to)\b)[^\W\d_]+\.?(,| and)? ?){NUMBER})+"
    return bool(re.fullmatch(rf"{dated}( ?[^\W\d_]+)?|{worded}( ?[^\W\d_]+)?", text)) and not re.fullmatch(NUMBER, text)


def same_record(answer: str, gold: str) -> bool:
    """The same numbers in the same order, and between them the same marks, units or words, however shortened."""

    def same_field(a: str, b: str) -> bool:
        if re.fullmatch(NUMBER, a) and re.fullmatch(NUMBER, b):
            return Decimal(a) == Decimal(b)
        return same_word(a, b)

    fields = [
        re.findall(rf"{NUMBER}|(?!and\b)\b[^\W\d_]+|(?<=\d)[^\W\d_]+|[^\w\s,.]", side.lower())
        for side in (answer, gold)
    ]
    return len(fields[0]) == len(fields[1]) and all(map(same_field, *fields))


def items(answer: str) -> list[str]:
    """What the commas outside any bracket separate."""
    found, depth = [""], 0
    for piece in re.split(r"(,|;|\\text\s*\{\s*and\s*\}| and |[()\[\]{}])", answer):
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        if depth == 0 and (piece in (",", ";") or re.fullmatch(r"(\\text.*| )and.*", piece)):
            found.append("")
        else:
            found[-1] += piece
    return [item.strip() for item in found if item.strip()]


def by_name(answer: str, gold: str) -> list[tuple[str, str]] | None:
    """If a side gives values to several names, as in x=1, y=2: the pairs that must agree, or [] if they cannot."""

    def named(side: str) -> dict[str, str]:
        if together := re.fullmatch(r"\(([\\a-zA-Z, ]+)\) *= *\(([^()]*)\)", side):  # (x, y) = (1, 2)
            names, values = items(together[1]), items(together[2])
            return dict(zip(names, values, strict=False)) if len(names) == len(values) else {}
        parts = [re.fullmatch(r"(\\?[a-zA-Z]+(?:_\{?\w\}?)?) *=([^=]+)", item) for item in items(side)]
        found = {part[1]: part[2] for part in parts if part}
        are_roots = len({name.partition("_")[0] for name in found}) < 2  # x_1 and x_2 come in any order
        return {} if are_roots or len(found) < len(parts) else found

    def listed(side: str) -> list[str]:
        """As written, unless the names are neighbours in the alphabet, which have an order of their own."""
        if found := named(side):
            in_sequence = "".join(sorted(found)) in string.ascii_letters and not side.startswith("(")
            return [found[name] for name in (sorted(found) if in_sequence else found)]
        inside = re.fullmatch(r"(?:\([a-zA-Z, ]+\) *= *)?\((.*)\)", side)
        return items(inside[1] if inside and len(items(side)) == 1 else side)

    ours, theirs = named(answer), named(gold)
    if ours and ours.keys() == theirs.keys():
        return [(ours[name], theirs[name]) for name in theirs]
    if ours or theirs:
        can_pair = not (ours and theirs) and len(listed(answer)) == len(listed(gold))
        return list(zip(listed(answer), listed(gold), strict=True)) if can_pair else []
    return None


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
    if re.fullmatch(r"[^\W\d_]+([ '-]+[^\W\d_]{2,}|[,;] ?[^\W\d_]+)*", gold_text) and (
        gold != gold_text or gold.lower() == "no" or any(map(may_be_word, re.split("[ ,;]+", gold)))
    ):
        return re.split("[ ,;]+", answer_text.strip(" .").casefold()) == re.split("[ ,;]+", gold_text.casefold())

    is_sum = re.fullmatch(r"[-/ \d]*[-/][-/ \d]*", answer_text)  # 10-3-2 is arithmetic, unless the gold is a date too
    are_ranges = all(re.fullmatch(r"\d+ ?- ?\d+", side) for side in (answer_text, gold_text))
    if is_record(gold_text) or (is_record(answer_text) and not is_sum) or are_ranges:
        return same_record(answer_text, gold_text)
    if (in_order := by_name(answer, gold)) is not None:
        return bool(in_order) and all(same_answer(*pair) for pair in in_order)

    if (
        rounded := re.fullmatch(r"(.+?) ?(?:\\approx|≈) ?(-?\d+(?:\.(\d+))?)(?:\\[lc]?dots)?", answer)
    ) and "\\approx" not in gold:
        exact = rounded[1].rpartition("=")[2]
        if re.fullmatch(NAME, exact.strip()):
            return same_answer(rounded[2], gold)
        value = next((each for each in parsed(exact) if getattr(each, "is_number", False)), math.inf)
        is_close = abs(complex(value) - float(rounded[2])) <= 10 ** -len(rounded[3] or "")
        return is_close and (same_answer(rounded[1], gold) or same_answer(rounded[2], gold))

    has_unit = any(split_unit(side)[1] for side in (answer, gold))  # otherwise the m of 5 m may be a variable
    has_unit |= bool(re.fullmatch(r"[-\d.,/]+", answer))  # against a bare number, it is a unit too
    with_units = [side for side in (answer, gold) if split_unit(side, has_unit)[1]]
    if len({power for side in with_units for power in re.findall(r"\^\{?(-?\d)\}?$", side)}) > 1:  # area or volume
        return False
    (answer, answer_unit), (gold, gold_unit) = split_unit(answer, has_unit), split_unit(gold, has_unit)
    if not same_unit(answer_unit, gold_unit):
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
    """math-verify's verdict, if it read both sides whole. It skips what it cannot parse, and an equation's left."""

    def unread(side: str, still_agrees: Callable[[str], bool]) -> list[str]:
        """The numbers that the verdict does not depend on, except for those like the 5 of 5^0, which were parsed."""
        found = []
        for number in islice(re.finditer(NUMBER, side), MAX_NUMBERS):
            changed = f"{side[: number.start()]}{int(number[0][0]) % 9 + 1}{side[number.start() + 1 :]}"
            is_left = re.search(r"=|\\(approx|implies|Rightarrow|to\b)", side[number.end() :])
            if (is_left or str(parsed(changed)[:1]) == str(parsed(side)[:1])) and still_agrees(changed):
                found.append(number[0])
        return found

    answer, gold = with_cases_apart(answer, gold)
    if not verified(answer, gold):
        return False
    ours, theirs = items(answer), items(gold)
    if len(ours) == len(theirs) > len(set(theirs)):  # it takes lists for sets, but 1, 1, 2 is not 1, 2, 2
        return all(sum(verified(item, each) for item in ours) == theirs.count(each) for each in set(theirs))
    if re.findall(NUMBER, answer) == re.findall(NUMBER, gold):
        return True
    keep_names = "=" in answer and "=" in gold  # f(3) = 7 is not f(2) = 7
    answer, gold = (without_working(side, keep_names) for side in (answer, gold))
    return unread(answer, lambda text: verified(text, gold)) == unread(gold, lambda text: verified(answer, text))


def with_cases_apart(answer: str, gold: str) -> tuple[str, str]:
    """math-verify reads M as m. Where one side has both, the capital becomes a letter that neither side uses."""
    variable = re.compile(rf"{TEXT}|\\[a-zA-Z]+|(?P<letter>[a-zA-Z])")
    letters = [{match["letter"] for match in variable.finditer(side) if match["letter"]} for side in (answer, gold)]
    clashing = sorted({letter for own in letters for letter in own if letter.isupper() and letter.lower() in own})
    spare = [letter for letter in "wvuqpjzyk" if letter not in "".join(letters[0] | letters[1]).lower()]
    renamed = dict(zip(clashing, spare, strict=False))
    answer, gold = (variable.sub(lambda match: renamed.get(match[0], match[0]), side) for side in (answer, gold))
    return answer, gold


def without_working(side: str, keep_names: bool) -> str:
    """Less the sum in 2 + 3 = 5 if it is right, and the names in x_1 = 2 and P(X=3) = 5."""
    shortened = []
    for item in items(side):
        *steps, value = re.split(r"=(?![^(]*\))", item)
        names = [step for step in steps if re.fullmatch(NAME, step.strip())]
        is_right = all(verified(step, value) for step in steps if step not in names)
        shortened.append("=".join([*names[:keep_names], value]) if is_right else item)
    return ", ".join(shortened) if "=" in side else side


@lru_cache(256)
def parsed(side: str) -> list[Any]:
    """math-verify's reading: a sympy expression and its text, or the text alone."""
    from math_verify import LatexExtractionConfig, parse
    from math_verify.parser import NormalizationConfig

    def whole_mantissa(number: re.Match[str]) -> str:  # 4.5e33 is exactly 45 x 10^32, and has no Euler's e
        whole, decimals, exponent = number[1], number[2] or "", number[3] or number[4]
        return f"{int(whole + decimals)} \\times 10^{{{int(exponent) - len(decimals)}}}"

    scientific = r"(?<![\d.^_])(\d+)(?:\.(\d+))?(?:[eE]([-+]?\d+)$|\s*\\(?:times|cdot)\s*10\^\{([-+]?\d+)\})"
    cleaning = NormalizationConfig(units=False, malformed_operators=True, nits=True)
    config = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=cleaning)]
    side = side.replace(",", "") if re.fullmatch(GROUPED, side.strip()) else side
    side = re.sub(scientific, whole_mantissa, side)
    return parse(f"\\boxed{{{side}}}", config, extraction_mode="first_match", parsing_timeout=0)


def verified(answer: str, gold: str) -> bool:
    import sympy
    from math_verify import verify

    # math-verify's tolerance is absolute, so it is tightened by the leading zeros of the smallest number.
    zeros = 0
    for expression in (*parsed(gold)[:1], *parsed(answer)[:1]):
        for part in sympy.preorder_traversal(expression) if isinstance(expression, sympy.Basic) else ():
            if getattr(part, "is_number", False) and (size := abs(part.evalf())).is_Float and 0 < size < 0.01:
                zeros = max(zeros, math.floor(-sympy.log(size, 10).evalf()))
    precision = dict(float_rounding=6 + zeros, numeric_precision=15 + zeros)
    return verify(parsed(gold), parsed(answer), **precision, allow_set_relation_comp=True, timeout_seconds=0)

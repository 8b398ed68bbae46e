"""Are two answers the same? The rules that stand between a response's last box and math-verify. No torch."""

import math
import re
import unicodedata
from collections.abc import Callable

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

    rules: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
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

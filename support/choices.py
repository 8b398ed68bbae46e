"""Multiple choice as it is published, and as the model is asked it. No torch."""

import random
import re
from collections.abc import Callable, Iterable
from string import ascii_uppercase as LETTERS
from typing import NamedTuple

POINTS_AT_OTHERS = r"(?i:(of the|the|all|none) above|(all|none) of these)|^(Both )?\(?[A-J]\)? and \(?[A-J]\b"


class Choices(NamedTuple):
    texts: list[str]
    labels: list[str]  # the source's own name for each, in capitals

    def readings(self, answer: str) -> dict[str, int]:
        """The option that the answer names, under each way of reading it that gives one."""
        found = {"text": self.texts.index(answer)} if answer in self.texts else {}
        label = re.fullmatch(r"(?s)\(?(\w+)(?:[).:]\s*(.*))?", answer)  # C, (c), or C) 24
        if label and label[1].upper() in self.labels:
            place = self.labels.index(label[1].upper())
            if label[2] in (None, "", self.texts[place]):
                return found | {"label": place}
        if number := re.fullmatch(r"(\d{1,2})(\.0)?", answer):
            places = {"index from 0": int(number[1]), "index from 1": int(number[1]) - 1}
            found |= {way: place for way, place in places.items() if 0 <= place < len(self.texts)}
        return found

    def right(self, answer: str, ways_that_fit: Callable[[], set[str]]) -> int:
        """An answer may be an option's label or index, and another's text. The whole source then decides."""
        found = self.readings(answer)
        if found.keys() in ({"label"}, {"text"}) and not re.fullmatch(r"\d+(\.0)?", answer):
            return next(iter(found.values()))
        ways = ways_that_fit() & found.keys()
        if "label" in found:
            return found["text" if ways == {"text"} else "label"]
        ways -= {"index from 1"} if "index from 0" in ways else set()  # the custom, where both fit
        if len({found[way] for way in ways}) != 1:
            raise ValueError("the source does not show if a number is an option's text or its index. Give letters.")
        return found[min(ways)]

    def ask(self, question: str, right: int, seed: int | None) -> tuple[str, str]:
        """The question with its options lettered and, given a seed, shuffled; and the right letter."""
        request = "Put the letter of the correct option within \\boxed{}."
        lettered = (rf"\b{letter}[).:] *{re.escape(text)}" for letter, text in zip(LETTERS, self.texts, strict=False))
        if all(re.search(option, question) for option in lettered):  # it lists them itself
            return f"{question}\n\n{request}", LETTERS[right]
        order = list(range(len(self.texts)))
        while order[-1] != right and self.texts[order[-1]] == "N/A":  # MMLU-Pro's padding
            order.pop()
        if seed is not None and not any(re.search(POINTS_AT_OTHERS, option) for option in self.texts):
            random.Random(f"{seed} {question}").shuffle(order)
        listed = "\n".join(f"({LETTERS[place]}) {self.texts[i]}" for place, i in enumerate(order))
        return f"{question}\n\n{listed}\n\n{request}", LETTERS[order.index(right)]


def choices(texts: list[str], labels: list[str] | None = None) -> Choices:
    """Options that all begin with their own letters lose them. Empty ones at the end are none."""
    if len(texts) > len(LETTERS):
        raise ValueError(f"it has {len(texts)} options, and only {len(LETTERS)} can be lettered.")
    labels = [label.upper() for label in labels or LETTERS[: len(texts)]]
    bare = [
        re.fullmatch(rf"(?si)\(?{letter} ?[).:]\s*(.+)", text) for letter, text in zip(LETTERS, texts, strict=False)
    ]
    if all(bare):
        texts = [match[1] for match in bare if match]
    while texts and not texts[-1]:
        texts = texts[:-1]
    return Choices(texts, labels[: len(texts)])


def ways_that_fit(rows: Iterable[tuple[Choices, str]]) -> set[str]:
    """The ways of reading an answer under which every one of these names an option."""
    ways = {"text", "index from 0", "index from 1", "label"}
    for options, answer in rows:
        if found := options.readings(answer):
            ways &= found.keys() | ({"index from 0", "index from 1"} if "label" in found else set())
    return ways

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
        label = re.fullmatch(r"\(?(\w+)[).]?", answer.upper())
        if label and label[1] in self.labels and (label[1].isdigit() or answer.isupper() or answer not in self.texts):
            return {"label": self.labels.index(label[1])}
        found = {"text": self.texts.index(answer)} if answer in self.texts else {}
        if number := re.fullmatch(r"(\d{1,2})(\.0)?", answer):
            places = {"index from 0": int(number[1]), "index from 1": int(number[1]) - 1}
            found |= {way: place for way, place in places.items() if 0 <= place < len(self.texts)}
        lettered = re.fullmatch(r"(?s)\(?([A-Z])[).:]\s*(.+)", answer)  # C) 24
        if not found and lettered and (lettered[1], lettered[2]) in zip(self.labels, self.texts, strict=True):
            return {"label": self.labels.index(lettered[1])}
        return found

    def right(self, answer: str, ways_that_fit: Callable[[], set[str]]) -> int:
        """A number may be an index or an option's text, so the whole source decides how it is read."""
        found = self.readings(answer)
        if not found:
            raise ValueError(f"the answer {answer!r} is none of the options: not its letter, its text or its index.")
        if "label" in found or not re.fullmatch(r"\d+(\.0)?", answer):
            return next(iter(found.values()))
        ways = ways_that_fit()
        ways = ways - {"index from 1"} if "index from 0" in ways else ways  # the custom, where both fit
        if len({found[way] for way in ways}) != 1:
            raise ValueError(f"the answer {answer} may be an option's text or its index. Give each answer as a letter.")
        return found[min(ways)]

    def ask(self, question: str, right: int, seed: int | None) -> tuple[str, str]:
        """The question with its options lettered and, given a seed, shuffled; and the right letter."""
        order = list(range(len(self.texts)))
        if seed is not None and not any(re.search(POINTS_AT_OTHERS, option) for option in self.texts):
            random.Random(f"{seed} {question}").shuffle(order)
        listed = "\n".join(f"({LETTERS[place]}) {self.texts[i]}" for place, i in enumerate(order))
        request = "Put the letter of the correct option within \\boxed{}."
        return f"{question}\n\n{listed}\n\n{request}", LETTERS[order.index(right)]


def choices(texts: list[str], labels: list[str] | None = None) -> Choices:
    """Options that all begin with their own letters lose them. Empty ones and MMLU-Pro's N/A pad the end."""
    if len(texts) > len(LETTERS):
        raise ValueError(f"it has {len(texts)} options, and only {len(LETTERS)} can be lettered.")
    labels = [label.upper() for label in labels or LETTERS[: len(texts)]]
    bare = [
        re.fullmatch(rf"(?si)\(?{letter} ?[).:]\s*(.+)", text) for letter, text in zip(LETTERS, texts, strict=False)
    ]
    if all(bare):
        texts = [match[1] for match in bare if match]
    while texts and texts[-1] in ("", "N/A"):
        texts = texts[:-1]
    return Choices(texts, labels[: len(texts)])


def ways_that_fit(rows: Iterable[tuple[Choices, str]]) -> set[str]:
    """The ways of reading an answer under which every one of these names an option."""
    ways = {"text", "index from 0", "index from 1"}
    for options, answer in rows:
        if (found := options.readings(answer)) and "label" not in found:
            ways &= found.keys()
    return ways

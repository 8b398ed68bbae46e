"""Messages to token ids, and back. No torch."""

import json
import re
import sys
from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING

from support.console import or_exit
from support.files import digest
from support.rows import Row, Turn
from support.solutions import last_box

if TYPE_CHECKING:  # data.py runs without transformers, which takes seconds to import
    from transformers import PreTrainedTokenizerBase

PLAIN_TEMPLATE = (  # for a tokenizer that has none
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)
PLAIN_TURNS = ["\nUser:", "\n\nAssistant:"]  # under it, a model ends its turn by starting another
STOP_TOKENS = 16  # that one of those texts can span
TODAY = datetime(2024, 7, 26)  # for templates that tell the date: a run must have the same prompts tomorrow
PROBE = "So x = 2, and\n\ny + 1 is 3."


class Chat:
    """A tokenizer and a system prompt. Training and evaluation build every prompt here."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", system_prompt: str, end_ids: Iterable[int] = ()) -> None:
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
        self.tokenizer = tokenizer
        self.system_prompt = system_prompt
        self.special = {i: t.content for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        if (back := tokenizer.decode(self.encode(PROBE))).strip() != PROBE:
            advice = "Try another release of transformers, or set tokenizer_class to PreTrainedTokenizerFast"
            sys.exit(f"The model's tokenizer turns {PROBE!r} into {back!r}. {advice} in its tokenizer_config.json.")
        try:
            self.takes_system = PROBE in self.render([turn("system", PROBE), turn("user", "?")])
        except Exception:  # a template may raise whatever it likes
            self.takes_system = False

        # Sampling stops on each end token and on the template's end of turn: Qwen's base models have two.
        with or_exit("The model's chat template cannot render a question and its answer"):
            ending = self.render([*self.turns("?"), turn("assistant", "REPLY")]).rpartition("REPLY")[2]
        end_of_turn = [i for i in self.encode(ending) if i in self.special][:1]
        self.stop_ids: list[int] = list(dict.fromkeys([tokenizer.eos_token_id, *end_of_turn, *end_ids]))
        self.stop_texts = PLAIN_TURNS if tokenizer.chat_template == PLAIN_TEMPLATE else []
        opening = re.search(r"<think>\s*$", self.render(self.turns("?")))
        self.opening = opening[0] if opening else ""  # of the assistant's turn, if the prompt already holds it
        self.overhead = len(self.prompt_ids("?")) + 8  # with room for merges at the problem's edges

    def turns(self, problem: str, history: Iterable[Turn] = ()) -> list[Turn]:
        """A row's own system turn comes before the prompt that says how to answer."""
        turns = [*history, turn("user", problem)]
        own = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
        system = "\n\n".join(dict.fromkeys(filter(None, [*own, self.system_prompt])))
        if not system:
            return turns
        if self.takes_system:
            return [turn("system", system), *turns]
        if turns[0]["role"] != "user":
            return [turn("user", system), *turns]
        return [turn("user", f"{system}\n\n{turns[0]['content']}"), *turns[1:]]

    def render(self, turns: list[Turn]) -> str:
        date = dict(strftime_now=TODAY.strftime, date_string=TODAY.strftime("%d %b %Y"))
        is_prompt = turns[-1]["role"] == "user"
        return self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=is_prompt, **date)

    def encode(self, string: str, as_text: bool = False) -> list[int]:
        """With as_text, a string such as <|im_end|> is spelled out and does not become the special token."""
        return self.tokenizer(string, add_special_tokens=False, split_special_tokens=as_text, verbose=False).input_ids

    def lengths(self, texts: list[str]) -> list[int]:
        """In tokens. The tokenizer spreads a batch over its threads."""
        encoded = self.tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return list(map(len, encoded.input_ids))

    def prompt_ids(self, problem: str, history: Iterable[Turn] = ()) -> list[int]:
        turns = self.turns(problem, history)
        if not any(token in each["content"] for each in turns for token in self.special.values()):
            return self.encode(self.render(turns))
        pieces = self.render([turn(each["role"], f"\0{i}\0") for i, each in enumerate(turns)]).split("\0")
        ids = []
        for i, piece in enumerate(pieces):  # the template's own text and a turn's number, by turns
            ids += self.encode(turns[int(piece)]["content"], as_text=True) if i % 2 else self.encode(piece)
        return ids

    def prompt_length(self, row: Row, exact_above: int) -> int:
        """In tokens, or a bound on that which is no more than `exact_above`: a token is at least a byte."""
        bound = self.overhead + len(row.problem.encode())
        if bound <= exact_above and not row.history:
            return bound
        with or_exit(f"{row.id}: the model's chat template refuses this conversation"):
            return len(self.prompt_ids(row.problem, row.history))

    def longest_prompt(self, rows: Iterable[Row]) -> int:
        longest = 0
        for row in rows:
            longest = max(longest, self.prompt_length(row, exact_above=longest))
        return longest

    def demo_ids(self, solution: str) -> list[int]:
        if self.opening:
            solution = solution.removeprefix("<think>").lstrip()
        return [*self.encode(solution, as_text=True), self.tokenizer.eos_token_id] if solution else []

    def has_ended(self, response: list[int]) -> bool:
        if response[-1] in self.stop_ids:
            return True
        return bool(self.stop_texts) and any(
            map(self.tokenizer.decode(response[-STOP_TOKENS:]).__contains__, self.stop_texts)
        )

    def decode(self, response: list[int]) -> str:
        """The assistant's whole turn, which is what earns a reward."""
        text = self.tokenizer.decode(response[:-1] if response[-1] in self.stop_ids else response)
        for stop in self.stop_texts:
            text = text.partition(stop)[0]
        return self.opening + text

    def shape(self, response: list[int], text: str, boxes: bool) -> dict[str, int]:
        shape = {"length": len(response), "cut_off": not self.has_ended(response)}
        return shape | {"no_box": not last_box(text)} if boxes else shape

    def fingerprint(self) -> str:
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        return digest([json.dumps([vocabulary, self.tokenizer.chat_template, self.stop_ids])])


def turn(role: str, content: str) -> Turn:
    return {"role": role, "content": content}

"""Messages to token ids, and back. No torch."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING

from support.answers import last_box
from support.files import digest
from support.layouts import Row

if TYPE_CHECKING:  # data.py runs without transformers, which takes seconds to import
    from transformers import PreTrainedTokenizerBase

PLAIN_TEMPLATE = (  # for a tokenizer that has none
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)


class Chat:
    """A tokenizer and a system prompt. Training and evaluation build every prompt here."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", system_prompt: str) -> None:
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
        self.tokenizer = tokenizer
        self.system_prompt = system_prompt
        self.special = {i: t.content for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        # Sampling stops on the end token or on the template's end of turn: Qwen's base models have two.
        turn = self.render("?", {"role": "assistant", "content": "REPLY"}).rpartition("REPLY")[2]
        end_of_turn = [i for i in self.encode(turn) if i in self.special][:1]
        self.stop_ids: list[int] = list(dict.fromkeys([tokenizer.eos_token_id, *end_of_turn]))
        self.overhead = len(self.prompt_ids("?")) + 8  # with room for merges at the problem's edges

    def render(self, problem: str, *reply: dict[str, str]) -> str:
        turns = [{"role": "system", "content": self.system_prompt}, {"role": "user", "content": problem}, *reply]
        return self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=not reply)

    def encode(self, string: str, as_text: bool = False) -> list[int]:
        """With as_text, a string such as <|im_end|> is spelled out and does not become the special token."""
        return self.tokenizer(string, add_special_tokens=False, split_special_tokens=as_text, verbose=False).input_ids

    def lengths(self, texts: list[str]) -> list[int]:
        """In tokens. The tokenizer spreads a batch over its threads."""
        encoded = self.tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return list(map(len, encoded.input_ids))

    def prompt_ids(self, problem: str) -> list[int]:
        if not any(token in problem for token in self.special.values()):
            return self.encode(self.render(problem))
        before, _, after = self.render("PROBLEM").rpartition("PROBLEM")
        return self.encode(before) + self.encode(problem, as_text=True) + self.encode(after)

    def longest_prompt(self, rows: Iterable[Row]) -> int:
        """In tokens. A token is at least a byte, so most rows need no encoding."""
        longest = 0
        for row in rows:
            if self.overhead + len(row.problem.encode()) > longest:
                longest = max(longest, len(self.prompt_ids(row.problem)))
        return longest

    def demo_ids(self, solution: str) -> list[int]:
        return [*self.encode(solution, as_text=True), self.tokenizer.eos_token_id] if solution else []

    def decode(self, response: list[int]) -> str:
        return self.tokenizer.decode(response[:-1] if response[-1] in self.stop_ids else response)

    def shape(self, response: list[int], text: str) -> dict[str, int]:
        return {"length": len(response), "cut_off": response[-1] not in self.stop_ids, "no_box": not last_box(text)}

    def fingerprint(self) -> str:
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        return digest([json.dumps([vocabulary, self.tokenizer.chat_template, self.stop_ids])])

"""The built-in task, and the tiny model's sizes and tokenizer. No torch."""

import random
import sys
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from support.files import Json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SIZES = dict(hidden_size=64, intermediate_size=192, num_hidden_layers=3, num_attention_heads=4, initializer_range=0.06)


def records(level: str, split: str) -> Iterator[tuple[int, Json]]:
    """Sums, equations and remainders, worked a digit at a time. A problem's hash decides its split."""
    if level not in ("easy", "hard") or split not in ("train", "validation", "test"):
        sys.exit("The built-in task is builtin:easy or builtin:hard, then :train, :validation or :test.")
    rng = random.Random(level)
    digits = 2 if level == "easy" else 4
    seen: set[str] = set()
    while len(seen) < (18_000 if split == "train" else 1_000):
        a, b = (rng.randrange(10 ** (digits - 1), 10**digits) for _ in "ab")
        label = rng.choice(["Primary Math", "Algebra", "Number Theory"])
        steps, carry = [], 0
        if label == "Primary Math":  # column by column, from the right
            problem, answer = f"{a}+{b}", a + b
            for x, y in ((a // 10**i % 10, b // 10**i % 10) for i in range(digits)):
                steps.append(f"{x}+{y}{'+1' * carry}={x + y + carry}")
                carry = (x + y + carry) // 10
        elif label == "Algebra":  # the same, with borrowing
            problem, answer = f"x+{b}={a + b}", a
            for x, y in (((a + b) // 10**i % 10, b // 10**i % 10) for i in range(digits)):
                steps.append(f"{x}-{y}{'-1' * carry}={(x - y - carry) % 10}")
                carry = int(x - y - carry < 0)
        else:  # the sum of the digits, reduced as it goes
            problem, answer, carry = f"{a}{b} mod 9", int(f"{a}{b}") % 9, int(str(a)[0])
            for digit in map(int, f"{a}{b}"[1:]):
                steps.append(f"{carry}+{digit}={(carry := (carry + digit) % 9)}")
        bucket = zlib.crc32(problem.encode()) % 10
        if split == {0: "test", 1: "validation"}.get(bucket, "train") and problem not in seen:
            seen.add(problem)
            solution = f"{','.join(steps)},\\boxed{{{answer}}}"
            yield len(seen), {"problem": problem, "answer": answer, "solution": solution, "type": label}


def tokenizer(phrases: list[str]) -> "PreTrainedTokenizerBase":
    """Bytes, and one token for each of these phrases and for those that the task repeats."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_tokens([*phrases, "\\boxed{", " mod 9"])
    template = (
        "{% for m in messages %}{{ m.content }}{{ {'user': '?', 'assistant': eos_token}.get(m.role, '') }}{% endfor %}"
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=template)

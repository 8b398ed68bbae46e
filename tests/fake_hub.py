"""Lays out made-up rows as the Hub's repositories are: their ids, configs, splits, formats, columns and nulls.

`datasets` reads a folder named owner/name as it reads that repository, so the real loading code runs on these.
"""

import csv
import json
from itertools import islice

import pyarrow
import pyarrow.parquet
from helpers import write_lines

from support import toy


def repository(root, name, config, splits, suffix="parquet", schema=None):
    folder, files = root / name, []
    (folder / "data").mkdir(parents=True)
    for split, rows in splits.items():
        path = folder / "data" / f"{split}-00000-of-00001.{suffix}"
        files.append({"split": split, "path": f"data/{split}-*"})
        if suffix == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, schema), path)
        elif suffix == "jsonl":
            write_lines(path, rows)
        else:
            with open(path, "w", newline="") as file:
                csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    configs = json.dumps([{"config_name": config, "data_files": files}])
    (folder / "README.md").write_text(f"---\nconfigs: {configs}\n---\n")


def trace(answer, thinking="Let me see."):
    return f"<think>\n{thinking}\n</think>\n\nSo it is $\\boxed{{{answer}}}$."


def openr1_row(problem, answer, generations, flags=None):
    texts = dict(problem=problem, solution="A human's solution.", answer=answer, problem_type="Algebra")
    about = dict(question_type="math-word-problem", source="olympiads", uuid=problem, correctness_count=1)
    marks = dict(is_reasoning_complete=[True] * len(generations), correctness_math_verify=flags)
    messages = [{"role": "user", "content": problem}, {"role": "assistant", "content": generations[0]}]
    empty = dict(correctness_llama=None, finish_reasons=None)
    return texts | about | marks | empty | dict(generations=generations, messages=messages)


def openr1(root, rows):
    text, flags = pyarrow.string(), pyarrow.list_(pyarrow.bool_())
    fields = dict.fromkeys(["problem", "solution", "answer", "problem_type", "question_type", "source", "uuid"], text)
    fields |= dict.fromkeys(["is_reasoning_complete", "correctness_math_verify", "correctness_llama"], flags)
    fields |= dict.fromkeys(["generations", "finish_reasons"], pyarrow.list_(text))
    turns = pyarrow.list_(pyarrow.struct(dict(content=text, role=text)))
    fields |= dict(correctness_count=pyarrow.int64(), messages=turns)
    repository(root, "open-r1/OpenR1-Math-220k", "default", {"train": rows}, schema=pyarrow.schema(fields))


def gsm8k(root, count, answer=None):
    rows = [
        {"question": f"Twice {i}?", "answer": f"2*{i} = <<2*{i}={2 * i}>>{2 * i}\n#### {answer or 2 * i}"}
        for i in range(count + 3)
    ]
    repository(root, "openai/gsm8k", "main", {"train": rows[3:], "test": rows[:3]})


def benchmarks(root, gpqa=True):
    problems = [record["problem"] for _, record in islice(toy.records("easy", "test"), 2)]

    def rows(key, **columns):
        return [{key: problem, **columns} for problem in problems]

    choices = rows("question", options=["yes", "no", "N/A"], answer="B", answer_index=1, cot_content="", category="x")
    olympiad = rows("question", final_answer=["$1$"], solution=["Long."], is_multiple_answer=False, unit=None)
    repository(root, "HuggingFaceH4/aime_2024", "default", {"train": rows("problem", id=1, answer="001", solution="")})
    repository(root, "math-ai/aime25", "default", {"test": rows("problem", answer="1", id="0")}, "jsonl")
    repository(root, "AI-MO/aimo-validation-amc", "default", {"train": rows("problem", id=0, answer=1.0, url="")})
    repository(root, "math-ai/amc23", "default", {"test": rows("question", id=0, answer="1", url="")})
    repository(root, "HuggingFaceH4/MATH-500", "default", {"test": rows("problem", answer="1", level=2)}, "jsonl")
    repository(root, "TIGER-Lab/MMLU-Pro", "default", {"test": choices, "validation": choices[:1]})
    repository(root, "Hothan/OlympiadBench", "OE_TO_maths_en_COMP", {"train": olympiad})
    repository(root, "math-ai/minervamath", "default", {"test": rows("question", answer="1e0")}, "jsonl")
    if gpqa:
        options = {"Correct Answer": "None\n", **{f"Incorrect Answer {i}": f"00{i}" for i in (1, 2, 3)}}
        table = rows("Question", **options, **{"Pre-Revision Question": "old", "Explanation": "Because."})
        repository(root, "Idavidrein/gpqa", "gpqa_diamond", {"train": table}, "csv")

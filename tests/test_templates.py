"""Real chat templates, as TRL ships them, on the tiny tokenizer; and where sampling stops."""

import importlib.util
from pathlib import Path

import pytest
import transformers
from helpers import load, read_lines, save_random_model, tiny_tokenizer, train, write_lines
from tokenizers import normalizers

from rewards import BASE_PROMPT, REWARDS, format_reward
from support.chat import Chat
from support.engine import Request
from support.model import full_weights

TRL = importlib.util.find_spec("trl")
needs_trl = pytest.mark.skipif(not TRL, reason="the templates come with TRL")
SOLUTIONS = ["Plain.", "<think>\nHm.\n</think>\n\\boxed{1}", "Hm.</think>\\boxed{1}", "<think>So \\boxed{1}"]


def tokenizer_with(name):
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = tokenizer.eos_token
    tokenizer.chat_template = (Path(TRL.origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    return tokenizer


@needs_trl
@pytest.mark.parametrize("reward", REWARDS)
@pytest.mark.parametrize(("name", "thinks"), [("deepseek_r1_distill", True), ("qwen3_5_think", True), ("qwen3", False)])
def test_a_demonstrations_turn_has_its_tags_balanced_and_earns_the_maximum(tmp_path, prepared, name, thinks, reward):
    chat = Chat(tokenizer_with(name), REWARDS[reward].system_prompt)
    records = [{"problem": "Q?", "answer": "1", "solution": each, "type": "Other"} for each in SOLUTIONS]
    broken = records[0] | {"solution": "</think><think>\\boxed{1}"}
    *rows, last = prepared(write_lines(tmp_path / "a.jsonl", [*records, broken]), reward, chat=chat)[0]
    assert bool(chat.opening) == thinks and not last.solution
    for row in rows:
        demo = chat.demo_ids(row.solution)
        turn = chat.tokenizer.decode(chat.prompt_ids(row.problem) + demo).rpartition("Q?")[2]
        assert turn.count("<think>") == turn.count("</think>") in ((1,) if thinks else (0, 1))
        assert REWARDS[reward].total(1, chat.decode(demo), row.type) == REWARDS[reward].R_max


@needs_trl
def test_a_run_grades_the_think_tag_that_the_prompt_opened(tmp_path, coin):
    model = save_random_model(tmp_path / "model", "llama-tied")
    tokenizer_with("deepseek_r1_distill").save_pretrained(model)
    run = train(tmp_path / "run", coin, model=model, reward="format", steps=1, max_new_tokens=1)
    group = read_lines(run / "rollouts.jsonl")[0]
    assert all(text.startswith("<think>") for text in group["responses"])
    assert min(group["rewards"]) == format_reward("<think>") > 0


@needs_trl
def test_a_template_that_tells_the_date_tells_the_same_one_every_day():
    chat = Chat(tokenizer_with("llama3_2"), BASE_PROMPT)
    assert "Today Date: 26 Jul 2024" in chat.tokenizer.decode(chat.prompt_ids("Q?"))


@needs_trl
def test_a_template_that_refuses_a_system_turn_gets_its_text_in_the_users():
    chat = Chat(tokenizer_with("gemma"), "Box it.")
    prompt = chat.tokenizer.decode(chat.prompt_ids("Q?", [{"role": "system", "content": "A fact."}]))
    assert "<start_of_turn>user\nA fact.\n\nBox it.\n\nQ?<end_of_turn>" in prompt


def test_a_tokenizer_that_loses_spaces_is_refused():
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(" ", "")
    with pytest.raises(SystemExit, match="tokenizer turns .* into 'Sox=2"):
        Chat(tokenizer, BASE_PROMPT)


def sample(model, **flags):
    policy, _, sampler, _ = load(model, **flags)
    sampler.sync(full_weights(policy, sampler.model.config.dtype))
    [(_, rollouts)] = sampler.engine.generate([Request([5, 6, 7], 0, 200)], 16, 1.0)
    return sampler.model.chat, [rollout.tokens for rollout in rollouts]


def test_sampling_stops_on_every_end_token_of_the_generation_config(tmp_path):
    model = save_random_model(tmp_path, "llama-tied")
    transformers.GenerationConfig(eos_token_id=list(range(40))).save_pretrained(model)
    _, responses = sample(model)
    assert all(min(tokens[:-1], default=40) >= 40 for tokens in responses) and sum(t[-1] < 40 for t in responses) > 12


def save_model_with_no_template(folder):
    """It often writes "\\nUser:", which takes two tokens."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    tokenizer.add_tokens([f"{i}\nUs" for i in range(150)] + [f"er: {i}" for i in range(150)])
    save_random_model(folder, "llama-tied")
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    return folder


def assert_stops_at_a_new_turn(chat, responses):
    assert sum("\nUser:" in chat.tokenizer.decode(tokens[-2:]) for tokens in responses) > 12
    assert not any("\nUser:" in f"{chat.tokenizer.decode(tokens[:-1])} {chat.decode(tokens)}" for tokens in responses)
    assert all(chat.has_ended(tokens) for tokens in responses if len(tokens) < 200)


def test_sampling_stops_where_the_plain_template_starts_a_new_turn(tmp_path):
    assert_stops_at_a_new_turn(*sample(save_model_with_no_template(tmp_path)))

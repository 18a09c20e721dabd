"""The newest families' chat templates, which think, open a reply or end it in their own ways."""

import re

import jax
import numpy as np
import pytest
import tiny

from crisp_jax import export_model
from crisp_jax.adapters.crisp_reward import split_output
from crisp_jax.data.tokens import Tokens, pad_tokens
from crisp_jax.models.chat import Chat
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.rewards.json_fields import build_tables, find_fields
from crisp_jax.rewards.split import as_reply, build_id_map, find_sections
from crisp_jax.sampling.format import Format
from crisp_jax.sampling.rollout import Completions
from crisp_jax.sampling.thinking import thinks_unasked

# As Apertus's does, this one ends a reply only when another turn follows.
ENDS_LATE = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ '' if loop.first else '<|end|>' }}"
    "<|user|>{% else %}<|assistant|>{% endif %}{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
COHERE = tiny.real_template("cohere2")
OPENS_LATE = COHERE.replace("<|START_RESPONSE|>{% endif %}", "{% endif %}")
THINKS_FIRST = COHERE.replace(
    "<|START_RESPONSE|>{% endif %}",
    "<|START_THINKING|>{{ '' if reasoning | default(true) else '<|END_THINKING|>' }}{% endif %}",
)
# The small models' generation prompt has no empty thought, and the large ones' has.
GEMMAS = "gemma4", "gemma4_v9"


def chat_of(template, end):
    markup = set(re.findall(r"<\|\w+\|?>|<\w+\|>|</?think>", template)) - {end}
    return Chat(tiny.tokenizer(template, ["<bos>", "<pad>", end, *sorted(markup)]))


def gemma(name="gemma4"):
    return chat_of(tiny.real_template(name), "<turn|>")


def prompt_of(format):
    return format.chat.decode(format.encode_prompt("Tea?", 9999).prompt)


@pytest.mark.parametrize("name", GEMMAS)
@pytest.mark.parametrize("style", ["auto", "think", "json"])
def test_gemma_4_is_asked_to_think_in_its_own_channel(name, style):
    prompt = prompt_of(Format(gemma(name), style))
    assert "<|think|>" in prompt and "<think>" not in prompt
    assert prompt.endswith("<|turn>model\n<|channel>thought\n")


@pytest.mark.parametrize("name", GEMMAS)
def test_gemma_4_is_asked_for_a_plain_answer_as_transformers_asks(name):
    chat, turns = gemma(name), [{"role": "user", "content": "Tea?"}]
    expected = chat.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    assert prompt_of(Format(chat, "plain")) == expected


@pytest.mark.parametrize(
    ("style", "sampled"),
    [
        ("think", "guests wait.<channel|>Bow."),
        ("json", 'Hm.<channel|>{"answer": "Bow.", "reasoning": "guests wait."}'),
    ],
)
def test_gemma_4s_thinking_is_parted_from_its_answer_on_the_host_and_in_the_graph(style, sampled):
    format = Format(chat := gemma(), style)
    ids, end = chat.encode(sampled), chat.tokenizer.eos_token_id
    assert format.read(ids, True)[1:] == ("guests wait.", "Bow.", True)
    assert not format.read(chat.encode(sampled.replace("<channel|>", "")), True).valid

    padded, length = pad_tokens([[*ids, end]], 1, 64)
    rollout = Completions(Tokens(padded[None], length[None]), None, None, np.array([[True]]))
    automaton = format.automaton(tiny.VOCAB, [end])
    if style == "json":
        found = jax.jit(find_fields)(rollout, automaton, build_tables(format, automaton))
    else:
        found = jax.jit(find_sections)(rollout, automaton)
    id_map = jax.device_put(build_id_map(format, chat, tiny.VOCAB))
    for is_ngs, text in ((True, "guests wait."), (False, "Bow.")):
        reply = jax.jit(as_reply, static_argnames=["width", "is_ngs"])(
            found, id_map, width=32, is_ngs=is_ngs
        )
        assert chat.decode(reply.ids[0, 0, : reply.length[0, 0]]) == f"{text}<turn|>\n"


@pytest.mark.parametrize(
    "given", [("guests wait.", "Bow."), ("", "<think>guests wait.</think>Bow.")]
)
def test_gemma_4_is_taught_the_datas_thinking_in_its_own_channel(given):
    format = Format(gemma(), "think")
    assert format.chat.decode(format.encode_output(*given)) == "guests wait.<channel|>Bow."


@pytest.mark.parametrize(
    ("name", "thinks"),
    [("gemma4", False), ("qwen3_5_nothink", False), ("qwen3_5_think", True), ("qwen3", True)],
)
def test_a_template_decides_whether_a_model_thinks_unasked(name, thinks):
    assert thinks_unasked(chat_of(tiny.real_template(name), "<|im_end|>")) == thinks


def test_a_cohere_model_that_can_think_is_taken_straight_to_its_response():
    prompt = prompt_of(Format(chat_of(THINKS_FIRST, "<|END_RESPONSE|>"), "json"))
    assert prompt.endswith("<|START_THINKING|><|END_THINKING|><|START_RESPONSE|>")


@pytest.mark.parametrize(
    ("completion", "parts"),
    [
        ("<|channel>thought\nguests wait.<channel|>Bow.", ("guests wait.", "Bow.")),
        ('<|channel>thought\nHm.<channel|>{"answer": "Bow.", "reasoning": "So."}', ("So.", "Bow.")),
        ("<|channel>thought\nguests", ("", "")),
    ],
)
def test_the_exported_reward_function_parts_gemma_4s_thinking_too(completion, parts):
    assert split_output(completion) == parts


@pytest.mark.parametrize(("style", "thinks"), [("json", True), ("plain", False)])
def test_a_cards_example_turns_thinking_on_or_off_as_in_training(tmp_path, runtime, style, thinks):
    gemma().tokenizer.save_pretrained(tiny.write_model(tmp_path / "base"))
    source = ModelFolder(tmp_path / "base")
    source.save(source.load(runtime), tmp_path / "policy", {"format": style})
    export_model(tmp_path / "policy", tmp_path / "out")
    assert f"enable_thinking={thinks}," in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(
    ("template", "end"),
    [
        (ENDS_LATE, "<|end|>"),
        (COHERE, "<|END_RESPONSE|>"),
        (OPENS_LATE, "<|END_RESPONSE|>"),
        (tiny.real_template("gemma4"), "<turn|>"),
    ],
    ids=["ends late", "cohere", "opens late", "gemma"],
)
def test_an_episode_has_the_templates_own_ids(template, end):
    format = Format(chat := chat_of(template, end), "plain")
    ids = format.encode_prompt("Tea?", 9999).prompt + format.encode_output("", "Bow.")
    ids += chat.encode(end) + format.encode_next("And?", *chat.encode(end))
    ids += format.encode_output("", "Wait.") + chat.reply_suffix
    said = zip(("user", "assistant") * 2, ("Tea?", "Bow.", "And?", "Wait."), strict=True)
    turns = [{"role": role, "content": text} for role, text in said]
    assert ids == chat.tokenizer.apply_chat_template(turns)["input_ids"]

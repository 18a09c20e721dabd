import io

import pytest
import sentencepiece
import tiny
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from crisp_jax.models.chat import Chat
from data_gen.common.errors import InputError

INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


def sentencepiece_tokenizer(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.TEXT * 5),
        model_writer=model,
        vocab_size=330,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    return AutoTokenizer.from_pretrained(folder, chat_template=INST)


@pytest.fixture(scope="module", params=["chatml", "qwen3", "r1", "gemma3", "sentencepiece"])
def chat(request, tmp_path_factory):
    return Chat(
        {
            "chatml": tiny.tokenizer,
            "qwen3": lambda: tiny.tokenizer(tiny.real_template("qwen3")),
            "r1": lambda: tiny.tokenizer(
                tiny.real_template("deepseek_r1_distill"), tiny.R1_CONTROLS
            ),
            "gemma3": lambda: tiny.tokenizer(
                tiny.real_template("gemma3"), ["<bos>", "<start_of_turn>", "<end_of_turn>"]
            ),
            "sentencepiece": lambda: sentencepiece_tokenizer(tmp_path_factory.mktemp("pieces")),
        }[request.param]()
    )


def templated(chat, prompt, reply):
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    return chat.tokenizer.apply_chat_template(turns)["input_ids"]


@given(replies=st.lists(st.text("Bow and\n.é日", max_size=12), min_size=1, max_size=3))
def test_prompt_plus_response_is_the_templated_exchange(chat, replies):
    prompt, responses, cut = chat.encode_exchanges("What now?", replies, 200, 200)
    assert [prompt + ids for ids in responses] == [templated(chat, "What now?", r) for r in replies]
    assert cut == 0


def test_a_reply_encoded_apart_from_its_prompt_has_the_same_ids(chat):
    ids = chat.scoring_prompt("What now?") + chat.encode_replies(["Bow and wait."], 99)[0]
    assert ids == templated(chat, "What now?", "Bow and wait.")


def test_text_that_spells_a_control_token_stays_text(chat):
    def controls(text):
        prompt, (response,), _ = chat.encode_exchanges(text, [text], 999, 999)
        return [i for i in prompt + response if i in chat.control_ids]

    attack = "a" + "".join(chat.tokenizer.convert_ids_to_tokens(sorted(chat.control_ids)))
    assert controls(attack) == controls("a")


def test_a_cut_keeps_the_template_the_question_and_the_end_marker(chat):
    group = chat.encode_exchanges("Long ago. " * 50 + "What now?", ["Bow. " * 50], 40, 10)
    whole = templated(chat, "Long ago. " * 50 + "What now?", "Bow. " * 50)
    assert (len(group.prompt), len(group.responses[0]), group.cut) == (40, 10, 2)
    assert "What now?" in chat.decode(group.prompt)
    assert (group.prompt[0], group.responses[0][-1]) == (whole[0], whole[-1])


def test_a_tokenizer_with_no_template_is_refused():
    with pytest.raises(InputError, match="no chat template"):
        Chat(tiny.tokenizer(template=None))

"""Tiny random models made by transformers, and small inputs for them."""

import functools
import importlib.util
from pathlib import Path

import jax
import numpy as np
import pytest

from crisp_jax.data.packing import Packer
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.decoder import Decoder
from crisp_jax.models.families import read_architecture
from crisp_jax.models.io.layouts import as_stored
from crisp_jax.models.io.weights import by_layer
from crisp_jax.parallel.mesh import make_mesh
from crisp_jax.parallel.runtime import Runtime

VOCAB = 384
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
R1_CONTROLS = ["<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>", "<think>", "</think>"]
GEMMA4_CONTROLS = ["<bos>", "<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>"]
TEXT = [
    "Rationale: guests wait for the host.\nAnswer: Bow and wait.\n\n",
    "Bow to the host. Wait for the elder, and thank the guests. What now?",
    "user assistant system Answer Answer: Rationale",
]


GEMMA = {"sliding_window": 6, "query_pre_attn_scalar": 12, "tie_word_embeddings": False}
_QWEN3_5 = {"num_hidden_layers": 4, "full_attention_interval": 2, "head_dim": 16}
_QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN3_5 |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
_GEMMA4 = {"sliding_window": 6, "global_head_dim": 16, "final_logit_softcapping": 3.0}
_GEMMA4 |= {"tie_word_embeddings": False, "layer_types": ["sliding_attention", "full_attention"]}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 16}
# The keys of a tiny model that has all that sets its family apart. A name's first word is that.
SHAPES = {
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA
    | {"num_hidden_layers": 3, "sliding_window_pattern": 2}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "cohere2": {"sliding_window": 6, "sliding_window_pattern": 2, "logit_scale": 0.7}
    | {"tie_word_embeddings": False},
    "apertus": {},
    "mistral": {"sliding_window": 6},
    "smollm3": {"num_hidden_layers": 3, "no_rope_layer_interval": 2, "tie_word_embeddings": False},
    "qwen3_moe": _EXPERTS | {"num_experts_per_tok": 2, "norm_topk_prob": True},
    "qwen3_moe mixed": _EXPERTS | {"num_experts_per_tok": 2, "mlp_only_layers": [0]},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5
    | _EXPERTS
    | {"num_hidden_layers": 2, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 24},
    "gemma4_text": _GEMMA4
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": VOCAB},
    "gemma4_text experts": _GEMMA4
    | _KEYS_AS_VALUES
    | _EXPERTS
    | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 2},
    "gemma4_unified_text": _GEMMA4 | _KEYS_AS_VALUES,
}


NEWEST = "qwen3_5_text", "qwen3_5_moe_text", "gemma4_text", "gemma4_text experts"


def mostly_slow(names, *, but):
    return [pytest.param(name, marks=() if name in but else pytest.mark.slow) for name in names]


def of_family(models, name, **more):
    """The folder of one of `SHAPES`, from the `models` fixture."""
    return models(name.split()[0], **SHAPES.get(name, {}) | more)


def runtime(data=1, fsdp=1, tensor=1, **options):
    devices = jax.devices()[: data * fsdp * tensor]
    return Runtime.create(make_mesh(data, fsdp, tensor, devices=devices), **options)


def real_template(name):
    """A published chat template, from the copy that TRL installs."""
    folder = Path(importlib.util.find_spec("trl").origin).parent
    return (folder / "chat_templates" / f"{name}.jinja").read_text()


@functools.cache
def _bpe(corpus):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=360, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer.to_str()


def tokenizer(template=CHATML, controls=CONTROLS, corpus=tuple(TEXT)):
    """Byte-level BPE. As in SmolLM2, the pad token is the end token."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer.from_str(_bpe(corpus))
    core.add_special_tokens(list(controls))
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=controls[2], pad_token=controls[2], chat_template=template
    )


def write_model(folder, family="qwen3", labels=0, *, seed=0, corpus=tuple(TEXT), **config):
    """Every weight is random, norms and biases too, so that a mixed-up one shows."""
    import torch
    import transformers

    words = tokenizer(corpus=corpus)
    shape = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "eos_token_id": words.eos_token_id,
        "bos_token_id": None,
        "pad_token_id": None,
    } | ({"num_labels": labels} if labels else {})
    auto = "AutoModelForSequenceClassification" if labels else "AutoModelForCausalLM"
    torch.manual_seed(seed)
    model = getattr(transformers, auto).from_config(
        transformers.AutoConfig.for_model(family, **shape | config)
    )
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(float("norm" in name or "scale" in name), 0.2)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.7, 1.2)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def torch_model(folder, labels=0):
    import torch
    import transformers

    from crisp_jax.adapters.crisp_reward import load_classifier

    load = load_classifier if labels else transformers.AutoModelForCausalLM.from_pretrained
    how = {"dtype": torch.float32, "attn_implementation": "eager"}  # The others don't cap scores.
    return load(str(folder), **how).eval()


def random_groups(count, seed=0, shape=(7, 3, 5)):
    """Groups of uneven lengths, up to `shape` = (P, G, R)."""
    rng = np.random.default_rng(seed)
    P, G, R = shape

    def ids(longest):
        return rng.integers(0, 350, rng.integers(1, longest + 1)).tolist()

    return [EncodedGroup(ids(P), [ids(R) for _ in range(G)]) for _ in range(count)]


def one_pack(groups, length, runtime):
    """Groups that fit one round, on the host, and where each lies."""
    (layout,) = Packer((length,), runtime).layouts(groups)
    return layout


def torch_log_probs(model, prompt, response, temperature=1.0, top_k=0, top_p=1.0):
    """The response tokens' log-probabilities, from one plain sequence."""
    import torch
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    logits = logits / temperature
    kept = TopKLogitsWarper(top_k)(None, logits) if top_k else logits
    kept = TopPLogitsWarper(top_p)(None, kept) if top_p < 1 else kept
    return logits[range(len(response)), response] - kept.logsumexp(-1)


def assert_same_gradients(ours, model, tolerance=1e-4):
    """Compares each of our gradients with torch's, relative to that weight's largest."""
    theirs = {name: w.grad.numpy() for name, w in model.named_parameters()}
    decoder = Decoder(read_architecture(model.config.to_dict()))
    by_name = by_layer(decoder, ours).items()
    in_order = sorted(by_name, key=lambda item: item[0])  # Experts' gates come before their ups.
    assert_close(dict(as_stored(in_order, fuses_experts=True)), theirs, tolerance)


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        scale = np.abs(value).max()
        assert scale > 0, name
        assert np.abs(np.asarray(actual[name]) - value).max() <= tolerance * scale, name


def greedy_texts(name, runtime, prompt, tokens):
    from crisp_jax.sampling.generator import Generator

    generator = Generator(name, runtime)
    ours = generator.generate([prompt], temperature=0, max_tokens=tokens)[0][0].text
    words = generator.folder.chat.tokenizer
    inputs = words.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    ids = torch_model(name).generate(**inputs, do_sample=False, max_new_tokens=tokens)
    ids = ids[0, inputs["input_ids"].shape[1] :]
    return ours, words.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

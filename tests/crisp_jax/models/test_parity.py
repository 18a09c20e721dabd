import json

import jax
import numpy as np
import pytest
import tiny
import torch

from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.heads import hidden_states
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.models.logits import to_logits

OLD_CONTEXT = {"original_max_position_embeddings": 64, "factor": 4.0, "rope_theta": 1000.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | OLD_CONTEXT
SHAPES = [
    ("qwen3", {"tie_word_embeddings": True, "head_dim": 16}),
    ("qwen3", {"rope_parameters": {"rope_type": "yarn"} | OLD_CONTEXT}),
    ("qwen2", {"num_key_value_heads": 1}),
    ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    (
        "llama",
        {
            "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
            "attention_bias": True,
            "mlp_bias": True,
            "num_key_value_heads": 4,
        },
    ),
]


def logits_error(name, runtime, prompt, response):
    @jax.jit
    def logits(model, pack):
        return to_logits(hidden_states(model, pack, runtime), model.unembedding, runtime)[:, :-2]

    pack, _ = tiny.one_pack([EncodedGroup(prompt, [response])], len(prompt + response) + 2, runtime)
    with torch.no_grad():
        expected = tiny.torch_model(name)(torch.tensor([prompt + response])).logits
    return np.abs(logits(ModelFolder(name).load(runtime), pack) - expected.numpy()).max()


@pytest.mark.parametrize(("family", "config"), SHAPES)
def test_logits_match_transformers(models, runtime, family, config):
    ids = np.random.default_rng(0).integers(0, 350, 40).tolist()
    assert logits_error(models(family, **config), runtime, ids[:25], ids[25:]) < 1e-4


@pytest.mark.parametrize(("family", "config"), [SHAPES[i] for i in (1, 2, 4)])
def test_greedy_text_matches_transformers(models, runtime, family, config):
    ours, theirs = tiny.greedy_texts(models(family, **config), runtime, "What now?", 12)
    assert ours == theirs != ""


@pytest.mark.slow
def test_smollm2_matches_transformers(runtime):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chat = ModelFolder(name).chat
    group = chat.encode_exchanges("How do I greet my host?", ["Bow, and thank her."], 64, 32)
    error = logits_error(name, runtime, group.prompt, group.responses[0])
    print(json.dumps({"largest logit error": float(error)}))
    assert error < 1e-3
    ours, theirs = tiny.greedy_texts(name, runtime, "How do I greet my host?", 16)
    assert ours == theirs != ""

"""Nothing in a model's folder that changes its outputs is passed over."""

import json
import shutil

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

from crisp_jax import InputError, Scorer, export_model
from crisp_jax.models.families import FAMILIES
from crisp_jax.models.io.folder import ModelFolder

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def opened(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return ModelFolder(folder)


def with_keys(source, folder, name, **keys):
    path = shutil.copytree(source, folder, dirs_exist_ok=True) / name
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))
    return folder


@pytest.mark.parametrize(
    "family", [*FAMILIES, "gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe"]
)
def test_every_key_of_transformers_own_config_is_known(tmp_path, family):
    config = transformers.AutoConfig.for_model(family)
    arch = opened(tmp_path, **config.to_dict()).arch
    assert arch.context == config.get_text_config().max_position_embeddings


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        (
            "llama",
            {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {}},
        ),
        ("llama", {"pretraining_tp": 2, "unsloth_fixed": True, "partial_rotary_factor": 1.0}),
        ("llama", {"_attn_implementation_autoset": True, "top_k": 50, "suppress_tokens": None}),
        ("qwen2", {"use_mrope": False, "sliding_window": 4096, "use_sliding_window": False}),
        ("qwen3_moe", {"use_qk_norm": True, "shared_expert_intermediate_size": 0}),
        (
            "apertus",
            {"qk_norm": True, "post_norm": False, "hidden_dropout": 0.0, "mlp_bias": False},
        ),
        ("cohere2", {"layer_switch": 4, "rotary_pct": 1.0, "use_embedding_sharing": True}),
        ("cohere2", {"position_embedding_type": "rope_gptj", "use_parallel_embedding": True}),
        (
            "qwen3_5_text",
            {"attn_output_gate": True, "mlp_only_layers": [], "mtp_num_hidden_layers": 1},
        ),
        ("qwen3_5_text", {"mamba_ssm_dtype": "float32", "output_gate_type": "swish"}),
        (
            "qwen3_5_text",
            {"rope_parameters": {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}},
        ),
        (
            "gemma4_text",
            {"use_bidirectional_attention": "vision", "expert_intermediate_size": None},
        ),
        ("gemma4", {"vision_soft_tokens_per_image": 280, "eoa_token_id": 5, "audio_config": None}),
        ("smollm3", {"pretraining_tp": 2, "max_window_layers": 28}),
        ("gemma2", {"hidden_act": "gelu_pytorch_tanh", "sliding_window_size": 4096}),
        ("gemma3_text", {"cache_implementation": "hybrid", "attn_logit_softcapping": None}),
    ],
)
def test_the_spare_keys_of_published_models_change_nothing(tmp_path, family, keys):
    bare = opened(tmp_path, model_type=family).arch
    assert opened(tmp_path, model_type=family, **keys).arch == bare


@pytest.mark.parametrize(
    ("family", "keys", "named"),
    [
        ("llama", {"embedding_multiplier": 12.0}, "embedding_multiplier=12.0"),
        ("llama", {"sliding_window": 64}, "sliding_window=64"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved=true"),
        ("llama", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("llama", {"problem_type": "multi_label_classification"}, "problem_type"),
        ("qwen2", {"is_causal": False}, "is_causal=false"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention"),
        ("qwen3", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 1.0}}, "mscale=2.0"),
        ("qwen3", {"rope_scaling": YARN | {"attn_factor": 0.88}}, "attn_factor=0.88"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 32}, "chunked_attention"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_moe_text", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "bidirectional"),
        ("gemma4_text", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size"),
        ("gemma2", {"hidden_act": "silu"}, "hidden_act"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 8.0}}, "factor=8.0"),
        ("gemma3", {"text_config": {"logit_scale": 2}}, "logit_scale"),
        ("gemma3", {"text_config": {}, "logit_scale": 2}, "logit_scale"),
    ],
)
def test_a_key_that_we_lack_is_refused_by_name(tmp_path, family, keys, named):
    with pytest.raises(InputError, match=named):
        opened(tmp_path, model_type=family, **keys)


def test_yarn_stretches_the_context(tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert opened(tmp_path, model_type="qwen2", rope_scaling=scaling).arch.context == 131072


def test_a_model_that_we_trained_without_a_key_is_read_and_exported_without_it(
    models, tmp_path, warnings_logged
):
    unread = {"is_causal": False, "rope_parameters": YARN | {"mscale": 2.0, "rope_theta": 1e4}}
    folder = with_keys(models(), tmp_path / "m", "config.json", **unread)
    (folder / "crisp.json").write_text('{"version": 1, "max_response_length": 8}')
    export_model(folder, tmp_path / "out")
    (message,) = warnings_logged
    assert "is_causal=false, mscale=2.0" in message
    assert ModelFolder(tmp_path / "out").arch == ModelFolder(folder).arch
    config = (tmp_path / "out/config.json").read_text()
    assert "is_causal" not in config and "mscale" not in config


@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
def test_a_policy_that_bans_ordinary_tokens_is_refused(models, tmp_path, name):
    folder = ModelFolder(with_keys(models(), tmp_path, name, suppress_tokens=[5]))
    with pytest.raises(InputError, match=r"suppress_tokens=\[5\]"):
        _ = folder.end_ids


def test_integer_weights_are_refused(models, tmp_path):
    path = shutil.copytree(models(), tmp_path / "m") / "model.safetensors"
    save_file(load_file(path) | {"model.norm.weight": np.ones(32, np.int8)}, path)
    with pytest.raises(InputError, match="model.norm.weight is I8"):
        ModelFolder(path.parent).check()


def test_a_tied_head_that_differs_only_for_added_tokens_is_refused(models, tmp_path):
    path = shutil.copytree(models(tie_word_embeddings=True), tmp_path / "m") / "model.safetensors"
    head = (tensors := load_file(path))["model.embed_tokens.weight"].copy()
    head[-1] += 1
    save_file(tensors | {"lm_head.weight": head}, path)
    with pytest.raises(InputError, match="lm_head.weight of its own"):
        ModelFolder(path.parent).check()


def test_an_added_word_without_an_embedding_is_refused(models, tmp_path):
    folder = shutil.copytree(models(), tmp_path / "m")
    words = transformers.AutoTokenizer.from_pretrained(folder)
    words.add_tokens([f"word{number}" for number in range(99)])
    words.save_pretrained(folder)
    with pytest.raises(InputError, match="resize_token_embeddings"):
        ModelFolder(folder).check()


def test_a_supervisor_whose_labels_are_swapped_is_refused(models, runtime, tmp_path):
    names = {"id2label": {0: "Grounded", 1: "Ungrounded"}, "label2id": None}
    with pytest.raises(InputError, match="grounded as its label 0"):
        Scorer(with_keys(models(labels=2), tmp_path, "config.json", **names), runtime)

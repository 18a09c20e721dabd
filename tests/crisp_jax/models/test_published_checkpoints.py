"""Multimodal checkpoints, and adapters of every family, as transformers and PEFT store them."""

import json

import numpy as np
import pytest
import tiny
import torch
import transformers
from safetensors.numpy import load_file, save_file

from crisp_jax import InputError, Model, Scorer, export_model, load_model
from crisp_jax.adapters.crisp_reward import CrispReward
from crisp_jax.models.io.folder import ModelFolder

IDS = np.random.default_rng(0).integers(0, 350, (1, 40))
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
_QWEN = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
OUTER = {
    "gemma3_text": {
        "vision_config": _TOWER | {"num_attention_heads": 1, "image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 1,
    },
    "gemma4_text": {
        "vision_config": _TOWER | {"num_attention_heads": 1, "num_key_value_heads": 1},
        "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "output_proj_dims": 8},
    },
    "gemma4_unified_text": {"vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8}},
    "qwen3_5_text": {"vision_config": _QWEN | {"out_hidden_size": 32}},
    "qwen3_5_moe_text": {"vision_config": _QWEN | {"out_hidden_size": 32}},
}


def multimodal(models, family, folder):
    """Writes the text model into a multimodal one, and returns the text model's own folder."""
    text = tiny.torch_model(
        path := tiny.of_family(models, family, tie_word_embeddings=True, pad_token_id=0)
    )
    outer = OUTER[family] | {"text_config": text.config.to_dict(), "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(family.removesuffix("_text"), **outer)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    # Qwen3.5 is published with its experts as they lie in memory.
    whole.save_pretrained(folder, save_original_format="moe" not in family)
    tiny.tokenizer().save_pretrained(folder)
    return path


def with_random_adapters(model):
    rng = np.random.default_rng(0)
    params = {name: rng.normal(0, 0.2, w.shape).astype("f4") for name, w in model.params.items()}
    return model.with_params(model.runtime.replicate(params))


def torch_logits(model):
    return model(input_ids=torch.tensor(IDS)).logits.detach().numpy()


@pytest.mark.parametrize("family", OUTER)
def test_a_multimodal_model_is_read_as_its_text_model(models, tmp_path, family):
    expected = ModelFolder(multimodal(models, family, tmp_path))
    spare = {
        "qwen3_5_text": "mtp.fc.weight",
        "gemma4_text": "model.language_model.layers.3.self_attn.k_proj.weight",
    }
    if family in spare:  # The published files hold these too, which transformers passes over.
        tensors = load_file(path := tmp_path / "model.safetensors")
        save_file(tensors | {spare[family]: np.ones((2, 2), "f4")}, path)
    ours = ModelFolder(tmp_path)
    assert ours.arch == expected.arch
    if family == "gemma3_text":
        assert ours.files.fingerprint() == expected.files.fingerprint()
    for name, tensor in expected.files.tensors.items():
        np.testing.assert_array_equal(ours.files.tensors[name][:], tensor[:])


def test_a_multimodal_model_is_read_as_other_trainers_have_saved_it(models, tmp_path):
    expected = ModelFolder(multimodal(models, "qwen3_5_text", tmp_path))
    (tmp_path / "generation_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    config.pop("eos_token_id", None)
    config["text_config"] |= {"eos_token_id": 7, "unsloth_fixed_mtp": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = load_file(path := tmp_path / "model.safetensors")
    prefix = "model.language_model.language_model."
    save_file({name.replace("model.", prefix, 1): own for name, own in tensors.items()}, path)
    ours = ModelFolder(tmp_path)
    assert ours.files.tensors.keys() == expected.files.tensors.keys()
    assert 7 in ours.end_ids


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_a_multimodal_scorers_adapter_is_a_reward_function(models, runtime, tmp_path, family):
    multimodal(models, family, tmp_path / "whole")
    model = load_model(tmp_path / "whole", labels=1, lora_rank=2, runtime=runtime)
    with_random_adapters(model).save(tmp_path / "run")
    export_model(tmp_path / "run", tmp_path / "out", adapter=True)
    asked, replies = ["Tea?", "What now, host?"], ["Bow and wait for the elder.", "No."]
    groups = [(prompt, [reply]) for prompt, reply in zip(asked, replies, strict=True)]
    expected = np.ravel(Scorer(tmp_path / "run", runtime).score(groups))
    np.testing.assert_allclose(
        CrispReward(tmp_path / "out").scores(asked, replies), expected, atol=2e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text"])
def test_an_adapter_of_a_text_model_fits_its_multimodal_source(models, runtime, tmp_path, family):
    import peft

    multimodal(models, family, tmp_path / "whole")
    model = with_random_adapters(load_model(tmp_path / "whole", lora_rank=2, runtime=runtime))
    model.save(tmp_path / "run")
    whole = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "whole")
    adapted = peft.PeftModel.from_pretrained(whole, tmp_path / "run" / "adapter")
    np.testing.assert_allclose(torch_logits(adapted), model(IDS), atol=2e-3)


@pytest.mark.parametrize(
    ("family", "labels"),
    [
        *(("qwen3", 0), ("qwen3", 1), ("qwen3_moe", 0)),
        *(
            pytest.param(own, 0, marks=pytest.mark.slow)
            for own in (*tiny.NEWEST, "qwen3_moe mixed")
        ),
    ],
)
def test_an_exported_adapter_gives_peft_and_us_the_merged_models_outputs(
    models, runtime, tmp_path, family, labels
):
    import peft

    source, top = tiny.of_family(models, family), 1 + (family in tiny.NEWEST or " " in family)
    options = {"train_layers": top, "lora_rank": 2, "lora_alpha": 3.0, "labels": labels}
    model = with_random_adapters(load_model(source, runtime=runtime, **options))
    assert any(".experts." in name for name in model.params) == bool(model.decoder.arch.experts)
    model.save(tmp_path / "run")
    export_model(tmp_path / "run", tmp_path / "out", adapter=True)

    assert not list((tmp_path / "out").glob("model*"))
    auto = peft.AutoPeftModelForSequenceClassification if labels else peft.AutoPeftModelForCausalLM
    loaded = auto.from_pretrained(tmp_path / "out", **{"num_labels": 1} if labels else {})
    expected = torch_logits(tiny.torch_model(tmp_path / "run", labels))
    np.testing.assert_allclose(torch_logits(loaded), expected, atol=1e-4, rtol=0)
    for own in (model, load_model(tmp_path / "out", runtime=runtime, trainable=False)):
        np.testing.assert_allclose(own(IDS)[:, -1] if labels else own(IDS), expected, atol=2e-4)
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert config["layers_to_transform"] == list(range(model.decoder.arch.layers))[-top:]
    with pytest.raises(InputError, match="has no adapter.*lora_rank"):
        export_model(source, tmp_path / "none", adapter=True)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text experts"])
def test_pefts_own_adapter_of_experts_is_read_merged_and_apart(models, runtime, tmp_path, family):
    import peft

    config = peft.LoraConfig(
        r=2,
        target_modules=["q_proj", "in_proj_qkv"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        alpha_pattern={"down_proj": 3},
        init_lora_weights=False,
    )
    theirs = peft.get_peft_model(tiny.torch_model(tiny.of_family(models, family)), config)
    theirs.save_pretrained(tmp_path / "peft")
    expected = torch_logits(theirs)
    np.testing.assert_allclose(
        load_model(tmp_path / "peft", runtime=runtime)(IDS), expected, atol=2e-4
    )

    narrow = tiny.runtime(dtype="bfloat16")
    for source, target in (("peft", "first"), ("first", "second")):
        model = load_model(tmp_path / source, runtime=narrow, lora_rank=1)
        model.save(tmp_path / target)
    assert (
        ModelFolder(tmp_path / "second").files.changes.ranks[1] == 2 + 1
    )  # Unused ranks go, but for one.
    # In f32 arithmetic, only the base's rounding to bf16 is left.
    apart = Model(model.decoder, runtime)(IDS)
    without = torch_logits(tiny.torch_model(tiny.of_family(models, family)))
    assert np.median(abs(apart - expected)) < 0.05 * np.median(abs(without - expected))


def test_unsloths_adapter_of_experts_is_read_in_the_order_that_it_states(models, runtime, tmp_path):
    source = tiny.of_family(models, "qwen3_moe")
    with_random_adapters(load_model(source, runtime=runtime, lora_rank=2)).save(tmp_path)
    folder = tmp_path / "adapter"
    config = json.loads((folder / "adapter_config.json").read_text())

    def weights(**keys):
        (folder / "adapter_config.json").write_text(json.dumps(config | keys))
        return {name: own[:] for name, own in ModelFolder(folder).files.tensors.items()}

    expected = weights()
    tiny.assert_close(weights(lora_B_layout="rank_major"), expected)
    tensors = load_file(path := folder / "adapter_model.safetensors")
    for name, b in tensors.items():
        if ".experts." in name and "lora_B" in name:
            tensors[name] = np.ascontiguousarray(b.reshape(len(b), -1, 4).mT).reshape(b.shape)
    save_file(tensors, path)
    tiny.assert_close(weights(lora_B_layout="grouped_by_expert"), expected)
    with pytest.raises(InputError, match="doesn't say how its experts' lora_B is ordered"):
        weights(auto_mapping={"unsloth_fixed": True})

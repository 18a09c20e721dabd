"""Adapters, to and from PEFT."""

import json
import shutil
import warnings

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.numpy import load_file, save_file
from test_outside_folders import with_adapter

from crisp_jax import InputError, export_model
from crisp_jax.data.inference import map_groups
from crisp_jax.models.decoder import Tuning, named_weights, split_trained, with_weights
from crisp_jax.models.heads import response_log_probs
from crisp_jax.models.io.folder import ModelFolder

IDS = torch.tensor([np.random.default_rng(0).integers(0, 350, 12).tolist()])
PARTS = "weight", "kept_a", "kept_b"
ADAPTER = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def seeing(models, tmp_path_factory):
    """The folder of a Gemma 3 with a vision tower."""
    text = tiny.torch_model(models("gemma3_text", query_pre_attn_scalar=12))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=1
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(folder := tmp_path_factory.mktemp("seeing"))
    tiny.tokenizer().save_pretrained(folder)
    return folder


def train(base, folder, runtime, labels=0, size=0.3):
    """Saves a run whose adapters have random values."""
    source, rng = ModelFolder(base), np.random.default_rng(0)
    tuning = Tuning(train_layers=1, lora_rank=2, lora_alpha=3.0)
    params, frozen = split_trained(source.load(runtime, labels=labels, tuning=tuning))
    params = {name: rng.normal(0, size, w.shape).astype("f4") for name, w in params.items()}
    source.save(with_weights(frozen, runtime.replicate(params)), folder, {})
    return folder


def rename(path, old, new):
    save_file({name.replace(old, new): t for name, t in load_file(path).items()}, path)


def assert_same_logits(model, folder, labels=0):
    expected = tiny.torch_model(folder, labels)(IDS).logits
    torch.testing.assert_close(model(input_ids=IDS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("labels", "has_text_names"), [(0, False), (1, False), (0, True)])
def test_peft_puts_our_adapter_on_the_text_model_of_a_multimodal_one(
    seeing, runtime, tmp_path, labels, has_text_names
):
    run = train(seeing, tmp_path / "run", runtime, labels)
    if has_text_names:  # As the first release stored it.
        rename(run / "adapter" / ADAPTER, "language_model.", "")
    export_model(run, tmp_path / "out", adapter=True)
    auto = peft.AutoPeftModelForSequenceClassification if labels else peft.AutoPeftModelForCausalLM
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        loaded = auto.from_pretrained(tmp_path / "out", **{"num_labels": 1} if labels else {})
    assert_same_logits(loaded, run, labels)
    export_model(tmp_path / "out", tmp_path / "again")
    assert_same_logits(loaded, tmp_path / "again", labels)


@pytest.mark.parametrize("has_older_names", [False, True])
def test_pefts_adapter_on_a_multimodal_model_is_merged(seeing, tmp_path, has_older_names):
    adapted = with_adapter(tiny.torch_model(seeing), tmp_path / "m", task_type="CAUSAL_LM")
    assert any("vision_tower" in name for name in load_file(tmp_path / "m" / ADAPTER))
    if has_older_names:
        rename(
            tmp_path / "m" / ADAPTER, "model.language_model.layers", "language_model.model.layers"
        )
    export_model(tmp_path / "m", tmp_path / "out")
    assert_same_logits(adapted, tmp_path / "out")


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"a_later_variant": {"on": True}}, "a_later_variant"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"revision": "step-100"}, "revision step-100"),
    ],
)
def test_an_adapters_key_that_we_lack_is_refused_by_name(models, tmp_path, keys, named):
    with_adapter(tiny.torch_model(models()), tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    with pytest.raises(InputError, match=named):
        ModelFolder(tmp_path)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("copied", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]])
def test_an_adapters_own_embeddings_or_head_are_no_longer_tied(models, tmp_path, copied):
    base = shutil.copytree(models(tie_word_embeddings=True), tmp_path / "base")
    adapted = with_adapter(tiny.torch_model(base), tmp_path / "m", modules_to_save=copied)
    for name, weight in adapted.named_parameters():
        if "modules_to_save" in name:
            weight.mul_(1.5 if "embed" in name else 0.7)
    adapted.save_pretrained(tmp_path / "m")
    export_model(tmp_path / "m", tmp_path / "out")
    assert_same_logits(adapted, tmp_path / "out")


def test_an_adapter_that_was_trained_on_another_is_exported_only_merged(models, runtime, tmp_path):
    with_adapter(tiny.torch_model(models()), shutil.copytree(models(), tmp_path / "base"))
    run = train(tmp_path / "base", tmp_path / "run", runtime)
    with pytest.raises(InputError, match="on top of another adapter"):
        export_model(run, tmp_path / "out", adapter=True)


@pytest.fixture(scope="module")
def rounded(models, tmp_path_factory):
    """A base whose weights are exact in bfloat16, as published ones are."""
    export_model(models(), folder := tmp_path_factory.mktemp("rounded"), dtype="bfloat16")
    return folder


def weights_of(folder):
    return {name: w.detach().numpy() for name, w in tiny.torch_model(folder).named_parameters()}


@pytest.mark.parametrize("maker", ["ours", "peft"])
def test_in_bfloat16_an_adapter_stays_apart_from_the_weights(rounded, runtime, tmp_path, maker):
    if maker == "ours":
        train(rounded, tmp_path, runtime, size=0.003)
    else:
        with_adapter(tiny.torch_model(rounded), tmp_path, rank_pattern={"down_proj": 1})
    folder = ModelFolder(tmp_path)
    model = folder.load(tiny.runtime(dtype="bfloat16"))
    loaded = {name: np.array(v[...], "f4") for name, v in named_weights(model).items()}
    assert not split_trained(model)[0]
    top, base = "stacks.0", weights_of(rounded)
    for module in ("self_attn.q_proj", "mlp.down_proj", "mlp.up_proj"):
        weight, a, b = (loaded[f"{top}.{module}.{part}"][-1] for part in PARTS)
        name = f"model.layers.1.{module}.weight"
        change = folder.files.tensors[name][:, :].astype("f4") - base[name]
        np.testing.assert_allclose(weight, base[name], atol=1e-6)
        np.testing.assert_allclose(b @ a, change, atol=0.02 * np.abs(change).max())
        assert change.any() == (maker == "ours" or module != "mlp.up_proj")


@pytest.mark.parametrize("rank", [0, 2])
def test_training_in_bfloat16_keeps_all_that_an_earlier_adapter_learned(
    rounded, runtime, tmp_path, rank
):
    """The second run changes nothing, so its folder must hold the first's model."""
    first = ModelFolder(train(rounded, tmp_path / "first", runtime, size=0.003))
    narrow = tiny.runtime(dtype="bfloat16")
    model = first.load(narrow, tuning=Tuning(train_layers=1, lora_rank=rank))
    first.save(model, tmp_path / "second", {})
    base, expected, saved = map(weights_of, (rounded, first.path, tmp_path / "second"))
    name = "model.layers.1.mlp.up_proj.weight"
    size = np.abs(expected[name] - base[name]).max()
    np.testing.assert_allclose(saved[name], expected[name], atol=0.01 * size)
    if rank:
        linear = ModelFolder(tmp_path / "second").load(narrow).stacks[0].mlp.up_proj
        weight, a, b = (np.array(getattr(linear, part)[...], "f4")[1] for part in PARTS)
        np.testing.assert_allclose(weight + b @ a, expected[name], atol=0.01 * size)


def test_a_model_with_frozen_adapters_gives_the_merged_ones_log_probs(rounded, runtime, tmp_path):
    folder, narrow = ModelFolder(train(rounded, tmp_path, runtime)), tiny.runtime(dtype="bfloat16")
    ((prompt, responses, _),) = groups = tiny.random_groups(1)
    expected, without = (
        np.array([tiny.torch_log_probs(model, prompt, ids).sum().item() for ids in responses])
        for model in map(tiny.torch_model, (tmp_path, rounded))
    )
    (ours,) = map_groups(response_log_probs, folder.load(narrow), groups, narrow)
    assert np.abs(ours - expected).max() < 0.1 * np.abs(without - expected).max()


@pytest.mark.parametrize(("size", "is_lost"), [(0.001, True), (0.3, False)])
def test_a_bfloat16_export_says_what_rounding_undid(
    rounded, runtime, tmp_path, warnings_logged, size, is_lost
):
    run = train(rounded, tmp_path / "run", runtime, size=size)
    export_model(run, tmp_path / "out", dtype="bfloat16")
    base, out = weights_of(rounded), weights_of(tmp_path / "out")
    name = "model.layers.1.mlp.up_proj.weight"
    assert (np.mean(base[name] == out[name]) > 0.9) == is_lost
    shares = [int(message.split("undid ")[1].split("%")[0]) for message in warnings_logged]
    assert [share > 90 for share in shares] == [True] * is_lost

"""Families with windows, caps, layers of several kinds or experts, against transformers."""

import re
import shutil

import jax
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import SHAPES

from crisp_jax import InputError, load_model
from crisp_jax.models.architecture import Architecture, AttentionKind, LayerKind
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.decoder import Decoder, Tuning, split_trained, with_weights
from crisp_jax.models.families import read_architecture
from crisp_jax.models.heads import classify, hidden_states, token_log_probs
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.models.io.layouts import text_tensors
from crisp_jax.models.io.remote import open_remote
from crisp_jax.models.io.weights import by_layer
from crisp_jax.models.logits import to_logits
from crisp_jax.models.stacks import blocks_of
from crisp_jax.sampling.generator import Generator
from crisp_jax.workflows.planning.shapes import SHAPES as PUBLISHED

_IDS = np.random.default_rng(0).integers(0, 350, 40).tolist()
QUICK = {"gemma2", "gemma3_text", "cohere2", "apertus", "qwen3_moe", "qwen3_5_text", "gemma4_text"}
GROUP = EncodedGroup(_IDS[:11], [_IDS[11:25], _IDS[25:28], _IDS[28:]])


def ours_and_theirs(path, runtime, tuning):
    """A loss with an entropy term, over a group whose prompt and responses outgrow the window."""
    pack, _ = tiny.one_pack([GROUP], 44, runtime)
    params, frozen = split_trained(ModelFolder(path).load(runtime, tuning=tuning))

    def loss(params):
        model = with_weights(frozen, params)
        log_probs, entropy = token_log_probs(model, pack, runtime, temperature=0.7)
        hidden, cap = hidden_states(model, pack, runtime), model.arch.logit_cap
        return (log_probs + entropy).sum(), to_logits(hidden, model.unembedding, runtime, cap)

    (value, logits), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(params)
    theirs, expected = tiny.torch_model(path), 0
    for response in GROUP.responses:
        own = theirs(torch.tensor([GROUP.prompt + response])).logits[0]
        drawn = torch.distributions.Categorical(logits=own[10:-1] / 0.7)
        expected += (drawn.log_prob(torch.tensor(response)) + drawn.entropy()).sum()
        places = (pack.group == 0) & np.isin(
            pack.response, (0, GROUP.responses.index(response) + 1)
        )
        np.testing.assert_allclose(np.array(logits)[places], own.detach(), atol=1e-4)
    expected.backward()
    assert float(value) == pytest.approx(expected.item(), rel=1e-4)
    return jax.device_get(grads), theirs


@pytest.mark.parametrize("family", tiny.mostly_slow(SHAPES, but=QUICK))
def test_logits_gradients_and_greedy_text_match_past_the_window(models, runtime, family):
    path = tiny.of_family(models, family)
    tiny.assert_same_gradients(*ours_and_theirs(path, runtime, Tuning()), 3e-4)
    ours, theirs = tiny.greedy_texts(path, runtime, "What now?", 16)
    assert ours == theirs != ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mesh"),
    [
        *((family, (2, 2, 2)) for family in ("cohere2", "apertus", *tiny.NEWEST)),
        *(
            pytest.param(family, mesh, marks=pytest.mark.long)
            for family in tiny.NEWEST
            for mesh in ((8, 1, 1), (1, 8, 1), (1, 2, 4), (1, 1, 8))
        ),
    ],
    ids=str,
)
def test_a_family_gives_the_same_gradients_and_text_on_a_mesh(models, family, mesh):
    path, runtime = tiny.of_family(models, family), tiny.runtime(*mesh)
    tiny.assert_same_gradients(*ours_and_theirs(path, runtime, Tuning()), 3e-4)
    ours, theirs = tiny.greedy_texts(path, runtime, "What now?", 16)
    assert ours == theirs != ""


def test_a_stored_scalar_reads_by_byte_ranges_as_it_does_from_a_disk(models):
    file, name = models("apertus") / "model.safetensors", "model.layers.1.mlp.act_fn.beta"
    assert text_tensors(open_remote(f"file://{file}"))[name][:].tolist() == [0.5]


def test_experts_split_over_a_mesh_give_the_same_gradients(models):
    path, runtime = models("qwen3_moe", **SHAPES["qwen3_moe"]), tiny.runtime(1, 2, 2)
    experts = ModelFolder(path).load(runtime).stacks[0].mlp.experts.up_proj.weight[...]
    assert experts.addressable_shards[0].data.shape == (2, 2, 16, 16)
    tiny.assert_same_gradients(*ours_and_theirs(path, runtime, Tuning()), 3e-4)


@pytest.mark.slow
def test_frozen_layers_may_end_within_a_turn_of_the_pattern(models, runtime):
    path = models("smollm3", num_hidden_layers=5, no_rope_layer_interval=3)
    grads, theirs = ours_and_theirs(path, runtime, Tuning(train_layers=4))
    expected = [layer.self_attn.q_proj.weight.grad for layer in theirs.model.layers[1:]]
    np.testing.assert_allclose(grads["stacks.1.self_attn.q_proj.weight"], expected, atol=2e-3)


@pytest.mark.parametrize("family", tiny.mostly_slow(sorted({*QUICK, *tiny.NEWEST}), but=QUICK))
def test_a_saved_reward_model_scores_alike_in_transformers(models, runtime, tmp_path, family):
    source = ModelFolder(tiny.of_family(models, family))
    model = source.load(runtime, labels=1, tuning=Tuning())
    source.save(model, tmp_path, {})
    pack, _ = tiny.one_pack([EncodedGroup(_IDS[:11], [_IDS[11:25]])], 25, runtime)
    ours = jax.jit(classify, static_argnums=2)(ModelFolder(tmp_path).load(runtime), pack, runtime)
    theirs = tiny.torch_model(tmp_path, 1)
    assert "num_local_experts" not in ModelFolder(tmp_path).config  # 4.57 would not read it.
    assert bool(ModelFolder(tmp_path).config.get("num_experts")) == bool(source.arch.experts)
    assert [type(theirs).__name__] == ModelFolder(tmp_path).config["architectures"]
    assert ours[0, -1, 0] == pytest.approx(
        theirs(torch.tensor([_IDS[:25]])).logits.item(), abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layers"), [("gemma4_text", 2), ("qwen3_5_text", 3), ("qwen3_5_text", 1)]
)
def test_a_model_that_is_cut_down_scores_alike_in_transformers(
    models, runtime, tmp_path, family, layers
):
    source = load_model(
        tiny.of_family(models, family), labels=1, keep_layers=layers, runtime=runtime
    )
    source.save(tmp_path)
    theirs = tiny.torch_model(tmp_path, 1)
    assert len(theirs.model.layers) == layers
    expected = theirs(torch.tensor([_IDS])).logits.item()
    for model in (source, load_model(tmp_path, runtime=runtime)):
        assert model(np.array([_IDS]))[0, -1, 0] == pytest.approx(expected, abs=1e-4)


def test_gemma_4_is_not_cut_where_transformers_would_change_its_last_layer(models, runtime):
    with pytest.raises(InputError, match="cut to 3 layers.*after 2 or 4 layers"):
        load_model(tiny.of_family(models, "gemma4_text"), labels=1, keep_layers=3, runtime=runtime)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_the_top_layers_alone_get_torchs_gradients(models, runtime, family):
    path, tuning = tiny.of_family(models, family), Tuning(train_layers=3)
    grads, theirs = ours_and_theirs(path, runtime, tuning)
    ours = by_layer(Decoder(ModelFolder(path).arch, tuning=tuning), grads)
    trained = re.compile(r"model\.(norm|layers\.[123])\.")
    expected = {
        name: w.grad.numpy() for name, w in theirs.named_parameters() if trained.match(name)
    }
    tiny.assert_close(ours, expected, 3e-4)


@pytest.mark.parametrize(
    ("name", "turns"),
    [
        ("Qwen/Qwen3.5-9B", [(4, 8)]),
        ("google/gemma-4-31B-it", [(6, 10)]),
        ("Skywork/Skywork-Reward-Gemma-2-27B-v0.2", [(1, 46)]),
        ("google/gemma-4-E2B-it", [(5, 2), (1, 3), (1, 1), (1, 1), (5, 4)]),
    ],
)
def test_layers_are_scanned_by_the_period_of_their_shapes(name, turns):
    blocks = Decoder(read_architecture(PUBLISHED[name])).blocks
    assert [(len(block), len(block[0])) for block in blocks] == turns


@given(st.lists(st.integers(1, 3), min_size=1, max_size=14), st.integers(0, 13))
def test_the_blocks_of_any_pattern_hold_each_layer_once_and_in_order(widths, first):
    mixer = AttentionKind(1, 2, (1.0,))
    arch = Architecture(8, 2, 1, 1e-6, True, tuple(LayerKind(mixer, n) for n in widths), 8)
    blocks = list(blocks_of(arch, range(first, len(widths))))
    in_order = [i for block in blocks for turn in zip(*block, strict=True) for i in turn]
    assert in_order == list(range(first, len(widths)))
    assert all(len({widths[i] for i in stack}) == 1 for block in blocks for stack in block)


@pytest.mark.parametrize("template", ["plain", "chatml", "file"])
def test_a_base_model_is_given_a_template_and_keeps_it(models, runtime, tmp_path, template):
    base = shutil.copytree(models(), tmp_path / "base")
    (base / "chat_template.jinja").rename(tmp_path / "file")
    with pytest.raises(InputError, match="no chat template.*chat_template=plain"):
        ModelFolder(base).check()
    given = ModelFolder(base, str(tmp_path / "file") if template == "file" else template)
    asked, whole = given.chat.render("Hello"), given.chat.render("Hello", "Bow")
    assert whole.rstrip() == f"{asked}Bow<|im_end|>"
    given.save(given.load(runtime), tmp_path / "saved", {})
    assert Generator(tmp_path / "saved", runtime).folder.chat.render("Hello") == asked
    with pytest.raises(InputError, match="chat_template lost.jinja can't be read.*plain or chatml"):
        ModelFolder(base, "lost.jinja").check()

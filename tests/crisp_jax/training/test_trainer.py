"""The public trainer, against torch's optimisers on a transformers model."""

import jax
import numpy as np
import optax
import pytest
import tiny
import torch
from flax import nnx
from sampling_kit import compilations

from crisp_jax import Group, Mean, Trainer, dpo_loss, load_model, sft_loss
from crisp_jax.config.training import TrainerConfig
from crisp_jax.training.optimizers import learning_rate, make_trainer

GROUPS = [Group(prompt, responses) for prompt, responses, _ in tiny.random_groups(4)]


def scaled_sft_loss(model, batch, scale):
    return Mean.of(-scale * batch.log_probs(model), batch.mask)


def torch_loss(model):
    rows = [tiny.torch_log_probs(model, g.prompt, ids) for g in GROUPS for ids in g.responses]
    return -torch.cat(rows).mean()


def by_torchs_names(params):
    flat = {}
    for name, weight in jax.device_get(params).items():
        if name.startswith("stacks.0."):
            flat |= {f"model.layers.{i}.{name[9:]}": layer for i, layer in enumerate(weight)}
        else:
            flat[name if name.startswith("lm_head") else f"model.{name}"] = weight
    return flat


def train_both(models, runtime, config, optimizers, scales):
    """Returns each weight's change under our trainer, and under torch's optimisers."""
    trainer = make_trainer(load_model(models(), runtime=runtime), config)
    theirs, start = tiny.torch_model(models()), by_torchs_names(trainer.params)
    start, optimizers = jax.tree.map(np.copy, start), optimizers(dict(theirs.named_parameters()))
    for scale in scales:
        trainer.step(scaled_sft_loss, GROUPS if scale else [], scale)  # With no data it steps too.
        theirs.zero_grad()
        (scale * torch_loss(theirs)).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), config.max_grad_norm)
        for optimizer in optimizers:
            optimizer.step()
    ours = {name: w - start[name] for name, w in by_torchs_names(trainer.params).items()}
    return ours, {name: w.detach().numpy() - start[name] for name, w in theirs.named_parameters()}


def test_adamw_matches_torchs_with_clipping_and_leaves_norms_undecayed(models, runtime):
    def adamw(weights):
        groups = [
            {"params": [w for w in weights.values() if w.ndim == rank], "weight_decay": decay}
            for rank, decay in ((2, 0.5), (1, 0))
        ]
        return [torch.optim.AdamW(groups, lr=1e-3)]

    config = TrainerConfig(learning_rate=1e-3, weight_decay=0.5, max_grad_norm=0.5)
    tiny.assert_close(*train_both(models, runtime, config, adamw, (1.0, 3.0, 0.0, 0.1)), 1e-2)


def test_muon_matches_torchs_on_each_layers_matrices(models, runtime):
    def is_muons(name):
        return ".layers." in name and "norm" not in name

    def muon(weights):
        own = [weight for name, weight in weights.items() if is_muons(name)]
        return [torch.optim.Muon(own, lr=1e-3, weight_decay=0.5, adjust_lr_fn="match_rms_adamw")]

    config = TrainerConfig(optimizer="muon", learning_rate=1e-3, weight_decay=0.5)
    ours, expected = train_both(models, runtime, config, muon, (1.0,))
    for name, change in ours.items():
        if is_muons(name):  # torch orthogonalises in bfloat16.
            assert np.linalg.norm(change - expected[name]) < 0.1 * np.linalg.norm(change), name
        else:
            assert 1e-3 < abs(change).max() < 2e-3, name  # Adam's first step, with Nesterov's term.


def test_b1_is_muons_momentum(models, runtime):
    def moved(b1):
        config = TrainerConfig(optimizer="muon", learning_rate=1e-5, b1=b1)
        changes, _ = train_both(models, runtime, config, lambda _: [], (1.0, -0.01))
        return np.linalg.norm(changes["model.layers.0.mlp.up_proj.weight"])

    assert moved(0.0) < 0.1 * moved(0.9)  # Without momentum, the second step undoes the first.


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adafactor(1e-2, min_dim_size_to_factor=8),
        optax.contrib.schedule_free_adamw(1e-2),
        optax.polyak_sgd(0.1),
        optax.MultiSteps(optax.lion(1e-2), 2).gradient_transformation(),
    ],
    ids=["adafactor", "schedule-free", "polyak", "two steps of lion"],
)
def test_any_optax_optimiser_lowers_the_loss_of_the_model_itself(models, runtime, optimizer):
    model = load_model(models(), runtime=runtime)
    trainer = Trainer(model, optimizer)
    losses = [trainer.step(scaled_sft_loss, GROUPS, 1.0)["loss"] for _ in range(4)]
    assert losses[0] == pytest.approx(torch_loss(tiny.torch_model(models())).item(), rel=1e-4)
    assert Trainer(model, optax.identity()).evaluate(sft_loss, GROUPS)["loss"] < losses[0] - 0.1


def test_new_arguments_rates_and_like_batches_compile_nothing(models, runtime):
    trainer = make_trainer(load_model(models(), runtime=runtime), TrainerConfig())
    trainer.step(scaled_sft_loss, GROUPS, 1.0)
    trainer.update_scale = 0.5
    with compilations() as compiled:
        trainer.step(scaled_sft_loss, GROUPS[::-1], 2.0)
    assert compiled == []


def test_a_loss_that_is_not_finite_changes_nothing(models, runtime):
    trainer = make_trainer(load_model(models(), runtime=runtime), TrainerConfig())
    trainer.step(scaled_sft_loss, GROUPS, 1.0)
    before = jax.tree.map(np.array, (trainer.params, trainer.opt_state))
    assert trainer.step(scaled_sft_loss, GROUPS, np.inf)["skipped"] == 1
    jax.tree.map(np.testing.assert_array_equal, (trainer.params, trainer.opt_state), before)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_reference_stays_as_the_model_began(models, runtime, lora_rank):
    model = load_model(models(), lora_rank=lora_rank, runtime=runtime)
    reference, trainer = model.as_reference(), Trainer(model, optax.sgd(0.05))
    groups = [Group(g.prompt, g.responses, {"pairs": np.eye(3, k=1)}) for g in GROUPS]
    losses = [
        trainer.step(dpo_loss, trainer.pack(groups).with_log_probs(reference=reference))["loss"]
        for _ in range(2)
    ]
    assert losses[0] == pytest.approx(np.log(2), abs=1e-5) and losses[1] < losses[0] - 1e-3


@pytest.mark.parametrize("mesh", [(1, 1, 1), (1, 2, 2)])
def test_a_model_is_a_flax_module_that_gives_transformers_logits(models, mesh):
    model = load_model(models(), lora_rank=2, runtime=tiny.runtime(*mesh))
    tokens = np.random.default_rng(0).integers(0, 350, (3, 11))
    graph, state = nnx.split(model)
    logits = jax.jit(lambda state, tokens: nnx.merge(graph, state)(tokens))(state, tokens)
    expected = tiny.torch_model(models())(torch.tensor(tokens)).logits.detach()
    np.testing.assert_allclose(logits, expected, atol=2e-4)
    assert len(jax.tree.leaves(nnx.state(model, nnx.Param))) == len(model.params) == 14
    assert "lora_a" in repr(model)


def test_mistakes_are_named(models, runtime):
    with pytest.raises(ValueError, match="trainable=True"):
        Trainer(load_model(models(), trainable=False, runtime=runtime), optax.sgd(1))
    trainer = Trainer(load_model(models(), runtime=runtime), optax.sgd(1))
    with pytest.raises(TypeError, match="must return Mean.of"):
        trainer.step(lambda model, batch: batch.log_probs(model).mean(), GROUPS)
    with pytest.raises(ValueError, match=r"'label' has the shape \(2,\), and its group has 1"):
        Group([1], [[2]], {"label": [0, 1]})
    with pytest.raises(ValueError, match="differ in their targets"):
        trainer.step(sft_loss, [GROUPS[0], Group([1], [[2]], {"label": [0]})])


@pytest.mark.parametrize(("schedule", "quarter"), [("cosine", 0.868), ("linear", 0.775)])
def test_the_rate_warms_up_and_decays_to_its_final_share(schedule, quarter):
    config = TrainerConfig(learning_rate=1, schedule=schedule, warmup_share=0.18, final_share=0.1)
    rates = [learning_rate(step, 11, config) for step in (0, 1, 2, 4, 10)]
    np.testing.assert_allclose(rates, [1 / 3, 2 / 3, 1, quarter, 0.1], atol=1e-3)

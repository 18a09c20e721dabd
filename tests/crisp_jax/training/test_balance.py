"""The loss that balances experts, against transformers' own."""

import pytest
import tiny
import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from crisp_jax import Group, InputError, Trainer, load_model, sft_loss
from crisp_jax.config.training import TrainerConfig
from crisp_jax.training.optimizers import make_trainer

GROUPS = [Group(prompt, responses) for prompt, responses, _ in tiny.random_groups(4)]


@pytest.mark.parametrize(
    ("family", "mesh"),
    [("qwen3_moe", (1, 1, 1)), pytest.param("qwen3_5_moe_text", (1, 2, 2), marks=pytest.mark.slow)],
)
def test_its_value_and_gradient_are_over_the_whole_step_however_it_is_packed(models, family, mesh):
    path, runtime = tiny.of_family(models, family), tiny.runtime(*mesh, row_tokens=16)
    trainer = make_trainer(load_model(path, runtime=runtime), TrainerConfig(balance_weight=5.0))
    batch = trainer.pack(GROUPS)
    assert len(batch.microbatches) > 1
    gradients, metrics = trainer.gradients(sft_loss, batch)

    theirs, log_probs, routed = tiny.torch_model(path), [], []
    for prompt, ids in ((group.prompt, ids) for group in GROUPS for ids in group.responses):
        output = theirs.model(torch.tensor([prompt + ids]), output_router_logits=True)
        routed.append(torch.stack(output.router_logits)[:, len(prompt) :])
        log_probs.append(tiny.torch_log_probs(theirs, prompt, ids))
    by_layer = [load_balancing_loss_func((own,), 4, 2) for own in torch.cat(routed, 1)]
    loss, balance = -torch.cat(log_probs).mean(), torch.stack(by_layer).mean()
    (loss + 5 * balance).backward()
    assert (metrics["loss"], metrics["expert_balance"]) == pytest.approx(
        (loss.item(), balance.item()), rel=1e-4
    )
    tiny.assert_same_gradients(gradients, theirs, 3e-4)


def test_a_model_without_experts_is_refused(models, runtime):
    with pytest.raises(InputError, match="no experts.*balance_weight"):
        Trainer(load_model(models(), runtime=runtime), None, balance_weight=0.1)

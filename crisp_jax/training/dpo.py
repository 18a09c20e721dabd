"""Direct preference optimisation: Bradley–Terry on a policy's log-ratios to where it started."""

import dataclasses
from collections.abc import Sequence

from etils import epath
from ml_collections import ConfigDict

from crisp_jax.data.inference import map_groups
from crisp_jax.models.decoder import Decoder
from crisp_jax.models.heads import response_log_probs
from crisp_jax.objectives.bradley_terry import bradley_terry_loss
from crisp_jax.objectives.mean import Mean
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.run import Run
from crisp_jax.sampling.format import Format
from crisp_jax.training.pairs import pair_figures, pair_items, sides
from crisp_jax.training.policy_text import encode_replies, policy_notes
from crisp_jax.training.supervised import fit
from crisp_jax.training.supervised_step import Batch, Item


@dataclasses.dataclass(frozen=True)
class DPO:
    """The reward is β (log π - log π_ref), as in Rafailov et al. (2023)."""

    beta: float = 0.1

    def __call__(self, model: Decoder, batch: Batch, runtime: Runtime) -> dict[str, Mean]:
        log_ratios = response_log_probs(model, batch.pack, runtime) - batch.targets["reference"]
        (better, worse), pairs = sides(self.beta * log_ratios, batch), batch.targets["pairs"]
        return {
            "loss": bradley_terry_loss(better, worse, pairs),
            "pair_accuracy": Mean.of(better > worse, pairs),
        }


def train_dpo(config: ConfigDict, workdir: epath.PathLike) -> dict[str, float]:
    """Trains `workdir/dpo`, and returns how well its implicit reward orders held-out pairs."""
    run = Run(config, workdir)
    examples, source = run.dataset.comparisons(), run.start_of("dpo")
    format = Format(source.chat, "plain", config.policy.instruction)  # Pairs have no rationale.
    items, dropped = pair_items(
        examples, lambda e: encode_replies(e, format, source.end_ids[0], config.policy)
    )

    def log_probs(model: Decoder, items: Sequence[Item]) -> list:
        return map_groups(response_log_probs, model, [item.group for item in items], run.runtime)

    def add_reference(model: Decoder, items: Sequence[Item]) -> list[Item]:
        """One pass ahead of training, so that no second model stays in memory."""
        return [
            item._replace(targets=item.targets | {"reference": reference})
            for item, reference in zip(items, log_probs(model, items), strict=True)
        ]

    def measure(model: Decoder, items: Sequence[Item]) -> dict[str, float]:
        now = zip(items, log_probs(model, items), strict=True)
        rewards = [values - item.targets["reference"] for item, values in now]
        return pair_figures(items, rewards) | {"dropped_pair_count": dropped}

    return fit(
        run,
        "dpo",
        source,
        items,
        DPO(config.dpo.beta),
        labels=0,
        notes=policy_notes(format, config.policy),
        measure=measure,
        prepare=add_reference,
    )

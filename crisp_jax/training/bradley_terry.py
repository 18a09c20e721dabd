"""The reward model: a scalar head, trained on pairs with the Bradley–Terry loss."""

import dataclasses
from collections.abc import Sequence

from etils import epath
from ml_collections import ConfigDict

from crisp_jax.models.decoder import Decoder
from crisp_jax.models.heads import classify
from crisp_jax.objectives.bradley_terry import bradley_terry_loss
from crisp_jax.objectives.mean import Mean
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.rewards.scorer import score_groups
from crisp_jax.run import Run
from crisp_jax.training.pairs import pair_figures, pair_items, sides
from crisp_jax.training.supervised import fit
from crisp_jax.training.supervised_step import Batch, Item
from crisp_jax.training.update import options_from


@dataclasses.dataclass(frozen=True)
class BradleyTerry:
    margin: float = 0.0
    centring: float = 0.0

    def __call__(self, model: Decoder, batch: Batch, runtime: Runtime) -> dict[str, Mean]:
        better, worse = sides(classify(model, batch.pack, runtime)[..., 0], batch)
        pairs, margins = batch.targets["pairs"], self.margin * batch.targets["gap"]
        loss = bradley_terry_loss(better, worse, pairs, margins=margins, centring=self.centring)
        return {"loss": loss, "pair_accuracy": Mean.of(better > worse, pairs)}


def train_reward_model(config: ConfigDict, workdir: epath.PathLike) -> dict[str, float]:
    """Trains `workdir/rm`, and returns its held-out figures."""
    run = Run(config, workdir)
    examples, source = run.dataset.comparisons(), run.start_of("rm")
    limits = {key: config.rm[key] for key in ("max_prompt_length", "max_response_length")}
    items, dropped = pair_items(
        examples, lambda e: source.chat.encode_exchanges(e.prompt, e.responses, *limits.values())
    )

    def measure(model: Decoder, items: Sequence[Item]) -> dict[str, float]:
        scores = score_groups(model, [item.group for item in items], run.runtime)
        return pair_figures(items, scores) | {"dropped_pair_count": dropped}

    objective = options_from(BradleyTerry, config.rm)
    return fit(run, "rm", source, items, objective, labels=1, notes=limits, measure=measure)

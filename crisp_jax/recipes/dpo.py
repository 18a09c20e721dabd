"""Direct preference optimisation: Bradley–Terry on a policy's log-ratios to where it started."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from crisp_jax.config.training import DpoConfig, PolicyConfig
from crisp_jax.data.culture import with_cultures
from crisp_jax.data.examples import Dataset, held_out_places
from crisp_jax.data.grouping import Example
from crisp_jax.data.token_store import TokenStore
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.objectives.microbatch import Loss
from crisp_jax.objectives.preferences import dpo_loss
from crisp_jax.recipes.items import Item
from crisp_jax.recipes.pairs import PAIR_TARGET_RANKS, pair_doubts, pair_figures, pair_items
from crisp_jax.recipes.policy_text import (
    encode_replies,
    format_for,
    format_notices,
    policy_notes,
    shows_thinking,
)
from crisp_jax.recipes.supervised import Encoded, Supervised
from crisp_jax.sampling.format import Format
from crisp_jax.training.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class TrainDpo(Supervised):
    dpo: DpoConfig
    policy: PolicyConfig
    target_ranks = PAIR_TARGET_RANKS | {"reference": 1}

    def loss(self) -> tuple[Loss, dict[str, float]]:
        return dpo_loss, {"beta": self.dpo.beta}

    def examples(self, dataset: Dataset) -> list[Example]:
        return with_cultures(dataset.comparisons(), self.policy.reads_culture, "policy")

    def encode(self, examples: Sequence[Example], start: ModelFolder, store: TokenStore) -> Encoded:
        if any(any(example.rationales) for example in examples):
            format = format_for(examples, start.chat, self.policy)
        else:
            style = "think" if shows_thinking(examples, start.chat) else "plain"
            format = Format(start.chat, style, self.policy.instruction_for(style))
        end_id = start.end_ids[0]
        items, counts = pair_items(
            examples, lambda paired: encode_replies(paired, format, end_id, self.policy, store)
        )
        notices = format_notices(format, self.policy)
        return Encoded(items, policy_notes(format, self.policy), counts, notices)

    def with_starting_targets(
        self, trainer: Trainer, items: list[Item], trained: Iterable[Item]
    ) -> list[Item]:
        """The reference is computed once, before training, so no second model stays in memory."""
        read = self._read_places([item.example for item in items], trained)
        sums = [np.full(len(item.group.responses), np.nan) for item in items]
        found = trainer.response_log_probs([items[i].group for i in read])
        for i, own in zip(read, found, strict=True):
            sums[i] = own
        return [item.with_targets(reference=own) for item, own in zip(items, sums, strict=True)]

    def _read_places(self, examples: Sequence[Example], trained: Iterable[Item]) -> list[int]:
        """Returns the indices of the examples that the run will train on or be measured on."""
        reached = {id(item.example) for item in trained}
        places = [i for i, example in enumerate(examples) if id(example) in reached]
        for split in ("validation", "test"):
            places += held_out_places(examples, split, self.dpo.eval_prompts)
        return sorted(places)

    def doubts(self, figures: Mapping[str, float]) -> list[str]:
        return pair_doubts(figures)

    def measure(self, trainer: Trainer, items: Sequence[Item]) -> dict[str, float]:
        sums = trainer.response_log_probs([item.group for item in items])
        ratios = [
            now - item.group.targets["reference"] for item, now in zip(items, sums, strict=True)
        ]
        return pair_figures(items, ratios)

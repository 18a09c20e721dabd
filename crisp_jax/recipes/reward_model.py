"""The reward model: a scalar head, trained on pairs with the Bradley–Terry loss."""

import dataclasses
from collections.abc import Mapping, Sequence

from crisp_jax.config.training import RmConfig
from crisp_jax.data.culture import trained_cultures, with_cultures
from crisp_jax.data.examples import Dataset
from crisp_jax.data.grouping import Example
from crisp_jax.data.token_store import TokenStore
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.models.model import Model
from crisp_jax.objectives.microbatch import Loss
from crisp_jax.objectives.preferences import bradley_terry_loss
from crisp_jax.recipes.items import Item
from crisp_jax.recipes.pairs import (
    PAIR_TARGET_RANKS,
    by_head,
    count_scenes,
    in_scenes,
    pair_doubts,
    pair_figures,
    pair_items,
)
from crisp_jax.recipes.start import load_for_training
from crisp_jax.recipes.supervised import Encoded, Supervised
from crisp_jax.rewards.culture_heads import head_of, split_head, with_named_heads
from crisp_jax.rewards.scorer import score_groups
from crisp_jax.training.context import RunContext
from crisp_jax.training.trainer import Trainer
from data_gen.common.cultures import culture_key
from data_gen.common.errors import InputError


@dataclasses.dataclass(frozen=True)
class TrainRewardModel(Supervised):
    rm: RmConfig
    target_ranks = PAIR_TARGET_RANKS

    def loss(self) -> tuple[Loss, dict[str, float]]:
        return bradley_terry_loss, {"margin": self.rm.margin, "centring": self.rm.centring}

    def examples(self, dataset: Dataset) -> list[Example]:
        examples = with_cultures(dataset.comparisons(), self.rm.reads_culture, "rm")
        if not self.rm.culture_heads:
            return examples
        trained = {culture_key(e.culture) for e in examples if e.culture and e.split == "train"}
        if len(trained) < 2:
            raise InputError(
                "rm.culture_heads needs two cultures or more in the train split, which has "
                f"{len(trained)}. Give each row its culture, or leave that key False."
            )
        return examples

    def encode(self, examples: Sequence[Example], start: ModelFolder, store: TokenStore) -> Encoded:
        max_prompt, max_response = self.rm.max_prompt_length, self.rm.max_response_length
        heads = trained_cultures(examples, start) if self.rm.culture_heads else []
        if heads and start.heads and heads != start.heads:
            raise InputError(
                f"{start.name} has heads for other cultures than the data's. Start from its base "
                "model, with the data of both."
            )

        def encode(e: Example) -> EncodedGroup:
            prompt, _ = split_head(e.prompt, heads)
            return start.chat.encode_exchanges(prompt, e.responses, max_prompt, max_response)

        def encode_all(paired: list[Example]) -> list[EncodedGroup]:
            name, limits = "heads" if heads else "rm", (max_prompt, max_response)
            return store(encode, paired, name, start.chat.fingerprint, limits)

        items, counts = pair_items(examples, encode_all)
        items = [item._replace(head=head_of(item.example.culture, heads)) for item in items]
        return Encoded(items, self.rm.notes | ({"heads": heads} if heads else {}), counts)

    def load(self, start: ModelFolder, run: RunContext, encoded: Encoded) -> Model:
        heads = encoded.notes.get("heads", [])
        model = load_for_training(start, self.rm, run, labels=1 + len(heads))
        return with_named_heads(model, heads) if heads and not start.heads else model

    def training_items(self, encoded: Encoded) -> list[Item]:
        training, heads = super().training_items(encoded), encoded.notes.get("heads")
        if not heads:
            return training
        is_joined = self.rm.batch_unit == "prompts"
        parts = in_scenes(training) if is_joined else ([item] for item in training)
        return [by_head(part, 1 + len(heads)) for part in parts]

    def batch_units(self, examples: Sequence[Example]) -> int:
        if self.rm.culture_heads and self.rm.batch_unit == "prompts":
            return count_scenes(examples)
        return super().batch_units(examples)

    def measure(self, trainer: Trainer, items: Sequence[Item]) -> dict[str, float]:
        groups, heads = [item.group.ids for item in items], [item.head for item in items]
        scores = score_groups(trainer.model.decoder, groups, trainer.runtime, heads)
        return pair_figures(items, scores)

    def doubts(self, figures: Mapping[str, float]) -> list[str]:
        return pair_doubts(figures)

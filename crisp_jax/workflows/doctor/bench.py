"""The model and the inputs that the doctor uses. It has Qwen3-0.6B's shape, and random weights."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from crisp_jax.data.grouping import Example
from crisp_jax.data.packing import Packer
from crisp_jax.models.architecture import Architecture
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.decoder import Decoder, Tuning
from crisp_jax.models.families import read_architecture
from crisp_jax.models.io.weights import load_weights
from crisp_jax.models.model import Model
from crisp_jax.models.pack import Pack
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.sampling.automaton import Automaton, TokenRules
from crisp_jax.sampling.rollout import EncodedPrompt, Rollout
from crisp_jax.sampling.sampler import Sampler
from crisp_jax.workflows.planning.estimates import long_tailed
from crisp_jax.workflows.planning.shapes import SHAPES

G = 8
_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 512}
_TINY_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


@dataclasses.dataclass(frozen=True)
class Bench:
    arch: Architecture
    runtime: Runtime
    limit: int  # Of a response. Their mean is an eighth of it, and prompts a fifth to two fifths.

    @classmethod
    def of(cls, runtime: Runtime, *, tiny: bool) -> "Bench":
        shape = SHAPES["Qwen/Qwen3-0.6B"] | (_TINY | _TINY_HEADS if tiny else {})
        return cls(read_architecture(shape), runtime, 64 if tiny else 1024)

    def groups(self, per_shard: int) -> list[EncodedGroup]:
        rng, count = np.random.default_rng(0), per_shard * self.runtime.batch_shards
        lengths = long_tailed(count, G, mean=self.limit // 8, limit=self.limit)

        def ids(length: int) -> list[int]:
            return rng.integers(0, self.arch.vocab_size, length).tolist()

        prompts = rng.integers(self.limit // 5, 2 * self.limit // 5, count)
        return [
            EncodedGroup(ids(P), list(map(ids, own)))
            for P, own in zip(prompts, lengths, strict=True)
        ]

    def packs(self, groups: list[EncodedGroup]) -> list[Pack]:
        packer = Packer((2 * self.limit,), self.runtime)
        return [packer.on_devices(layout.pack) for layout in packer.layouts(groups)]

    def model(self, layers: int = 0) -> Decoder:
        arch = self.arch.cut_to(layers)
        return load_weights(Decoder(arch, tuning=Tuning()), None, self.runtime)

    def sampler(
        self, model: Decoder, groups: list[EncodedGroup]
    ) -> tuple[Sampler, Callable[[], Rollout]]:
        """Returns a sampler, and a function that draws responses as long as the groups' own."""
        no_marker = Automaton.for_marker(np.zeros((1, self.arch.vocab_size), int))
        sampler = Sampler(
            Model(model, self.runtime),
            rules=TokenRules(end_ids=(), separator_ids=(), automaton=no_marker),
            max_prompt_length=self.limit // 2,
            max_tokens=self.limit,
        )
        prompts = [EncodedPrompt(Example("", ""), group.prompt) for group in groups]
        limits = np.array([list(map(len, group.responses)) for group in groups])
        return sampler, functools.partial(sampler.sample, prompts, n=G, limits=limits)

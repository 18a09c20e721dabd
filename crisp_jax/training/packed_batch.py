"""The data of one update, laid out as microbatches."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Array, Float

from crisp_jax.data.packing import (
    Load,
    Packer,
    blank_groups,
    computed_tokens,
    pieces_of,
    real_tokens,
)
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.decoder import Decoder
from crisp_jax.models.flops import pass_flops
from crisp_jax.models.model import Model
from crisp_jax.models.pack import Pack
from crisp_jax.objectives.microbatch import Microbatch
from crisp_jax.parallel.programs import Program
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.sampling.rollout import Rollout
from crisp_jax.statistics.metrics import Mean, Metrics
from crisp_jax.training.groups import BatchShape, Group, lay_out_targets


@dataclasses.dataclass(frozen=True)
class PackedBatch:
    """What `Trainer.pack` returns. It can be trained on more than once.

    Attributes:
        microbatches: their packs and targets stay on the host until they are used.
        groups: the prompts and responses that they hold. Only the lengths count.
        tokens: the real tokens, with each prompt once.
        packer: has the lengths of row that such a batch may use.
        metrics: the share of padding.
        log_prob_flops: what `with_log_probs` has spent.
        programs: in a batch from `Trainer.pack_shapes`, what `with_log_probs` would run.
    """

    microbatches: Sequence[Microbatch]
    groups: Sequence[EncodedGroup]
    tokens: int
    packer: Packer
    metrics: Metrics = dataclasses.field(default_factory=Metrics)
    log_prob_flops: float = 0.0
    programs: Sequence[Program] | None = None

    @classmethod
    def of_groups(cls, groups: Sequence[Group], shape: BatchShape, packer: Packer) -> "PackedBatch":
        ids, units = [group.ids for group in groups], [group.units for group in groups]
        layouts = packer.layouts(ids, units)
        microbatches = [
            Microbatch(one.pack, lay_out_targets(one, groups, shape)) for one in layouts
        ]
        tokens = sum(piece.size for piece in pieces_of(ids, units))
        return cls(microbatches, ids, tokens, packer, _padding(tokens, computed_tokens(layouts)))

    @classmethod
    def of_rollout(cls, rollout: Rollout, packer: Packer) -> "PackedBatch":
        prompts = [list(prompt.ids) for prompt in rollout.prompts]
        groups = blank_groups(prompts, rollout.lengths[: len(prompts)])
        layouts, tokens = packer.layouts(groups), real_tokens(groups)
        microbatches = _rollout_microbatches(rollout, [layout.pack for layout in layouts])
        return cls(microbatches, groups, tokens, packer, _padding(tokens, computed_tokens(layouts)))

    @classmethod
    def of_shapes(cls, like: Rollout | BatchShape, packer: Packer) -> "PackedBatch":
        """Returns a batch with an abstract microbatch for each length of row, longest first."""
        packs, runtime = list(packer.abstract_packs()), packer.runtime
        if isinstance(like, Rollout):
            return cls(_rollout_microbatches(like, packs), [], 0, packer, programs=[])
        microbatches = []
        for pack in packs:
            empty = like.empty_targets(pack.ids.shape)
            targets = {
                name: runtime.abstract(x.dtype, x.shape, "batch") for name, x in empty.items()
            }
            microbatches.append(Microbatch(pack, targets))
        return cls(microbatches, [], 0, packer, programs=[])

    def on_devices(self) -> Iterator[Microbatch]:
        """Yields each microbatch with its rows on their shards."""
        for batch in self.microbatches:
            pack, targets = jax.tree.map(self._placed, (batch.pack, batch.targets))
            yield dataclasses.replace(batch, pack=pack, targets=targets)

    def with_log_probs(self, **models: Model) -> "PackedBatch":
        """Returns the batch with each model's log-probabilities as a target of that name.

        Args:
            **models: such as `reference=`, or `old=` for the policy before its first update.
        """
        runtime, microbatches, programs = self.packer.runtime, [], []
        for batch in self.on_devices():
            bare, targets = dataclasses.replace(batch, targets={}), dict(batch.targets)
            for name, model in models.items():
                if self.programs is None:
                    targets[name] = _log_probs(model.decoder, bare, runtime)
                else:
                    targets[name] = runtime.abstract("float32", batch.pack.ids.shape, "batch")
                    programs.append(Program(_log_probs, (model.decoder, bare, runtime), {}))
            microbatches.append(dataclasses.replace(batch, targets=targets))
        flops = sum(pass_flops(model.decoder, self.groups) for model in models.values())
        return dataclasses.replace(
            self,
            microbatches=microbatches,
            log_prob_flops=self.log_prob_flops + flops,
            programs=None if self.programs is None else [*self.programs, *programs],
        )

    def _placed(self, rows: Array | np.ndarray) -> Array:
        return self.packer.on_devices(rows) if isinstance(rows, np.ndarray) else rows


def load_of(rollout: Rollout) -> Load:
    """Returns the most that a rollout of this shape can hold."""
    B, G, R = rollout.completions.sampled.shape
    return Load.of(groups=B, prompt=rollout.max_prompt_length, responses=G, length=R)


def _padding(real: int, computed: int) -> Metrics:
    """A prompt that is computed again, in another row, counts as padding."""
    return Metrics({"padding_share": Mean(computed - real, computed)})


def _rollout_microbatches(rollout: Rollout, packs: Sequence[Pack]) -> list[Microbatch]:
    params, allowed = rollout.params, rollout.allowed()
    return [
        Microbatch(
            pack,
            completions=rollout.completions,
            allowed=allowed,
            temperature=params.temperature or 1.0,  # Greedy tokens have the plain log-probability.
            top_k=params.top_k if params.temperature else 0,
            top_p=params.top_p if params.temperature else 1.0,
            suppressed_ids=rollout.suppressed_ids,
        )
        for pack in packs
    ]


@jax.jit(static_argnums=2)
def _log_probs(decoder: Decoder, batch: Microbatch, runtime: Runtime) -> Float[Array, "N T"]:
    log_probs = batch.with_response_ids().log_probs(Model(decoder, runtime))
    return runtime.constrain(log_probs, "batch")

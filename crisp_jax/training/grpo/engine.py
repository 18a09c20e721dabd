"""GRPO's three compiled parts, sized for a config and a mesh, for a run and for a plan alike."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
from jaxtyping import Array, ArrayLike, Int
from ml_collections import ConfigDict

from crisp_jax.data.packing import Load, Packer
from crisp_jax.models.decoder import Decoder, Weights, with_weights
from crisp_jax.models.memory import row_tokens
from crisp_jax.objectives.grpo import LossOptions
from crisp_jax.parallel.programs import Program, bytes_per_chip
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.rewards.calibration import Sigmoid
from crisp_jax.sampling.rollout import Rollout, SamplingOptions
from crisp_jax.sampling.sampler import Sampler
from crisp_jax.training.grpo.learning import Learning, PolicyLoss
from crisp_jax.training.grpo.scoring import Judge, RewardOptions, Scoring
from crisp_jax.training.update import Schedule, TrainState, UpdateOptions, Updater, options_from
from data_gen.errors import InputError

_TEMPLATE_ROOM = 8  # For a scorer's end marker, and a first word that splits in more tokens.
_STALE_IMPORTANCE_CAP = 2.0


class Knobs(NamedTuple):
    """Traced settings: a sweep over these compiles once."""

    ngs_weight: ArrayLike
    kl_weight: ArrayLike
    sigmoid: Sigmoid
    schedule: Schedule


def check_minibatches(grpo: ConfigDict) -> None:
    size, whole = grpo.minibatch_size, grpo.batch_size
    if 0 < size < whole and whole % size:
        nearest = min(
            (n for n in range(1, whole + 1) if whole % n == 0), key=lambda n: abs(n - size)
        )
        raise InputError(
            f"grpo.minibatch_size is {size}, but must divide grpo.batch_size = {whole}. "
            f"Try --config.grpo.minibatch_size={nearest}"
        )


def longest_replies(policy: ConfigDict, limits: Sequence[int]) -> list[int]:
    """Of an answer and of a rationale, for judges that read at most `limits`."""
    sections = policy.max_response_length, policy.rationale_budget or policy.max_response_length
    return [min(n + _TEMPLATE_ROOM, limit) for n, limit in zip(sections, limits, strict=False)]


class Engine:
    """Works on ids alone. Its arrays may all be abstract, to list its programs with.

    Args:
        grpo: that block of the config.
        sampling: the options, of which the group's size and the length limit shape everything.
        runtime: of all the models.
        state: holds the policy's trained weights.
        model: holds its frozen ones.
        reference: see `Learning`. None for no KL penalty.
        judges: the reward model, then NGS if there is one.
        automaton: `Format.marker_automaton`, on the devices.
        longest_prompt: of the policy.
        knobs: on the devices.
    """

    def __init__(
        self,
        grpo: ConfigDict,
        sampling: SamplingOptions,
        runtime: Runtime,
        *,
        state: TrainState,
        model: Decoder,
        reference: Weights | None,
        judges: Sequence[Judge],
        automaton: Int[Array, "states V"],
        longest_prompt: int,
        knobs: Knobs,
    ) -> None:
        check_minibatches(grpo)
        B, G, R = grpo.batch_size, sampling.group_size, sampling.max_tokens
        self.model, self._rollout = model, Rollout.of(runtime.abstract, B, G, R)
        policy, kept = with_weights(model, state.params), [judge[:2] for judge in judges]
        self.resident = bytes_per_chip((state, model, reference, kept, automaton, self._rollout))
        ngs_weight, kl_weight, sigmoid, schedule = knobs

        self.sampler = Sampler(
            policy,
            automaton,
            sampling,
            runtime,
            groups=2 * B if grpo.max_staleness else B,
            longest_prompt=longest_prompt,
            resident=self.resident,
            at_once=grpo.rollout_micro_batch_size,
        )

        def packer(model: Decoder, load: Load, at_once: int, backward: bool = False) -> Packer:
            fits = row_tokens(model, self.resident, runtime, backward=backward)
            return Packer.for_load(load, fits, runtime, at_once=at_once)

        packers = [
            packer(
                j.model,
                Load.of(B, j.longest_prompt, G, j.longest_reply),
                grpo.score_micro_batch_size,
            )
            for j in judges
        ]
        options = options_from(RewardOptions, grpo)
        self.scoring = Scoring(judges, packers, automaton, sigmoid, ngs_weight, options, runtime)

        cap = grpo.importance_cap or (_STALE_IMPORTANCE_CAP if grpo.max_staleness else 0.0)
        loss = PolicyLoss(options_from(LossOptions, grpo, importance_cap=cap), sampling.temperature)
        minibatch = min(grpo.minibatch_size or B, B)
        self.learning = Learning(
            Updater(model, loss, schedule, options_from(UpdateOptions, grpo), runtime),
            loss,
            packer(policy, Load.of(minibatch, longest_prompt, G, R), grpo.micro_batch_size, True),
            reference,
            kl_weight,
            minibatches=B // minibatch,
            passes=grpo.updates_per_rollout,
        )

    def programs(self, state: TrainState) -> dict[str, Iterator[Program]]:
        return {
            "rollout": self.sampler.programs(with_weights(self.model, state.params)),
            "reward": self.scoring.programs(self._rollout),
            "update": self.learning.programs(state, self._rollout),
        }


def sampling_options(
    grpo: ConfigDict,
    policy: ConfigDict,
    *,
    end_ids: tuple[int, ...],
    separator_ids: tuple[int, ...],
) -> SamplingOptions:
    return options_from(
        SamplingOptions,
        grpo,
        max_tokens=policy.max_response_length,
        end_ids=end_ids,
        rationale_budget=policy.rationale_budget,
        separator_ids=separator_ids,
    )


@jax.jit(static_argnums=2)
def group_keys(key: Array, places: Int[Array, " B"], runtime: Runtime) -> Array:
    """A group's key depends on the seed and its place in the data, and on nothing else."""
    return runtime.constrain(jax.vmap(jax.random.fold_in, (None, 0))(key, places))

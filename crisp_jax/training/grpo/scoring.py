"""From a rollout to advantages: split, score, calibrate and mix, all on the devices."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from crisp_jax.data.packing import Packer, blank_groups
from crisp_jax.data.tokens import Tokens
from crisp_jax.models.decoder import Decoder
from crisp_jax.models.flops import pass_flops
from crisp_jax.models.pack import Pack
from crisp_jax.objectives.advantages import group_advantages
from crisp_jax.objectives.mean import Mean
from crisp_jax.parallel.programs import Program
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.rewards.calibration import Sigmoid, calibrate
from crisp_jax.rewards.json_fields import FieldTables, find_fields
from crisp_jax.rewards.mixing import mix, penalise_invalid
from crisp_jax.rewards.scorer import pack_scores
from crisp_jax.rewards.split import IdMap, as_reply, find_sections
from crisp_jax.sampling.automaton import Automaton
from crisp_jax.sampling.rollout import Rollout
from crisp_jax.training.tally import Tally


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardOptions:
    convex_mix: bool = False
    invalid_margin: float = 0.05
    invalid_penalty: float = 0.0
    signal_threshold: float = 1e-4
    divide_by_std: bool = True


class Judge(NamedTuple):
    """The reward model, which reads answers, or NGS, which reads rationales."""

    model: Decoder
    ids: IdMap | None  # None on the host path.
    longest_prompt: int
    longest_reply: int


class Replies(NamedTuple):
    """A rollout as each judge reads it. An invalid response is empty, so it is never scored."""

    sections: list[Tokens]
    valid: Bool[Array, "B G"]


class Rewards(NamedTuple):
    """Only the advantages mean anything for an invalid response."""

    score: Float[Array, "B G"]
    culture: Float[Array, "B G"]
    grounded: Float[Array, "B G"]
    total: Float[Array, "B G"]
    valid: Bool[Array, "B G"]
    advantages: Float[Array, "B G"]


@dataclasses.dataclass(frozen=True)
class Scoring:
    """Its judges are the reward model and then NGS, as far as it has those."""

    judges: Sequence[Judge]
    packers: Sequence[Packer]
    automaton: Automaton
    fields: FieldTables | None  # For JSON.
    sigmoid: Sigmoid
    ngs_weight: ArrayLike
    options: RewardOptions
    runtime: Runtime

    @property
    def on_device(self) -> bool:
        """Whether it can split a rollout itself."""
        return bool(self.judges) and self.judges[0].ids is not None

    def split(self, rollout: Rollout) -> Replies:
        program = self._split_program(rollout)
        return program.fn(*program.args, **program.static)

    def __call__(
        self,
        prompts: Sequence[Sequence[list[int]]],
        replies: Replies,
        tally: Tally,
        extra: Mapping[str, Float[Array, "B G"]] | None = None,
    ) -> Rewards:
        """`prompts` holds the batch's prompts for each judge, and `extra` further terms by name."""
        scores = []
        for judge, packer, own, section in zip(
            self.judges, self.packers, prompts, replies.sections, strict=True
        ):
            groups = blank_groups(own, jax.device_get(section.length))
            found = self.runtime.zeros_like(self.runtime.abstract("float32", section.length.shape))
            for pack, _ in packer.layouts(groups):
                found = _score(
                    found, judge.model, packer.on_devices(pack), section.ids, self.runtime
                )
            scores.append(found)
            tally.count(flops=pass_flops(judge.model, groups))
        rewards, means = _rewards(
            scores,
            replies.valid,
            extra or {},
            self.sigmoid,
            self.ngs_weight,
            self.options,
            self.runtime,
        )
        tally.add(means)
        return rewards

    def programs(self, rollout: Rollout) -> Iterator[Program]:
        """Those with several shapes, and the split. The rest are compiled in any first step."""
        shape, abstract = rollout.ended.shape, self.runtime.abstract
        if self.on_device:
            yield self._split_program(rollout)
        for judge, packer in zip(self.judges, self.packers, strict=True):
            found = abstract("float32", shape)
            ids = abstract("int32", (*shape, judge.longest_reply))
            for pack in packer.abstract_packs():
                yield Program(_score, (found, judge.model, pack, ids, self.runtime), {})

    def _split_program(self, rollout: Rollout) -> Program:
        maps, widths = [j.ids for j in self.judges], tuple(j.longest_reply for j in self.judges)
        return Program(
            _split, (rollout, self.automaton, self.fields, maps, widths, self.runtime), {}
        )


@jax.jit(static_argnums=(4, 5))
def _split(
    rollout: Rollout,
    automaton: Automaton,
    fields: FieldTables | None,
    maps: list[IdMap],
    widths: tuple[int, ...],
    runtime: Runtime,
) -> Replies:
    rollout = jax.tree.map(lambda x: runtime.constrain(x, "batch"), rollout)
    found = find_fields(rollout, automaton, fields) if fields else find_sections(rollout, automaton)
    valid = found.is_well_formed & (found.answer & maps[0].visible[found.ids]).any(-1)
    judges = enumerate(zip(maps, widths, strict=True))
    read = [as_reply(found, *own, is_ngs=number > 0) for number, own in judges]
    sections = [Tokens(ids, length * valid) for ids, length in read]
    return jax.tree.map(runtime.constrain, Replies(sections, valid))


@jax.jit(static_argnums=4)
def _score(
    found: Float[Array, "B G"],
    model: Decoder,
    pack: Pack,
    ids: Int[Array, "B G R"],
    runtime: Runtime,
) -> Float[Array, "B G"]:
    return runtime.constrain(pack.write(found, pack_scores(model, pack.filled(ids), runtime)))


@jax.jit(static_argnums=(5, 6))
def _rewards(
    scores: list[Float[Array, "B G"]],
    valid: Bool[Array, "B G"],
    extra: Mapping[str, Float[Array, "B G"]],
    sigmoid: Sigmoid,
    ngs_weight: ArrayLike,
    options: RewardOptions,
    runtime: Runtime,
) -> tuple[Rewards, dict[str, Mean]]:
    score, grounded, *_ = *scores, jnp.zeros(valid.shape), jnp.zeros(valid.shape)
    culture = calibrate(score, sigmoid) if scores else score
    total = mix(culture, grounded, ngs_weight, convex=options.convex_mix) + sum(extra.values())
    valid &= jnp.isfinite(total)
    advantages = group_advantages(
        penalise_invalid(
            total, valid, margin=options.invalid_margin, penalty=options.invalid_penalty
        ),
        threshold=options.signal_threshold,
        divide_by_std=options.divide_by_std,
    )

    parts = {"reward": total} | {f"reward/{name}": term for name, term in extra.items()}
    parts |= {"reward/culture": culture, "reward/score": score} if scores else {}
    parts |= {"reward/grounded": grounded} if scores[1:] else {}
    means = {name: Mean.of(values, valid) for name, values in parts.items()}
    for name, values in parts.items():
        means[f"{name}/spread"] = Mean.of(values.std(-1, where=valid), valid.sum(-1) > 1)
    means |= {
        "saturated_share": Mean.of(sigmoid.enabled & (abs(culture - 0.5) > 0.49), valid),
        "invalid_share": Mean((~valid).sum(), valid.size),
        "no_signal_share": Mean((advantages == 0).all(-1).sum(), len(valid)),
    }
    rewards = Rewards(score, culture, grounded, total, valid, advantages)
    return jax.tree.map(runtime.constrain, rewards), means

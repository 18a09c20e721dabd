"""A config's real training steps, built for a mesh from abstract arrays at their largest."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from crisp_configs.paper import SHAPES
from crisp_jax.data import planted
from crisp_jax.data.examples import Example
from crisp_jax.data.packing import blank_groups
from crisp_jax.models.architecture import Architecture
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.decoder import Decoder, Tuning, split_trained, with_weights
from crisp_jax.models.flops import pass_flops
from crisp_jax.models.folder import ModelFolder
from crisp_jax.models.memory import gradient_bytes, pass_bytes
from crisp_jax.models.weights import shard_abstract
from crisp_jax.parallel.chips import Topology
from crisp_jax.parallel.programs import Program, bytes_per_chip
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.planning import estimates
from crisp_jax.planning.estimates import Cost
from crisp_jax.rewards.calibration import Sigmoid
from crisp_jax.rewards.split import IdMap
from crisp_jax.training.bradley_terry import BradleyTerry
from crisp_jax.training.dpo import DPO
from crisp_jax.training.grpo.engine import Engine, Knobs, longest_replies, sampling_options
from crisp_jax.training.grpo.scoring import Judge
from crisp_jax.training.ngs import grounding_objective
from crisp_jax.training.sft import sft_objective
from crisp_jax.training.supervised_step import Item, SupervisedStep
from crisp_jax.training.update import (
    Schedule,
    TrainState,
    UpdateOptions,
    Updater,
    abstract_state,
    options_from,
)

_MOST_REPLIES = 16  # In one example of NGS or SFT.


class Part(NamedTuple):
    """A trainer's step, or a part of GRPO's. Bytes are those of one chip."""

    name: str
    resident_bytes: int  # All that its stage keeps, whether or not it reads that.
    held_bytes: float  # Between its programs: gradients, or the sampler's weights and cache.
    scratch_bytes: float  # Within one, by our estimate.
    cost: Cost
    programs: Iterable[Program]

    def largest_programs(self) -> list[Program]:
        """The first of each function for each model."""
        found: dict[Any, Program] = {}
        for program in self.programs:
            found.setdefault((program.name, jax.tree.structure(program.args)), program)
        return list(found.values())


def parts_of(
    config: ConfigDict, runtime: Runtime, target: Topology, mean_length: int = 0
) -> Iterator[Part]:
    """Time is for long-tailed responses of `mean_length`; at 0, all are at their limit."""
    for name in ("rm", "ngs", "sft", "dpo"):
        if name in config.stages:
            yield _supervised(config, name, runtime, target, mean_length)
    if "grpo" in config.stages:
        yield from _grpo(config, runtime, target, mean_length)


def _model(name: str, labels: int, runtime: Runtime, tuning: Tuning | None = None) -> Decoder:
    known = planted.MODEL_SHAPE if name == planted.NAME else SHAPES.get(name)
    arch = Architecture.from_config(known) if known else ModelFolder(name).arch
    return shard_abstract(Decoder(arch, labels=labels, tuning=tuning, dtype=runtime.dtype), runtime)


def _training(whole: Decoder, runtime: Runtime) -> tuple[TrainState, Decoder, Schedule]:
    params, frozen = split_trained(whole)
    schedule = Schedule(runtime.abstract("float32"), runtime.abstract("int32"))
    return abstract_state(params, runtime), frozen, schedule


def _groups(prompt: int, lengths: np.ndarray) -> list[EncodedGroup]:
    return blank_groups([[0] * prompt] * len(lengths), lengths)


def _supervised(
    config: ConfigDict, name: str, runtime: Runtime, target: Topology, mean_length: int
) -> Part:
    section = config[name]
    text = section if name in ("rm", "ngs") else config.policy
    B, G = section.batch_size, 2 * config.data.max_pairs if name in ("rm", "dpo") else _MOST_REPLIES
    each, pairs = np.zeros(G), np.kron(np.eye(G // 2), [[0, 1], [0, 0]])
    cases: dict[str, tuple[int, Any, dict[str, Any]]] = {
        "rm": (1, options_from(BradleyTerry, config.rm), {"pairs": pairs, "gap": pairs}),
        "ngs": (2, grounding_objective, {"grounded": each}),
        "sft": (0, sft_objective, {}),
        "dpo": (0, DPO(config.dpo.beta), {"pairs": pairs, "gap": pairs, "reference": each}),
    }
    labels, objective, targets = cases[name]
    model = _model(text.model, labels, runtime, options_from(Tuning, section))
    state, frozen, schedule = _training(model, runtime)
    updater = Updater(frozen, objective, schedule, options_from(UpdateOptions, section), runtime)
    longest, groups = (
        _groups(
            text.max_prompt_length,
            estimates.long_tailed(B, G, mean=mean, limit=text.max_response_length),
        )
        for mean in (0, mean_length)
    )
    items = [Item(Example("", "", "train"), group, targets) for group in longest]
    step = SupervisedStep(updater, state, items, B, section.micro_batch_size)
    flops, units = pass_flops(model, groups, backward=True), [item.units for item in items]
    return Part(
        name,
        bytes_per_chip((state, frozen)),
        gradient_bytes(model),
        pass_bytes(model, step.packer.lengths[0], runtime, backward=True),
        estimates.packed(flops, groups, step.packer, target, units),
        step.programs(state),
    )


def _engine(config: ConfigDict, runtime: Runtime) -> tuple[Engine, TrainState]:
    grpo, policy, abstract = config.grpo, config.policy, runtime.abstract
    whole = _model(policy.model, 0, runtime, options_from(Tuning, grpo))
    state, frozen, schedule = _training(whole, runtime)
    V, number = whole.arch.vocab_size, abstract("float32")
    edge = abstract("int32", (V, 4))
    ids = IdMap(
        abstract("int32", (V,)), abstract("bool", (V,)), edge, edge, abstract("int32", (2,))
    )
    scorers = [(grpo.reward_model, 1, config.rm)]
    if grpo.ngs_weight or grpo.ngs_model or "ngs" in config.stages:
        scorers.append((grpo.ngs_model, 2, config.ngs))
    replies = longest_replies(policy, [own.max_response_length for _, _, own in scorers])
    judges = [
        Judge(_model(name or own.model, labels, runtime), ids, own.max_prompt_length, reply)
        for (name, labels, own), reply in zip(scorers, replies, strict=True)
    ]
    trained: Any = {name: weight for name, weight in state.params.items() if ".lora_" not in name}
    reference = {name: weight.update(dtype=runtime.dtype) for name, weight in trained.items()}
    engine = Engine(
        grpo,
        sampling_options(grpo, policy, end_ids=(0, 1), separator_ids=(2, 3, 4)),
        runtime,
        state=state,
        model=frozen,
        reference=reference if grpo.kl_weight else None,
        judges=judges,
        automaton=abstract("int32", (len("</think>") + 1, V)),
        longest_prompt=policy.max_prompt_length,
        knobs=Knobs(number, number, Sigmoid(number, number, abstract("bool")), schedule),
    )
    return engine, state


def _grpo(config: ConfigDict, runtime: Runtime, target: Topology, mean_length: int) -> list[Part]:
    grpo, (engine, state) = config.grpo, _engine(config, runtime)
    sampler, scoring, learning = engine.sampler, engine.scoring, engine.learning
    policy, limit = with_weights(engine.model, state.params), config.policy.max_response_length
    lengths = estimates.long_tailed(grpo.batch_size, grpo.group_size, mean=mean_length, limit=limit)
    groups = _groups(config.policy.max_prompt_length, lengths)

    scored, scratch = [], []
    for judge, packer in zip(scoring.judges, scoring.packers, strict=True):
        # Each judge reads its own section: taken as an equal share of the response.
        own = _groups(
            judge.longest_prompt,
            np.minimum(-(-lengths // len(scoring.judges)), judge.longest_reply),
        )
        scored.append(estimates.packed(pass_flops(judge.model, own), own, packer, target))
        scratch.append(pass_bytes(judge.model, packer.lengths[0], runtime))

    forward = bool(grpo.kl_weight) + (learning.passes * learning.minibatches > 1)
    flops = forward * pass_flops(policy, groups) + learning.passes * pass_flops(
        policy, groups, backward=True
    )
    needs = {
        "rollout": (
            sampler.held_bytes,
            sampler.scratch_bytes,
            estimates.rollout(policy, groups, sampler, grpo.max_staleness, target),
        ),
        "reward": (0, max(scratch), functools.reduce(Cost.plus, scored)),
        "update": (
            gradient_bytes(policy),
            pass_bytes(policy, learning.packer.lengths[0], runtime, backward=True),
            estimates.packed(flops, groups[:: learning.minibatches], learning.packer, target),
        ),
    }
    programs = engine.programs(state)
    return [Part(f"grpo {name}", engine.resident, *needs[name], programs[name]) for name in needs]

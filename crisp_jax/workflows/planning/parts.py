"""A config's training steps, built as a run builds them, but from shapes and the longest inputs."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from crisp_jax.config.rewards import Term
from crisp_jax.config.training import GrpoConfig, ModelConfig, PolicyConfig
from crisp_jax.data import planted
from crisp_jax.data.grouping import Example
from crisp_jax.data.packing import blank_groups
from crisp_jax.models.architecture import Architecture
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.decoder import Decoder, Tuning
from crisp_jax.models.families import read_architecture
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.models.io.sources import locate
from crisp_jax.models.io.weights import shard_abstract
from crisp_jax.models.memory import gradient_bytes, pass_bytes
from crisp_jax.models.model import Model
from crisp_jax.parallel.chips import Topology
from crisp_jax.parallel.programs import Program, bytes_per_chip
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.recipes.grpo.cohort import Cohort
from crisp_jax.recipes.grpo.distillation import Teaching, longest_teacher_prompt
from crisp_jax.recipes.grpo.recipe import TrainGrpo
from crisp_jax.recipes.grpo.rewards import RewardMix
from crisp_jax.recipes.grpo.schedule import Schedule
from crisp_jax.recipes.grpo.step import GrpoStep
from crisp_jax.recipes.start import tuning_of
from crisp_jax.recipes.supervised import Supervised
from crisp_jax.rewards.inputs import IdInputs, longest_reply
from crisp_jax.rewards.scorer import Scorer
from crisp_jax.sampling.rollout import EncodedPrompt
from crisp_jax.training.groups import BatchShape, Group
from crisp_jax.training.optimizers import make_trainer
from crisp_jax.training.trainer import Trainer
from crisp_jax.workflows.planning import estimates
from crisp_jax.workflows.planning.estimates import Cost
from crisp_jax.workflows.planning.shapes import SHAPES
from crisp_jax.workflows.planning.tables import token_rules, translation
from crisp_jax.workflows.settings import Settings

_MOST_REPLIES = 16  # In one example of NGS or SFT.


class Part(NamedTuple):
    """A supervised step, or one of the three parts of GRPO's. Bytes are those of one chip.

    Attributes:
        resident_bytes: all that its stage keeps between steps, whether or not this part reads it.
        held_bytes: what it keeps between its programs: gradients, or the sampler's memory.
        scratch_bytes: what it needs within one program, by our estimate.
        sizes: the tokens of its longest row; or its slots, and the responses that fall to them.
        held_out_seconds: its time for one batch of held-out prompts.
        trained_bytes: the trained weights and the optimiser's state, which a checkpoint holds.
        model_bytes: the whole size of the model that its stage saves.
    """

    name: str
    resident_bytes: int
    held_bytes: float
    scratch_bytes: float
    cost: Cost
    programs: Iterable[Program]
    sizes: Mapping[str, int]
    held_out_seconds: float = 0.0
    trained_bytes: int = 0
    model_bytes: int = 0

    @property
    def estimated_bytes(self) -> float:
        return self.resident_bytes + self.held_bytes + self.scratch_bytes

    def largest_programs(self) -> list[Program]:
        """Returns the first program of each function and model, which is its largest."""
        found: dict[Any, Program] = {}
        for program in self.programs:
            found.setdefault((program.name, jax.tree.structure(program.args)), program)
        return list(found.values())


def parts_of(
    settings: Settings,
    runtime: Runtime,
    target: Topology,
    mean_length: int | None = 0,
    others: Sequence[GrpoConfig] = (),
) -> Iterator[Part]:
    """Yields the parts of every stage that trains.

    Their time is for long-tailed responses of `mean_length`. At 0, all are at their limit, and
    at None the mean is a third of it. `others` are the runs that GRPO trains together with, and
    the time of sampling is then this run's share.
    """
    runtime = dataclasses.replace(runtime, planning=True)
    for stage in settings.stages:
        if not stage.trains:
            continue
        recipe, name = settings.recipe(stage), settings.names[stage.trains.base]
        if isinstance(recipe, Supervised):
            model = abstract_model(name, stage.trains.labels, runtime, tuning_of(recipe.config))
            limits = settings.blocks[stage.trains.base]
            assert isinstance(limits, ModelConfig)
            max_pairs = settings.shared.data.max_pairs
            yield _supervised(recipe, model, limits, max_pairs, target, mean_length)
        elif isinstance(recipe, TrainGrpo):
            model = abstract_model(name, 0, runtime, tuning_of(recipe.grpo))
            yield from _grpo(settings, recipe, model, target, mean_length, others)


def hub_models(settings: Settings, runtime: Runtime) -> dict[str, Decoder]:
    """Returns the models that each host would download, by name."""
    names = [settings.names[stage.trains.base] for stage in settings.stages if stage.trains]
    for recipe in map(settings.recipe, settings.stages):
        if isinstance(recipe, TrainGrpo):
            names += [_scorer_name(recipe.grpo, term) or "" for term in recipe.grpo.terms]
            names += [recipe.grpo.teacher] if recipe.grpo.distill_weight else []
    wanted = (name for name in names if name and name != planted.NAME and not locate(name))
    return {name: abstract_model(name, 0, runtime).decoder for name in wanted}


def _scorer_name(grpo: GrpoConfig, term: Term) -> str | None:
    """Returns "" for a scorer that this run trains, and None for a term that has no scorer."""
    return {"rm": grpo.reward_model, "ngs": grpo.ngs_model, "model": term.source}.get(term.kind)


def abstract_model(
    name: str, labels: int, runtime: Runtime, tuning: Tuning | None = None, layers: int = 0
) -> Model:
    known = planted.MODEL_SHAPE if name == planted.NAME else SHAPES.get(name)
    arch = _architecture(json.dumps(known)) if known else ModelFolder(name).arch
    decoder = Decoder(arch.cut_to(layers), labels=labels, tuning=tuning, dtype=runtime.dtype)
    return Model(shard_abstract(decoder, runtime), runtime)


@functools.cache
def _architecture(config: str) -> Architecture:
    return read_architecture(json.loads(config))


def _groups(prompt: int, lengths: np.ndarray) -> list[EncodedGroup]:
    return blank_groups([[0] * prompt] * len(lengths), lengths)


def _supervised(
    recipe: Supervised,
    model: Model,
    limits: ModelConfig,
    max_pairs: int,
    target: Topology,
    mean_length: int | None,
) -> Part:
    config, has_pairs = recipe.config, "pairs" in recipe.target_ranks
    B, P, R = config.batch_size, limits.max_prompt_length, limits.max_response_length
    G = 2 * max_pairs if has_pairs else _MOST_REPLIES
    if config.batch_unit == "rows":
        G = 2 if has_pairs else 1
    by_rank = {1: np.zeros(G), 2: np.kron(np.eye(G // 2), [[0, 1], [0, 0]])}
    targets = {name: by_rank[rank] for name, rank in recipe.target_ranks.items()}
    longest = Group([0] * P, [[0] * R] * G, targets)
    trainer, (loss, arguments) = make_trainer(model, config), recipe.loss()
    shapes = trainer.pack_shapes(BatchShape.of([longest] * B, B))
    groups = _groups(P, estimates.long_tailed(B, G, mean=mean_length, limit=R))
    cost = functools.partial(
        estimates.packed, model.decoder, groups, shapes.packer, target, units=[longest.units] * B
    )
    return Part(
        name=recipe.stage.name,
        resident_bytes=trainer.resident_bytes,
        held_bytes=gradient_bytes(model.decoder),
        scratch_bytes=pass_bytes(
            model.decoder, shapes.packer.lengths[0], model.runtime, backward=True
        ),
        cost=cost(backward=True).plus(cost().times(bool(config.balance_weight))),
        programs=trainer.programs(loss, shapes, **arguments),
        sizes={"row_tokens": shapes.packer.lengths[0]},
        held_out_seconds=cost().total,
        **_saved_bytes(trainer),
    )


def _saved_bytes(trainer: Trainer) -> dict[str, int]:
    weights = sum(math.prod(x.shape) for x in jax.tree.leaves(trainer.model.decoder))
    state = bytes_per_chip((trainer.params, trainer.opt_state))
    return {"trained_bytes": state, "model_bytes": 4 * weights}


def _scorers(
    settings: Settings, recipe: TrainGrpo, policy_model: Model
) -> dict[str, tuple[Scorer, IdInputs]]:
    """Returns each scorer with its inputs, by its term's name."""
    config, policy, runtime = settings.config, recipe.policy, policy_model.runtime
    is_json, scorers = policy.format == "json", {}
    for term in recipe.grpo.terms:
        is_ngs, name = term.kind == "ngs", _scorer_name(recipe.grpo, term)
        if name is None or (is_ngs and not (term.first or name or "ngs" in config.stages)):
            continue
        block = config.ngs if is_ngs else config.rm
        reads_answer = is_ngs and config.ngs.reads_answer is not False
        labels, layers = 2 if is_ngs else 1, 0 if name else block.layers
        model = abstract_model(name or block.model, labels, runtime, layers=layers)
        model = model.in_int8() if "scorers" in recipe.grpo.int8 else model
        reply = longest_reply(
            policy.max_response_length,
            policy.rationale_budget,
            is_ngs=is_ngs,
            reads_answer=reads_answer,
            is_json=is_json,
        )
        V = policy_model.decoder.arch.vocab_size
        inputs = IdInputs(
            tables=runtime.replicate(translation(V, is_json=is_json, reads_answer=reads_answer)),
            longest_prompt=max(block.max_prompt_length, policy.max_prompt_length),
            longest_reply=min(reply, model.decoder.arch.context),
        )
        scorers[term.name] = Scorer(model, inputs=inputs), inputs
    return scorers


def _grpo(
    settings: Settings,
    recipe: TrainGrpo,
    model: Model,
    target: Topology,
    mean_length: int | None,
    others: Sequence[GrpoConfig],
) -> Iterator[Part]:
    grpo, policy, decoder, runtime = recipe.grpo, recipe.policy, model.decoder, model.runtime
    scorers = _scorers(settings, recipe, model)
    reward = RewardMix(grpo, {name: own for name, (own, _) in scorers.items()})
    step = _grpo_step(grpo, policy, model, reward, Cohort([grpo, *others]))
    lengths = estimates.long_tailed(
        grpo.batch_size, grpo.group_size, mean=mean_length, limit=policy.max_response_length
    )
    groups, programs = _groups(policy.max_prompt_length, lengths), step.programs()

    def part(name: str, *, held: float, scratch: float, cost: Cost, **more: Any) -> Part:
        full_name = f"{recipe.stage.name} {name}"
        return Part(full_name, step.resident_bytes, held, scratch, cost, programs[name], **more)

    sampler = step.sampler
    cost = functools.partial(_sampling_cost, step, policy, target, mean_length)
    yield part(
        "rollout",
        held=sampler.held_bytes,
        scratch=sampler.scratch_bytes,
        cost=cost(max_staleness=grpo.max_staleness),
        sizes={"slots": sampler.sizes.slots, "responses": sampler.sizes.share},
        held_out_seconds=cost().total,
    )

    costs, scratch = [], []
    for scorer, inputs in scorers.values():
        # Each scorer reads its own section, which is taken to be an equal share of the response.
        share = np.minimum(-(-lengths // len(scorers)), inputs.longest_reply)
        read, packer = _groups(inputs.longest_prompt, share), scorer.packer(step.shapes())
        costs.append(estimates.packed(scorer.model.decoder, read, packer, target))
        scratch.append(pass_bytes(scorer.model.decoder, packer.lengths[0], runtime))
    if scorers:
        both = functools.reduce(Cost.plus, costs)
        yield part(
            "reward", held=0, scratch=max(scratch), cost=both, sizes={}, held_out_seconds=both.total
        )

    minibatch = groups[:: step.update.minibatches]
    packer = step.trainer.pack_shapes(step.shapes(len(minibatch))).packer
    passes = [
        estimates.packed(fixed.decoder, minibatch, packer, target)
        for fixed in step.update.fixed_models().values()
    ]
    scratch = [pass_bytes(decoder, packer.lengths[0], runtime, backward=True)]
    if teacher := step.update.teacher:
        own, shown = teacher.model.decoder, _groups(teacher.max_prompt_length, lengths)
        own_packer = teacher.packer(step.shapes(len(minibatch)))
        passes.append(estimates.packed(own, shown[:: step.update.minibatches], own_packer, target))
        scratch.append(pass_bytes(own, own_packer.lengths[0], runtime))
    trained = estimates.packed(decoder, minibatch, packer, target, backward=True)
    if grpo.balance_weight:  # It first counts the experts' tokens.
        trained = trained.plus(estimates.packed(decoder, minibatch, packer, target))
    passes.append(trained.times(grpo.updates_per_rollout))
    yield part(
        "update",
        held=gradient_bytes(decoder),
        scratch=max(scratch),
        cost=functools.reduce(Cost.plus, passes).times(step.update.minibatches),
        sizes={"row_tokens": packer.lengths[0]},
        **_saved_bytes(step.trainer),
    )


def _sampling_cost(
    step: GrpoStep,
    policy: PolicyConfig,
    target: Topology,
    mean_length: int | None,
    *,
    max_staleness: int = 0,
) -> Cost:
    """Returns a run's share of its cohort's sampling, as a mean over that run's steps.

    The runs that have fewer steps leave on the way.
    """
    members, G, own_steps = step.cohort.members, step.cohort.group_size, step.schedule.last_step
    ends = [min(Schedule(each).last_step, own_steps) for each in members]
    costs = []
    for start, end in itertools.pairwise([0, *sorted(set(ends))]):
        active = [each for each, last in zip(members, ends, strict=True) if last >= end]
        responses = sum(each.batch_size * each.group_size for each in active)
        lengths = estimates.long_tailed(
            -(-responses // G), G, mean=mean_length, limit=policy.max_response_length
        )
        cost = estimates.rollout(
            step.trainer.model.decoder,
            _groups(policy.max_prompt_length, lengths),
            step.sampler,
            target,
            max_staleness=max_staleness,
            searches=any(each.top_k for each in active) + any(each.top_p < 1 for each in active),
        )
        share = step.grpo.batch_size * step.grpo.group_size / responses
        costs.append(cost.times(share * (end - start) / own_steps))
    return functools.reduce(Cost.plus, costs)


def _grpo_step(
    grpo: GrpoConfig, policy: PolicyConfig, model: Model, reward: RewardMix, cohort: Cohort
) -> GrpoStep:
    teaching = None
    if grpo.distill_weight:
        teacher = abstract_model(grpo.teacher, 0, model.runtime) if grpo.teacher else None
        teacher = teacher.in_int8() if teacher and "scorers" in grpo.int8 else teacher
        teaching = Teaching(teacher, lambda own: own, longest_teacher_prompt(grpo, policy))
    return GrpoStep(
        grpo,
        policy,
        model,
        reward,
        lambda position: EncodedPrompt(Example("", ""), [0]),
        longest_prompt=policy.max_prompt_length,
        output_format=token_rules(model.decoder.arch.vocab_size, is_json=policy.format == "json"),
        cohort=cohort,
        teaching=teaching,
    )

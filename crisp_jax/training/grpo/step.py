"""One GRPO step. The host reads lengths, to plan the work; ids and rewards stay on the devices."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from ml_collections import ConfigDict

from crisp_jax.data.packing import blank_groups, real_tokens
from crisp_jax.data.pipeline import shuffled_stream
from crisp_jax.models.decoder import Tuning, Weights, split_trained, with_weights
from crisp_jax.models.flops import pass_flops
from crisp_jax.models.folder import ModelFolder
from crisp_jax.objectives.mean import Mean
from crisp_jax.parallel.programs import Program
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.rewards.calibration import Sigmoid
from crisp_jax.rewards.split import build_id_map
from crisp_jax.sampling.generator import read_rollout
from crisp_jax.sampling.rollout import Rollout
from crisp_jax.sampling.sampler import Sampled
from crisp_jax.training.grpo import carry_over
from crisp_jax.training.grpo.engine import Engine, Knobs, group_keys, sampling_options
from crisp_jax.training.grpo.scoring import Judge, Rewards
from crisp_jax.training.grpo.text import Texts
from crisp_jax.training.tally import Tally
from crisp_jax.training.update import Schedule, TrainState, initial_state, next_step, options_from

_log = logging.getLogger(__name__)


class GrpoStep:
    """A policy, its judges and their prompts, on the mesh. Make one with `start`."""

    def __init__(
        self,
        config: ConfigDict,
        runtime: Runtime,
        texts: Texts,
        policy: ModelFolder,
        engine: Engine,
    ) -> None:
        self.config, self.runtime, self.texts = config, runtime, texts
        self.policy, self.engine = policy, engine
        self.on_device = engine.scoring.judges[0].ids is not None
        training = [i for i, example in enumerate(texts.examples) if example.split == "train"]
        self._stream: Any = shuffled_stream(training, config.seed)

    def __call__(self, state: TrainState, step: int) -> tuple[TrainState, Tally]:
        """Sample, score, mix, advantages, update. `step` is the number of steps taken so far."""
        tally = Tally()
        state, chosen, rollout = self.next_groups(state, step, tally)
        rewards = self.reward(chosen, rollout, tally, on_device=self.on_device)
        prompts = self.texts.prompts.of(chosen).policy
        state = self.engine.learning(state, prompts, rollout, rewards.advantages, tally)
        tally.count(responses=(step + 1) * rewards.advantages.size)
        return state._replace(step=next_step(state.step)), tally

    def sample(
        self, params: Weights, key: Array, chosen: Sequence[int], places: np.ndarray, **more: Any
    ) -> Sampled:
        """The groups of the `chosen` examples, at their `places` in the data, then empty ones."""
        count = self.engine.sampler.sizes.groups
        keys = group_keys(key, self.runtime.replicate(np.resize(places, count)), self.runtime)
        prompts = self.texts.prompts.of(chosen, count).policy
        return self.engine.sampler(with_weights(self.engine.model, params), prompts, keys, **more)

    def take(self, rollout: Rollout, groups: Any) -> Rollout:
        return carry_over.take_groups(rollout, self.runtime.replicate(groups), self.runtime)

    def reward(
        self, chosen: Sequence[int], rollout: Rollout, tally: Tally, *, on_device: bool
    ) -> Rewards:
        texts, scoring, replicate = self.texts, self.engine.scoring, self.runtime.replicate
        needs_text = texts.extra_rewards or not on_device
        outputs = read_rollout(jax.device_get(rollout), texts.format) if needs_text else []
        replies = scoring.split(rollout) if on_device else replicate(texts.replies(outputs))
        extra: Any = replicate(texts.extra(chosen, outputs)) if texts.extra_rewards else None
        return scoring(texts.prompts.of(chosen, len(rollout.ended)).judges, replies, tally, extra)

    def programs(self, state: TrainState) -> Iterator[Program]:
        return itertools.chain(*self.engine.programs(state).values())

    def next_groups(
        self, state: TrainState, step: int, tally: Tally
    ) -> tuple[TrainState, list[int], Rollout]:
        """A batch of groups that have ended, and their examples."""
        B, more = self.config.grpo.batch_size, {}
        places = step * B + np.arange(B)
        if state.carried is not None:
            flight = carry_over.Flight.at(step, state.carried, self.config.grpo.max_staleness)
            begun = carry_over.with_fresh_groups(state.carried, self.runtime)
            places, more = flight.places, {"begun": begun, "is_enough": flight.is_enough}
        chosen = np.array([self._stream[place] for place in places.tolist()])
        rollout, lengths, finished, effort = self.sample(
            state.params, state.key, chosen.tolist(), places, **more
        )
        if state.carried is not None:
            trained, kept = flight.part(finished)
            rest = self.runtime.replicate((places[kept], (flight.ages + lengths.any(1))[kept]))
            state = state._replace(carried=carry_over.as_carried(self.take(rollout, kept), *rest))
            rollout = self.take(rollout, trained)
            chosen, lengths = chosen[trained], lengths[trained]
            tally.add({"staleness": Mean(flight.ages[trained].sum(), B)})

        groups = blank_groups(self.texts.prompts.of(chosen.tolist()).policy, lengths)
        flops = pass_flops(self.engine.model, groups)
        tally.count(tokens=real_tokens(groups), flops=flops, rebuilt_tokens=effort.rebuilt)
        idle = Mean(effort.decoded - effort.drawn, effort.decoded)
        tally.add({"length": Mean(lengths.sum(), lengths.size), "idle_slot_share": idle})
        return state, chosen.tolist(), rollout


def start(
    config: ConfigDict,
    runtime: Runtime,
    texts: Texts,
    policy: ModelFolder,
    *,
    sigmoid: Sigmoid,
    steps: int,
) -> tuple[GrpoStep, TrainState]:
    """Loads the models. `steps` is the length of the learning rate's schedule."""
    grpo, format = config.grpo, texts.format
    options = sampling_options(
        grpo, config.policy, end_ids=policy.end_ids, separator_ids=format.separator_ids
    )
    judges = _load_judges(
        texts, policy.arch.vocab_size, runtime, may_stay=grpo.reward_path == "auto"
    )
    params, model = split_trained(
        policy.load(runtime, tuning=options_from(Tuning, grpo), seed=config.seed)
    )
    state = initial_state(params, config.seed, runtime)
    if grpo.max_staleness:
        shape = grpo.batch_size, grpo.group_size, options.max_tokens
        state = state._replace(carried=carry_over.first_carried(*shape, runtime))
    reference = None
    if grpo.kl_weight:
        reference = {n: jnp.array(w, runtime.dtype) for n, w in params.items() if ".lora_" not in n}
    schedule = Schedule(float(grpo.learning_rate), steps)
    automaton: Any = runtime.replicate(format.marker_automaton(policy.arch.vocab_size))
    engine = Engine(
        grpo,
        options,
        runtime,
        state=state,
        model=model,
        reference=reference,
        judges=judges,
        automaton=automaton,
        longest_prompt=max(map(len, texts.prompts.policy)),
        knobs=runtime.replicate(
            Knobs(float(grpo.ngs_weight), float(grpo.kl_weight), sigmoid, schedule)
        ),
    )
    return GrpoStep(config, runtime, texts, policy, engine), state


def _load_judges(texts: Texts, vocab_size: int, runtime: Runtime, *, may_stay: bool) -> list[Judge]:
    maps = [build_id_map(texts.format, folder.chat, vocab_size) for folder in texts.judges]
    on_device = may_stay and all(own is not None for own in maps)
    _log.info(
        "grpo: rewards take the %s",
        "device path: ids never leave the graph" if on_device else "host path, by text",
    )
    parts = zip(texts.judges, maps, texts.prompts.judges, texts.longest_replies, strict=True)
    return [
        Judge(
            folder.load(runtime),
            runtime.replicate(ids) if on_device else None,
            max(map(len, prompts)),
            reply,
        )
        for folder, ids, prompts, reply in parts
    ]

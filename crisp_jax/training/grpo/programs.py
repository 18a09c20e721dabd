"""Binds GRPO's compiled programs to a run's models and prompts."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from ml_collections import ConfigDict

from crisp_jax.data.collate import pad_tokens
from crisp_jax.data.examples import Example
from crisp_jax.models.decoder import Tuning, Weights, split_trained
from crisp_jax.models.folder import ModelFolder
from crisp_jax.models.group import Tokens
from crisp_jax.parallel.batches import shard_batch
from crisp_jax.parallel.hosts import to_host
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.rewards.calibration import Sigmoid
from crisp_jax.rewards.grounding import grounding_prompt
from crisp_jax.rewards.scorer import scorer_limits
from crisp_jax.rewards.split import build_id_map
from crisp_jax.sampling.format import Format, Output
from crisp_jax.sampling.generator import read_rollout
from crisp_jax.sampling.sampler import Rollout, SamplingOptions
from crisp_jax.training.grpo import step as compiled
from crisp_jax.training.grpo.loss import LossOptions
from crisp_jax.training.grpo.step import Knobs, Prompts, Replies, Rewards, Scorers, StepOptions
from crisp_jax.training.update import Schedule, TrainState, UpdateOptions, options_from
from data_gen.errors import InputError

# A user's own reward: (examples, outputs), one of each a response, to a number for each.
RewardFunction = Callable[[Sequence[Example], Sequence[Output]], Sequence[float]]
_TEMPLATE_ROOM = 8  # For a scorer's end marker, and a first word that splits in more tokens.
_log = logging.getLogger(__name__)


def reward_name(fn: RewardFunction) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


class PromptBatch(NamedTuple):
    prompts: Prompts
    places: Array  # Each row's place among the examples; -1 is padding.


def step_options(
    config: ConfigDict,
    *,
    end_ids: tuple[int, ...],
    separator_ids: tuple[int, ...],
    limits: tuple[int, int],
) -> StepOptions:
    """`limits` are the longest replies that the reward model and NGS read."""
    grpo, policy = config.grpo, config.policy
    longest = policy.max_response_length
    return options_from(
        StepOptions,
        grpo,
        sampling=options_from(
            SamplingOptions,
            grpo,
            max_tokens=longest,
            end_ids=end_ids,
            rationale_budget=policy.rationale_budget,
            separator_ids=separator_ids,
            micro_batch_size=grpo.rollout_micro_batch_size,
        ),
        loss=options_from(LossOptions, grpo),
        update=options_from(UpdateOptions, grpo),
        answer_width=min(longest + _TEMPLATE_ROOM, limits[0]),
        rationale_width=min((policy.rationale_budget or longest) + _TEMPLATE_ROOM, limits[1]),
    )


class Programs:
    """A policy, its scorers and their prompts, on the mesh."""

    def __init__(
        self,
        config: ConfigDict,
        runtime: Runtime,
        examples: Sequence[Example],
        *,
        policy: ModelFolder,
        rm: ModelFolder,
        ngs: ModelFolder | None,
        sigmoid: Sigmoid,
        schedule: Schedule,
        extra_rewards: Sequence[RewardFunction] = (),
    ) -> None:
        self.config, self.runtime, self.examples = config, runtime, examples
        self.policy, self._extra_rewards = policy, extra_rewards
        self._scorer_folders = [rm] if ngs is None else [rm, ngs]
        self.format = Format(policy.chat, config.policy.format, config.policy.instruction)
        self._encode_prompts()
        self.options = step_options(
            config,
            end_ids=policy.end_ids,
            separator_ids=self.format.separator_ids,
            limits=(scorer_limits(rm)[1], scorer_limits(ngs or rm)[1]),
        )
        grpo, vocab_size = config.grpo, policy.arch.vocab_size
        self.knobs = runtime.replicate(Knobs(grpo.ngs_weight, grpo.kl_weight, sigmoid, schedule))
        self.automaton = runtime.replicate(self.format.marker_automaton(vocab_size))

        maps = [build_id_map(self.format, f.chat, vocab_size) for f in self._scorer_folders]
        self.on_device = grpo.reward_path == "auto" and all(m is not None for m in maps)
        _log.info(
            "grpo: rewards take the %s",
            "device path: ids never leave the graph" if self.on_device else "host path, by text",
        )
        rm_ids, ngs_ids = (runtime.replicate(maps) + [None])[:2] if self.on_device else (None, None)
        self.scorers = Scorers(
            rm.load(runtime), ngs.load(runtime) if ngs else None, rm_ids, ngs_ids
        )
        self.reference: Weights | None = None

    def load_policy(self) -> Weights:
        """Loads the starting policy. Returns its trained weights, and keeps the frozen ones."""
        tuning = options_from(Tuning, self.config.grpo)
        model = self.policy.load(self.runtime, tuning=tuning, seed=self.config.seed)
        params, self.model = split_trained(model)
        return params

    def keep_reference(self, params: Weights) -> None:
        """Makes these weights the anchor of the KL penalty."""
        kept = {name: weight for name, weight in params.items() if ".lora_" not in name}
        self.reference = jax.tree.map(lambda x: jnp.array(x, self.runtime.dtype), kept)

    def step(self, state: TrainState, batch: PromptBatch) -> tuple[TrainState, Mapping[str, Array]]:
        """One GRPO step: sample, score, mix, advantages, update."""
        rollout = self.sample(state.params, batch, state.key, state.step)
        rewards, reward_metrics = self.reward(batch, rollout, on_device=self.on_device)
        state, metrics = compiled.update_step(
            state,
            self.model,
            self.reference,
            batch.prompts.policy,
            rollout,
            rewards.advantages,
            self.knobs,
            options=self.options,
            runtime=self.runtime,
        )
        return state, reward_metrics | metrics | {
            "flops": reward_metrics["flops"] + metrics["flops"]
        }

    def sample(self, params: Weights, batch: PromptBatch, key: Array, index: Array) -> Rollout:
        return compiled.rollout_step(
            params,
            self.model,
            batch.prompts.policy,
            key,
            index,
            self.automaton,
            options=self.options.sampling,
            runtime=self.runtime,
        )

    def reward(
        self, batch: PromptBatch, rollout: Rollout, *, on_device: bool
    ) -> tuple[Rewards, dict[str, Array]]:
        replies = extra = None
        if self._extra_rewards or not on_device:
            outputs = read_rollout(to_host(rollout), self.format)
            replies = None if on_device else self.host_replies(outputs)
            extra = self._extra(to_host(batch.places), outputs) if self._extra_rewards else None
            replies, extra = shard_batch((replies, extra), self.runtime)
        return compiled.reward_step(
            self.scorers,
            batch.prompts,
            rollout,
            self.automaton,
            self.knobs,
            replies,
            extra,
            options=self.options,
            runtime=self.runtime,
        )

    def host_replies(self, outputs: list[list[Output]]) -> Replies:
        """What `split_rollout` gives, but by way of the text and each scorer's own tokenizer."""
        B, G = len(outputs), len(outputs[0])

        def replies(folder: ModelFolder, section: str, width: int) -> Tokens:
            texts = [getattr(output, section) for group in outputs for output in group]
            ids, length = pad_tokens(folder.chat.encode_replies(texts, width), B * G, width)
            return Tokens(ids.reshape(B, G, width), length.reshape(B, G))

        rm, *ngs = self._scorer_folders
        valid: Any = np.array([[output.valid for output in group] for group in outputs])
        return Replies(
            replies(rm, "answer", self.options.answer_width),
            replies(ngs[0], "rationale", self.options.rationale_width) if ngs else None,
            valid,
        )

    def _extra(self, index: Array, outputs: list[list[Output]]) -> np.ndarray:
        flat = [output for group in outputs for output in group]
        repeated = [self.examples[i] for i in index for _ in outputs[0]]
        total = np.zeros(len(flat), np.float32)
        for fn in self._extra_rewards:
            values = np.asarray(fn(repeated, flat))
            if values.shape != total.shape or values.dtype.kind not in "biuf":
                raise InputError(
                    f"The reward function {reward_name(fn)} gave {values.dtype} values of shape "
                    f"{values.shape}. Return a list of {len(flat)} numbers, one for each output."
                )
            total += values
        return total.reshape(len(outputs), -1)

    def _encode_prompts(self) -> None:
        limit = self.config.policy.max_prompt_length
        asked = [self.format.encode_prompt(e.prompt, limit) for e in self.examples]
        self._ids, self.cut_count = [[item.prompt for item in asked]], sum(a.cut for a in asked)
        for is_ngs, folder in enumerate(self._scorer_folders):
            texts = [
                grounding_prompt(str(e.prompt), e.norm) if is_ngs else e.prompt
                for e in self.examples
            ]
            wholes, limit = map(folder.chat.scoring_prompt, texts), scorer_limits(folder)[0]
            self._ids.append([folder.chat.cut_prompt(ids, limit) for ids in wholes])
        self._widths = [max(map(len, rows)) for rows in self._ids]

    def collate(self, chosen: Sequence[int]) -> PromptBatch:
        """The examples at the given places; -1 gives an empty row."""
        policy, rm, *ngs = (
            pad_tokens([rows[i] if i >= 0 else [] for i in chosen], len(chosen), width)
            for rows, width in zip(self._ids, self._widths, strict=True)
        )
        index: Any = np.array(chosen, np.int32)
        return PromptBatch(Prompts(policy, rm, ngs[0] if ngs else None), index)

    def batches_of(self, places: Sequence[int]) -> Iterator[PromptBatch]:
        """Each of the given examples once, in batches of the training shape."""
        size = self.config.grpo.batch_size
        for start in range(0, len(places), size):
            chosen = [*places[start : start + size], *[-1] * size][:size]
            yield shard_batch(self.collate(chosen), self.runtime)

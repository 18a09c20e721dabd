"""Local checkpoints under test: policies on the sampler, and reward models on the scorer."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from crisp_jax.data.inference import map_groups
from crisp_jax.evals.models.base import Choice, LanguageModel, NamedModel, Proposal
from crisp_jax.evals.result_cache import Computed, request_key
from crisp_jax.models.chat import Prompt
from crisp_jax.models.heads import response_log_probs
from crisp_jax.models.io.folder import CALIBRATION_FILE, ModelFolder
from crisp_jax.rewards.calibration import Calibration, calibrate
from crisp_jax.rewards.scorer import Scorer
from crisp_jax.sampling.format import Output
from crisp_jax.sampling.generator import Generator
from crisp_jax.sampling.thinking import can_think
from crisp_jax.workdir.files import read_json
from data_gen.agents import Agent
from data_gen.llm import CallFailed, Reply
from data_gen.llm.choices import Weights
from data_gen.llm.config import resolve_roles
from data_gen.llm.replies import format_instruction, parse_reply
from data_gen.records import content_id

T = TypeVar("T")
_ROWS_PER_SHARD = 256  # The requests for each data shard between two writes to the cache.


@dataclasses.dataclass
class _Checkpoint(NamedModel):
    folder: ModelFolder

    @functools.cached_property
    def identity(self) -> str:
        return content_id(self.weights, self.folder.fingerprint)

    @functools.cached_property
    def weights(self) -> str:
        return self.folder.files.fingerprint()

    @property
    def cultures(self) -> Sequence[str]:
        return self.folder.notes.get("cultures") or ()

    def _cached(
        self,
        what: str,
        settings: Any,
        requests: Sequence[T],
        compute: Callable[[list[T]], list[Computed]],
        rows_per_shard: int,
    ) -> list[Any]:
        """Returns each request's value under these settings, computing only the uncached ones."""
        context = self.context
        size, label = rows_per_shard * context.runtime.batch_shards, f"{self.label} {what}"
        cache = context.result_cache(self.identity, what, settings)
        found = cache.get(requests, compute, batch_size=size, label=label)
        cut = (request for request, entry in zip(requests, found, strict=True) if entry.cut)
        context.provenance.cuts[self.label].update(map(request_key, cut))
        return [entry.value for entry in found]


@dataclasses.dataclass
class LocalModel(_Checkpoint, LanguageModel):
    """A local policy. One trained by `crisp` keeps its output format; others get the config's.

    When it is asked as an agent, it takes its temperature and length limit from `role`.
    """

    role: str = "subject"

    @property
    def reads_culture(self) -> bool:
        """Whether it is told the culture. The base model is asked as the trained policy is."""
        wanted = super().reads_culture
        return wanted if self.step == 0 else self.folder.reads("culture", wanted)

    def answer(
        self,
        prompts: Sequence[Prompt],
        *,
        n: int = 1,
        temperature: float | None = None,
        top_p: float | None = None,
        plain: bool = False,
        thinking: bool = False,
        **sampling: float,
    ) -> list[list[Output | None]]:
        style = "think" if thinking and can_think(self.folder.chat) else "plain"
        options = self._sampling(temperature, top_p, **sampling)
        return self._generate(prompts, style if plain else "", n=n, **options)

    def ask(
        self, agent: Agent[T], rows: Sequence[Mapping[str, Any]], *, sample: int = 0
    ) -> list[T | None]:
        return [_parse(output, agent) for _, output in self._replies(agent, rows, sample)]

    def propose(
        self, agent: Agent[Any], rows: Sequence[Mapping[str, Any]], *, sample: int = 0
    ) -> list[Proposal | None]:
        found = self._replies(agent, rows, sample)
        replies = [_parse(output, agent) for _, output in found]
        read = [(p, [o.answer]) for (p, o), r in zip(found, replies, strict=True) if r is not None]
        means = iter(self._log_probs("likelihoods", read, lambda row, ids: row[0] / len(ids[0])))
        return [None if reply is None else Proposal(reply, next(means)) for reply in replies]

    def weigh(self, choices: Sequence[Choice], *, votes: int = 10) -> list[Weights | None]:
        found = self._log_probs("choices", choices, lambda row, _: softmax(row).tolist())
        return [Weights(row) for row in found]

    def _replies(
        self, agent: Agent[Any], rows: Sequence[Mapping[str, Any]], sample: int
    ) -> list[tuple[str, Output]]:
        """Returns each row's prompt and the model's output for it."""
        context = self.context
        role, ending = resolve_roles(context.llm)[self.role], format_instruction(agent.reply)
        prompts = [agent.render(context.templates, **row) + ending for row in rows]
        sampling = self._sampling(role.temperature, role.top_p)
        sampling.setdefault("max_tokens", min(role.max_tokens, context.policy.max_response_length))
        outputs = self._generate(prompts, "plain", seed=context.seed + sample, **sampling)
        return [(prompt, output) for prompt, (output,) in zip(prompts, outputs, strict=True)]

    def _log_probs(
        self, what: str, choices: Sequence[Choice], value: Callable[[np.ndarray, Any], Any]
    ) -> list[Any]:
        """Returns for each choice the `value` of its labels' log-probabilities and token ids."""

        def compute(batch: list[Choice]) -> list[Computed]:
            generator = self._generator("plain", "")
            generator.sleep()  # Packed rows are sized as if the model had the chips to itself.
            chat, groups = self.folder.chat, []
            for prompt, labels in batch:  # These are one group, so the prompt is read once.
                ids = [generator.format.encode_output("", label) for label in labels]
                limit = max(chat.context - max(map(len, ids)), chat.least_prompt)
                groups.append(generator.format.encode_prompt(prompt, limit)._replace(responses=ids))
            rows = map_groups(response_log_probs, generator.model, groups, self.context.runtime)
            return [
                Computed(value(row.astype(float), group.responses), bool(group.cut))
                for row, group in zip(rows, groups, strict=True)
            ]

        return self._cached(what, None, choices, compute, 4 * _ROWS_PER_SHARD)

    def _generator(self, style: str, instruction: str, constrain: bool = False) -> Generator:
        how: dict[str, Any] = {"style": style, "instruction": instruction, "constrain": constrain}
        return self.context.loaded(
            (self.identity, *how.values()),
            lambda: Generator(self.folder, self.context.runtime, **how),
        )

    def _generate(
        self, prompts: Sequence[Prompt], bare_style: str, **options: Any
    ) -> list[list[Any]]:
        """Returns outputs in the policy's format, or in `bare_style` with no instruction."""
        context = self.context
        style = self.folder.notes.get("format", context.policy.format)
        configured = {"instruction": context.policy.instruction_for(style)}
        policy = context.policy.model_dump() | configured | self.folder.notes
        style, instruction = (
            (bare_style, "") if bare_style else (policy["format"], policy["instruction"])
        )
        constrain = style == "json" and bool(policy["constrain"])
        options = {
            "seed": context.seed,
            "max_tokens": policy["max_response_length"],
            "rationale_budget": 0 if bare_style else policy["rationale_budget"],
        } | options

        def generate(batch: list[Prompt]) -> list[Computed]:
            generator = self._generator(style, instruction, constrain)
            found = generator.generate(batch, max_prompt_length=self.folder.chat.context, **options)
            return list(map(Computed, found, generator.last_cuts))

        settings = [style, instruction, sorted(options.items())]
        if constrain:
            settings.append("constrained")
        rows = max(1, _ROWS_PER_SHARD // options.get("n", 1))
        stored = self._cached("answers", settings, prompts, generate, rows)
        return [[Output(*output) for output in outputs] for outputs in stored]


def _parse(output: Output, agent: Agent[T]) -> T | None:
    try:
        return parse_reply(Reply(text=output.answer, cut_off=not output.valid), agent.reply)
    except CallFailed:
        return None


@dataclasses.dataclass
class RewardModel(_Checkpoint):
    """A reward model or an NGS: ours, or any transformers classifier of a supported family."""

    @property
    def reads_culture(self) -> bool:
        return self.reads("culture")

    def reads(self, what: str) -> bool:
        """Returns whether it reads the "culture" or the "answer".

        A model trained by `crisp` records that. For others, the config or the questions decide.
        """
        readings = self.context.run.readings["ngs" if self.folder.labels == 2 else "rm"]
        wanted = readings.get(what, False)
        return self.folder.reads(
            what, self.context.provenance.has_cultures if wanted is None else wanted
        )

    def score(self, groups: Sequence[tuple[Prompt, Sequence[str]]]) -> list[np.ndarray]:
        """Returns an array of raw scores for each group. An NGS gives each p_grounded.

        Args:
            groups: pairs of a prompt and the responses to score for it.
        """
        context = self.context

        def score(batch: list[tuple[Prompt, str]]) -> list[Computed]:
            scorer = context.loaded(
                self.identity, lambda: Scorer(self.folder.name, context.runtime)
            )
            runs = [list(run) for _, run in itertools.groupby(batch, lambda pair: pair[0])]
            texts = [(run[0][0], [text for _, text in run]) for run in runs]
            scores = scorer.score(texts, needs_culture="" not in context.provenance.cultures)
            values, cuts = np.concatenate(scores), np.concatenate(scorer.last_cuts)
            return list(map(Computed, values.tolist(), cuts.tolist()))

        pairs = [(prompt, text) for prompt, texts in groups for text in texts]
        scores = iter(self._cached("scores", None, pairs, score, 16 * _ROWS_PER_SHARD))
        return [np.fromiter(scores, float, len(texts)) for _, texts in groups]

    @functools.cached_property
    def calibration(self) -> Calibration | None:
        """The calibration that this workdir fitted for these weights, or else the model's own."""
        own, beside = (p / CALIBRATION_FILE for p in (self.context.run.workdir, self.folder.path))
        if own.exists() and read_json(own).get("weights") == self.weights:
            return Calibration.load(own, self.folder)
        return Calibration.load(beside, self.folder) if beside.exists() else None

    def reward(self, scores: np.ndarray) -> np.ndarray:
        """Returns the calibrated rewards for raw `scores`, unchanged with no calibration."""
        if self.calibration is None:
            return scores
        return np.asarray(calibrate(jnp.asarray(scores), self.calibration.sigmoid), float)

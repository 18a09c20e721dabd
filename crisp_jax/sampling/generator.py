"""Text in and text out, as a client of one long-lived `Sampler`."""

import collections
import functools
import json
import logging
from collections.abc import Sequence

import numpy as np
from etils import epath

from crisp_jax.models.chat import Prompt
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.models.model import Model
from crisp_jax.models.trial import with_working_kernels
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.sampling.format import Output
from crisp_jax.sampling.prompts import (
    DEFAULT_MAX_PROMPT_LENGTH,
    DEFAULT_MAX_TOKENS,
    PromptEncoder,
    stored_format,
    stored_settings,
)
from crisp_jax.sampling.rollout import EncodedPrompt, SamplingParams
from crisp_jax.sampling.sampler import Sampler
from crisp_jax.sampling.sizes import batch_capacity, round_up
from data_gen.common.progress import Bar
from data_gen.records import content_id

_log = logging.getLogger(__name__)


class Generator:
    """A language model that answers prompts. One that was trained here is asked as in training.

    Args:
        model: a folder or a hub name.
        runtime: by default, all devices.
        style: see `Format`. By default the stored one, or else "plain".
        instruction: follows each question. By default the stored one, unless `style` differs.
        constrain: whether JSON is kept valid by masking tokens. By default, as in training.

    Attributes:
        cut_count: how many prompts have been cut to fit so far.
        last_cuts: whether each prompt of the latest call was cut.
    """

    def __init__(
        self,
        model: epath.PathLike | ModelFolder,
        runtime: Runtime | None = None,
        *,
        style: str | None = None,
        instruction: str | None = None,
        constrain: bool | None = None,
    ) -> None:
        folder = model if isinstance(model, ModelFolder) else ModelFolder(model)
        self.folder = folder.require_labels(0, "a policy")
        self.runtime = runtime or with_working_kernels(Runtime.create())
        self.format = stored_format(folder, style, instruction)
        self.model = folder.load(self.runtime)
        self._stored = stored_settings(folder, style)
        constrain = self._stored.get("constrain", False) if constrain is None else constrain
        self._constrain = constrain and self.format.style == "json"
        self._rules = self.format.token_rules(
            self.model.arch.vocab_size, folder.end_ids, folder.suppressed_ids
        )
        self._encoder = PromptEncoder(folder, self.format)
        self.cultures = self._encoder.cultures
        self._is_sized = False
        self.cut_count = 0
        self.last_cuts: list[bool] = []

    @functools.cached_property
    def sampler(self) -> Sampler:
        """It is made on first use, and keeps its copy of the weights and its cache."""
        model = Model(self.model, self.runtime, self.folder)
        return Sampler(model, format=self.format, rules=self._rules)

    def sleep(self) -> None:
        """Frees the sampler's memory for other work. The next `generate` takes it back."""
        if "sampler" in vars(self):
            self.sampler.sleep()

    def mention_suggestions(self) -> None:
        """Logs the sampling that generation_config.json suggests, since only arguments decide."""
        if suggested := self.folder.generation.suggestions:
            listed = ", ".join(f"{key}={value}" for key, value in suggested.items())
            _log.info("%s suggests %s. Only this command's flags apply.", self.folder.name, listed)

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        n: int = 1,
        seed: int = 0,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        max_tokens: int | None = None,
        rationale_budget: int | None = None,
        max_prompt_length: int = DEFAULT_MAX_PROMPT_LENGTH,
        repetition_penalty: float = 1.0,
        times: Sequence[int] = (),
    ) -> list[list[Output]]:
        """Returns `n` outputs for each prompt, drawn from `seed` and that prompt's text alone.

        Args:
            prompts: each is text, or a list of turns. One that comes again gets other outputs.
            n: the number of outputs for each prompt.
            seed: of the random numbers.
            temperature: divides the logits. At 0, the likeliest token is taken.
            top_k: see `SamplingParams`.
            top_p: see `SamplingParams`.
            max_tokens: the most in an output. By default as in training, or else 512.
            rationale_budget: see `SamplingParams`. By default, as in training.
            max_prompt_length: a longer prompt is cut to this many tokens.
            repetition_penalty: see `SamplingParams`.
            times: how often each prompt has come, this time included, if earlier calls count too.
        """
        if rationale_budget is None:
            rationale_budget = self._stored.get("rationale_budget", 0)
        params = SamplingParams(
            n=n,
            max_tokens=max_tokens or self._stored.get("max_response_length", DEFAULT_MAX_TOKENS),
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            rationale_budget=rationale_budget,
            constrain=self._constrain,
        )
        prompts = [self.cultures.read(prompt) for prompt in prompts]
        limit = min(max_prompt_length, self._encoder.room(params.max_tokens))
        encodings = [self._encoder.encode(prompt, limit) for prompt in prompts]
        encoded, self.last_cuts = [own for own, _ in encodings], [cut for _, cut in encodings]
        self.cut_count += sum(self.last_cuts)
        keys = _prompt_keys(prompts, seed, times)

        self._make_room(encoded, params)
        sampler, size = self.sampler, self.sampler.sizes.max_prompts
        outputs: list[list[Output]] = []
        starts = range(0, len(prompts), size)
        for start in Bar(starts, "generating", delay=5, leave=False, disable=len(starts) == 1):
            ids: list[int] = []
            try:
                for i in range(start, min(start + size, len(prompts))):
                    ids.append(sampler.add(encoded[i], params, key=keys[i]))
                unfinished = set(ids)
                while unfinished:
                    unfinished.difference_update(sampler.step(stop_early=False))
                outputs += sampler.peek(ids, pad_to=size).outputs()[: len(ids)]
            finally:
                sampler.cancel(*ids)
        return outputs

    def _make_room(self, prompts: Sequence[EncodedPrompt], params: SamplingParams) -> None:
        """Sizes the sampler for a call. Fewer or shorter prompts reuse the programs of the last."""
        count = batch_capacity(len(prompts), params.n, self.runtime.batch_shards)
        length = round_up(max([64, *(len(prompt.ids) for prompt in prompts)]))
        max_tokens, before = params.max_tokens + -params.max_tokens % 64, self.sampler.sizes
        if self._is_sized and (before.group_size, before.max_tokens) == (params.n, max_tokens):
            count, length = max(count, before.max_prompts), max(length, before.max_prompt_length)
        self.sampler.resize(
            max_prompts=count, group_size=params.n, max_prompt_length=length, max_tokens=max_tokens
        )
        self._is_sized = True


def _prompt_keys(prompts: Sequence[Prompt], seed: int, times: Sequence[int]) -> np.ndarray:
    seen: collections.Counter[str] = collections.Counter()
    keys = []
    for i, text in enumerate(map(json.dumps, prompts)):
        seen[text] = times[i] if times else seen[text] + 1
        keys.append(np.frombuffer(bytes.fromhex(content_id(f"{seed} {seen[text]}", text)), "<u4"))
    return np.array(keys, np.uint32)

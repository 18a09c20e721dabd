"""Checks and encodes the sampler's requests, and finds the sizes that would hold them."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from crisp_jax.models.model import Model
from crisp_jax.sampling.automaton import TokenRules
from crisp_jax.sampling.format import Format
from crisp_jax.sampling.prompts import (
    DEFAULT_MAX_PROMPT_LENGTH,
    DEFAULT_MAX_TOKENS,
    AnyPrompt,
    PromptEncoder,
    stored_format,
    stored_settings,
)
from crisp_jax.sampling.rollout import EncodedPrompt, SamplingParams
from crisp_jax.sampling.sizes import SizeLimits, Workload
from data_gen.common.errors import InputError

_log = logging.getLogger(__name__)


class Admission:
    """What one model can be asked. The arguments are the sampler's, and `limit_to` must follow.

    Attributes:
        format: as given or stored, or None for a model that has no tokenizer.
        rules: as given, or else the format's.
        stored: how the model sampled in training, if that was in this format.
    """

    def __init__(self, model: Model, format: Format | None, rules: TokenRules | None) -> None:
        self._vocab_size, self._is_planning = model.decoder.arch.vocab_size, model.runtime.planning
        self.stored: Mapping[str, Any] = {}
        self._encoder: PromptEncoder | None = None
        if model.has_folder:
            folder = model.folder
            format = format or stored_format(folder)
            self.stored = stored_settings(folder, format.style)
            self._encoder = PromptEncoder(folder, format)
            rules = rules or format.token_rules(
                self._vocab_size, folder.end_ids, folder.suppressed_ids
            )
        if rules is None:
            raise ValueError("This model has no tokenizer, so the sampler needs rules=.")
        self.format, self.rules, self._has_cut = format, rules, False

    def limit_to(self, limits: SizeLimits) -> Workload:
        """Forgets earlier requests, and returns sizes that serve until the next one comes."""
        self._limits = limits
        self._seen: Workload | None = None
        return limits.workload(None, max_tokens=self.default_max_tokens)

    @property
    def default_max_tokens(self) -> int:
        stored = self.stored.get("max_response_length")
        return self._limits.max_tokens or stored or DEFAULT_MAX_TOKENS

    def encode(self, prompts: Sequence[AnyPrompt], params: SamplingParams) -> list[EncodedPrompt]:
        """Returns the prompts as ids. The first that has to be cut brings a warning."""
        stored = self.stored.get("max_prompt_length")
        longest = self._limits.max_prompt_length or stored or DEFAULT_MAX_PROMPT_LENGTH
        encoded = []
        for prompt in prompts:
            if not isinstance(prompt, EncodedPrompt):
                if self._encoder is None:
                    raise ValueError("This model has no tokenizer. Give it an EncodedPrompt.")
                limit = min(longest, self._encoder.room(params.max_tokens))
                prompt, is_cut = self._encoder.encode(prompt, limit)
                if is_cut and not self._has_cut:
                    self._has_cut = True
                    _log.warning("A prompt was cut to %d tokens, as any longer one will be.", limit)
            if not len(prompt.ids):
                raise InputError("An encoded prompt has no ids. It needs one at least.")
            self.check_ids(prompt.ids)
            encoded.append(prompt)
        return encoded

    def check_ids(self, ids: Sequence[int]) -> None:
        if len(ids) and not 0 <= np.min(ids) <= np.max(ids) < self._vocab_size:
            raise InputError(
                f"Every id must be from 0 to {self._vocab_size - 1}, the model's last."
            )

    def admit(
        self,
        prompts: Sequence[EncodedPrompt],
        params: SamplingParams,
        *,
        batch_size: int | None,
        replicas: int,
    ) -> Workload:
        """Returns sizes that hold these requests and all earlier ones, unless they can't be met."""
        if params.constrain:
            automaton = self.rules.automaton
            if automaton.min_tokens_to_finish is None:
                raise InputError("constrain=True keeps JSON valid, so it needs the json format.")
            if self.format is not None and not self._is_planning:
                self.format.check_room(automaton, params.max_tokens, params.rationale_budget)
        self._seen = self._limits.workload(
            self._seen,
            batch_size=batch_size,
            n=params.n,
            prompt_length=max((len(prompt.ids) for prompt in prompts), default=1),
            max_tokens=max(params.max_tokens, self.default_max_tokens),
            replicas=replicas,
        )
        return self._seen

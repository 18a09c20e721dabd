"""Answers vLLM's /classify with a reward model or an NGS, and batches the requests that wait."""

import asyncio
import secrets
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.cuts import culture_in
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.rewards.culture_heads import head_of, split_head
from crisp_jax.rewards.grounding import grounding_prompt, grounding_reply
from crisp_jax.rewards.scorer import Scorer
from crisp_jax.serving.cultures import CultureTeller
from crisp_jax.serving.protocol import ScoreRequest, check_length
from data_gen.common.cultures import culture_heading
from data_gen.common.errors import InputError


class _Asked(NamedTuple):
    groups: list[EncodedGroup]  # Of one response each.
    culture: str


class ScoreService:
    """A scorer, loaded. The arguments are `ChatService`'s."""

    def __init__(
        self, folder: ModelFolder, runtime: Runtime, *, context: int, culture: str = ""
    ) -> None:
        self.folder, self.context, self._cultures = folder, context, CultureTeller(folder, culture)
        self._scorer = Scorer(folder, runtime)
        self._preparing, self._scoring = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._waiting: dict[object, _Asked] = {}
        self._scored: dict[object, list[float]] = {}
        self._turn = asyncio.Lock()

    def close(self) -> None:
        self._preparing.shutdown()
        self._scoring.shutdown()

    async def complete(self, request: ScoreRequest) -> dict[str, Any]:
        """Returns vLLM's reply, in which each item also has its `score`, `reward` and `culture`."""
        loop = asyncio.get_running_loop()
        asked = await loop.run_in_executor(self._preparing, self._encode, request)
        scores, culture = await self._score(asked), asked.culture or None
        tokens = sum(len(group.prompt) + len(group.responses[0]) for group in asked.groups)
        return {
            "id": f"classify-{secrets.token_hex(12)}",
            "object": "list",
            "created": int(time.time()),
            "model": request.model,
            "data": [
                {"index": i, "culture": culture, **self._figures(score, request.use_activation)}
                for i, score in enumerate(scores)
            ],
            "usage": {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens},
        }

    async def _score(self, asked: _Asked) -> list[float]:
        """Whoever has the turn scores all that wait. A cancelled request leaves the batch."""
        loop, ticket = asyncio.get_running_loop(), object()
        self._waiting[ticket] = asked
        try:
            async with self._turn:
                if ticket not in self._scored:
                    batch = dict(self._waiting)
                    found = await loop.run_in_executor(self._scoring, self._score_all, batch)
                    for other in found.keys() & self._waiting.keys():
                        self._scored[other] = found[other]
                        del self._waiting[other]
                return self._scored[ticket]
        finally:
            self._waiting.pop(ticket, None)
            self._scored.pop(ticket, None)

    def _score_all(self, batch: dict[object, _Asked]) -> dict[object, list[float]]:
        """Exchanges that share a prompt compute it once."""
        each = [(group, culture) for groups, culture in batch.values() for group in groups]
        heads = [head_of(culture, self.folder.heads) for _, culture in each]
        scores = iter(self._scorer.score_ids([group for group, _ in each], heads))
        return {ticket: [next(scores).item() for _ in own.groups] for ticket, own in batch.items()}

    def _encode(self, request: ScoreRequest) -> _Asked:
        if bool(request.messages) == bool(request.input):
            raise InputError("Give either messages or input.")
        groups, culture = self._exchange(request) if request.messages else self._templated(request)
        longest = max(len(group.prompt) + len(group.responses[0]) for group in groups)
        check_length(longest, self.context, "An exchange")
        return _Asked(groups, culture)

    def _exchange(self, request: ScoreRequest) -> tuple[list[EncodedGroup], str]:
        *asked, last = request.messages
        if [message.role for message in request.messages[-2:]] != ["user", "assistant"]:
            raise InputError("messages must end with the user's turn and the assistant's reply.")
        prompt: Any = [message.turn for message in asked]
        reply, rationale = last.turn["content"].strip(), last.reasoning or last.reasoning_content
        if self._scorer.is_ngs:
            if not (request.norm and rationale and len(asked) == 1):
                raise InputError("An NGS needs a norm, one question, and the reply's reasoning.")
            prompt = grounding_prompt(prompt[0]["content"], request.norm)
            reply = grounding_reply(
                rationale.strip(), reply if self.folder.reads("answer") else None
            )
        elif request.norm:
            raise InputError("A reward model doesn't read the norm. Leave it out.")
        prompt = self._cultures.told(prompt, request.culture)
        read, _ = split_head(prompt, self.folder.heads)
        group = self.folder.chat.encode_exchanges(read, [reply], sys.maxsize, sys.maxsize)
        return [group], culture_in(prompt)

    def _templated(self, request: ScoreRequest) -> tuple[list[EncodedGroup], str]:
        texts = [request.input] if isinstance(request.input, str) else request.input
        if self.folder.heads:
            raise InputError('This model has a head for each culture. Send messages and "culture".')
        heading = culture_heading("").strip()
        is_untold = self.folder.reads("culture") and not all(heading in text for text in texts)
        if request.culture or request.norm or is_untold:
            raise InputError(
                f"An input is read as it is, so it must hold any culture (as “{heading} NAME”) and "
                "norm itself. Or send messages."
            )
        chat = self.folder.chat
        rows = [chat.encode_templated(text, request.add_special_tokens) for text in texts]
        if not all(rows):
            raise InputError("An input is empty.")
        return [EncodedGroup(ids[:-1], [ids[-1:]]) for ids in rows], ""

    def _figures(self, score: float, use_activation: bool) -> dict[str, Any]:
        scorer, reward = self._scorer, None
        if scorer.is_ngs:
            chances = np.array([1 - score, score])
            probs = chances if use_activation else np.log(np.maximum(chances, 1e-38))
            label, reward = "Grounded" if score > 0.5 else "Ungrounded", score
        else:
            probs, label = np.array([special.expit(score) if use_activation else score]), None
            reward = float(scorer.reward(np.array(score))) if scorer.calibration else None
        figures = {"label": label, "probs": probs.tolist(), "num_classes": len(probs)}
        return figures | {"score": score, "reward": reward}

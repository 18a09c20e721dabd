"""What the sampler is asked for, and what it returns."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from crisp_jax.data.grouping import Example
from crisp_jax.data.tokens import Tokens
from crisp_jax.models.logits import Allowed
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.sampling.automaton import Automaton, between_turns
from crisp_jax.sampling.dialogues import Transcript
from crisp_jax.sampling.format import Format, Output
from crisp_jax.statistics.metrics import Metrics
from data_gen.common.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How the responses to one prompt are drawn.

    Attributes:
        n: the number of responses.
        max_tokens: the most tokens in a response. In an episode, the replies count too.
        temperature: divides the logits. At 0, the likeliest token is taken.
        top_k: above 0, only this many of the likeliest tokens can be drawn.
        top_p: below 1, only the fewest likeliest tokens with this much probability can be drawn.
        repetition_penalty: above 1, tokens of the prompt and of the response so far become less
            likely, as in transformers and vLLM.
        rationale_budget: above 0, the sampler closes a rationale that reaches this many tokens, so
            that the answer begins. It is counted anew in each turn of an episode.
        constrain: whether to mask every token that would make a JSON output invalid.
    """

    n: int = 1
    max_tokens: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    rationale_budget: int = 0
    constrain: bool = False

    def __post_init__(self) -> None:
        checks = (
            ("n", self.n >= 1, "1 or more"),
            ("max_tokens", self.max_tokens >= 1, "1 or more"),
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k >= 0, "0 or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0, and at most 1"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "above 0"),
            ("rationale_budget", self.rationale_budget >= 0, "0 or more"),
        )
        for name, is_valid, wanted in checks:
            if not is_valid:
                raise InputError(f"{name} is {getattr(self, name)}, but must be {wanted}.")


class EncodedPrompt(NamedTuple):
    """An example, and the ids that the model reads for it, with the chat template applied."""

    example: Example
    ids: Sequence[int]


class Completions(NamedTuple):
    """The arrays of some responses, finished or not. Every device holds all of them."""

    responses: Tokens  # [B, G, R], with the end token.
    log_probs: Float[Array, "B G R"]  # In the distribution that each token was drawn from.
    sampled: Bool[Array, "B G R"]  # False for padding, and for tokens that were not drawn.
    ended: Bool[Array, "B G"]  # By an end token, and not by the length limit.

    @classmethod
    def of(
        cls, make: Callable[[str, tuple[int, ...]], Any], B: int, G: int, R: int
    ) -> "Completions":
        """Returns completions in which each array is `make(dtype, shape)`."""
        responses = Tokens(make("int32", (B, G, R)), make("int32", (B, G)))
        return cls(
            responses, make("float32", (B, G, R)), make("bool", (B, G, R)), make("bool", (B, G))
        )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Rollout:
    """B prompts, each with a group of G responses of at most R tokens. A `Sampler` makes one.

    Attributes:
        prompts: one for each real group. Any further groups in the arrays are empty padding.
        completions: the responses' ids and log-probabilities, on the devices.
        lengths: the [B, G] lengths of the responses, on the host.
        finished: for each group, whether all of its responses are over.
        params: how the responses were drawn.
        max_prompt_length: no prompt is longer than this. It is the sampler's own bound, so it
            stays the same from one rollout to the next.
        format: how the model writes a rationale and an answer. None if it has no tokenizer.
        automaton: follows that format over ids, on the devices.
        runtime: the mesh that the arrays are on.
        end_ids: the tokens that end a turn.
        suppressed_ids: the tokens that the model's generation config keeps from being drawn.
        transcripts: for episodes, what was said in each, by real group and then by response.
        metrics: what sampling cost: `drawn_tokens`, `rebuilt_tokens` (whose cache had to be
            computed again), `decoding_steps` and `idle_slot_share`. The last two are of all
            batches that were sampled together.
    """

    prompts: Sequence[EncodedPrompt]
    completions: Completions
    lengths: np.ndarray
    finished: np.ndarray
    params: SamplingParams
    max_prompt_length: int
    format: Format | None
    automaton: Automaton
    runtime: Runtime
    end_ids: tuple[int, ...] = ()
    transcripts: Sequence[Sequence[Transcript]] | None = None
    metrics: Metrics = dataclasses.field(default_factory=Metrics)
    suppressed_ids: tuple[int, ...] = ()

    def outputs(self) -> list[list[Output]]:
        """Returns the text of every response, by group. The ids are read from the devices once.

        An episode's `text` is all that followed its opening. Its other fields are its last turn's.
        """
        return self._outputs

    def take(self, groups: Sequence[int] | np.ndarray) -> "Rollout":
        """Returns a rollout of some groups, with the same `metrics`.

        Args:
            groups: their indices, in the order wanted. Those of padding must come last.
        """
        picks = np.arange(len(self.lengths))[np.asarray(groups, int)]
        real = picks[picks < len(self.prompts)]
        if not np.array_equal(real, picks[: len(real)]):
            raise ValueError("A rollout's padding must come after its real groups.")
        transcripts = self.transcripts
        return dataclasses.replace(
            self,
            prompts=[self.prompts[i] for i in real],
            completions=self._compute(_take, self.completions, self.runtime.replicate(picks)),
            lengths=self.lengths[picks],
            finished=self.finished[picks],
            transcripts=None if transcripts is None else [transcripts[i] for i in real],
        )

    @staticmethod
    def concatenate(rollouts: Sequence["Rollout"]) -> "Rollout":
        """Returns one rollout with the groups of all of these, and their joint `metrics`.

        Args:
            rollouts: they must have the same `params`, and only the last may have padding.
        """
        first, *others = rollouts
        for other in others:
            if other.params != first.params:
                raise ValueError(f"Can't join rollouts of {first.params} and {other.params}.")
            if (other.transcripts is None) != (first.transcripts is None):
                raise ValueError("Can't join a rollout of episodes and one of single turns.")
        if any(len(own.prompts) < len(own.lengths) for own in rollouts[:-1]):
            raise ValueError("Of the rollouts to join, only the last may have padding.")
        transcripts = [group for own in rollouts for group in own.transcripts or ()]
        return dataclasses.replace(
            first,
            prompts=[prompt for own in rollouts for prompt in own.prompts],
            completions=first._compute(_concatenate, [own.completions for own in rollouts]),
            lengths=np.concatenate([own.lengths for own in rollouts]),
            finished=np.concatenate([own.finished for own in rollouts]),
            max_prompt_length=max(own.max_prompt_length for own in rollouts),
            transcripts=None if first.transcripts is None else transcripts,
            metrics=sum((own.metrics for own in others), first.metrics),
        )

    def allowed(self) -> Allowed | None:
        """Returns what the sampler could choose from at each of the [B, G, R] tokens.

        It is None unless `params.constrain`. A loss needs it to compute log-probabilities in the
        distribution that was sampled.
        """
        if not self.params.constrain:
            return None
        end_ids = self.runtime.replicate(np.array(self.end_ids, int))
        return self._compute(_allowed, self.completions, self.automaton, end_ids)

    def _compute(self, fn: Any, *args: Any) -> Any:
        """Returns the result of a jitted function, or only its shapes when planning."""
        runtime = self.runtime
        if not runtime.planning:
            return fn(*args, runtime=runtime)
        shapes = fn.eval_shape(*args, runtime=runtime)
        return jax.tree.map(lambda x: runtime.abstract(x.dtype, x.shape), shapes)

    @functools.cached_property
    def _outputs(self) -> list[list[Output]]:
        format = self.format
        if format is None:
            raise ValueError("This rollout's model has no tokenizer, so its ids have no text.")
        ids, lengths = jax.device_get(self.completions.responses)
        sampled, ended = jax.device_get((self.completions.sampled, self.completions.ended))

        def read(b: int, g: int) -> Output:
            own, has_ended = ids[b, g, : lengths[b, g]], bool(ended[b, g])
            body = own[:-1] if has_ended else own
            if self.transcripts is None:
                return format.read(body.tolist(), has_ended)
            start = _last_turn_start(own, sampled[b, g, : len(own)], self.end_ids)
            output = format.read(body[start:].tolist(), has_ended)
            return output._replace(text=format.chat.decode(own.tolist()))

        B, G = lengths.shape
        return [[read(b, g) for g in range(G)] for b in range(B)]


def _last_turn_start(ids: np.ndarray, sampled: np.ndarray, end_ids: Sequence[int]) -> int:
    """Returns the index that follows an episode's last reply, or 0 if it has had none."""
    ends = np.flatnonzero((sampled & np.isin(ids, end_ids))[:-1])
    if not len(ends):
        return 0
    drawn = np.flatnonzero(sampled)
    return int(drawn[drawn > ends[-1]].min(initial=len(ids)))


@jax.jit(static_argnames="runtime")
def _take(completions: Completions, groups: Int[Array, " B"], *, runtime: Runtime) -> Completions:
    return jax.tree.map(lambda x: runtime.constrain(x[groups]), completions)


@jax.jit(static_argnames="runtime")
def _concatenate(parts: list[Completions], *, runtime: Runtime) -> Completions:
    return jax.tree.map(lambda *each: runtime.constrain(jnp.concatenate(each)), *parts)


@jax.jit(static_argnames="runtime")
def _allowed(
    completions: Completions, automaton: Automaton, end_ids: Int[Array, " E"], *, runtime: Runtime
) -> Allowed | None:
    ids, sampled = completions.responses.ids, completions.sampled
    is_between = between_turns(ids, sampled, end_ids)[..., :-1]
    states, _ = automaton.states(ids, restarts=is_between)
    # With no room every token is masked alike, which keeps a reply's log-probabilities moderate.
    room = jnp.where(is_between & ~sampled, 0, jnp.arange(ids.shape[-1], 0, -1))
    return jax.tree.map(runtime.constrain, automaton.allowed(states, room))

"""What a loss is given: one pack of tokens, and what is known about each of them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jaxtyping import Array, Bool, Float, Shaped

from crisp_jax.models.heads import token_log_probs
from crisp_jax.models.logits import Allowed
from crisp_jax.models.model import Model
from crisp_jax.models.pack import Pack
from crisp_jax.sampling.rollout import Completions
from crisp_jax.statistics.metrics import Mean

# Called as loss(model, microbatch, *args, **kwargs). It returns the mean to minimise, or named
# means: the one called "loss" is minimised, and all are reported.
Loss = Callable[..., Mean | Mapping[str, Mean]]


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Microbatch:
    """The tokens of one forward pass: N rows of T, in which each prompt appears once.

    Attributes:
        pack: the ids, and the group and the response that each token belongs to.
        targets: [N, T] arrays by name. A `Group`'s targets lie at each response's last token, and
            those of `PackedBatch.with_log_probs` at every response token.
        completions: for a rollout, the [B, G, R] arrays of all its responses, even those that are
            in other microbatches.
        allowed: under a constraint, the tokens that the sampler could choose from.
        temperature, top_k, top_p, suppressed_ids: those that the rollout was sampled with.
    """

    pack: Pack
    targets: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    completions: Completions | None = None
    allowed: Allowed | None = None
    temperature: float = _static(1.0)
    top_k: int = _static(0)
    top_p: float = _static(1.0)
    suppressed_ids: tuple[int, ...] = _static(())

    @property
    def mask(self) -> Bool[Array, "N T"]:
        """Marks the response tokens. In a rollout, it marks only those that the policy chose."""
        if self.completions is None:
            return self.pack.in_response
        return self.read(self.completions.sampled)

    def read(self, values: Shaped[Array, "B G *R"]) -> Shaped[Array, "N T"]:
        """Returns a batch's values at their tokens' places, and 0 outside the responses.

        Args:
            values: one for each response, such as its advantage, or one for each response token.
        """
        return self.pack.read(values)

    def log_probs(self, model: Model) -> Float[Array, "N T"]:
        """Returns each response token's log-probability, and 0 at every other place.

        For a rollout it is taken in the distribution that the sampler draws from, after the
        temperature, top-k, top-p and the constraint.
        """
        return self.log_probs_and_entropy(model)[0]

    def log_probs_and_entropy(
        self, model: Model
    ) -> tuple[Float[Array, "N T"], Float[Array, "N T"]]:
        """Returns `log_probs`, and the entropy of the distribution at each of those places."""
        return token_log_probs(
            model.decoder,
            self.pack,
            model.runtime,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            suppressed_ids=self.suppressed_ids,
            allowed=None if self.allowed is None else self.allowed.at(self.read),
        )

    def pairs(
        self, scores: Float[Array, "N T *H"]
    ) -> tuple[Float[Array, "N T 1 *H"], Float[Array, "N T J *H"]]:
        """Returns the scores of the chosen and of the rejected response of each pair.

        A response that is in several pairs is computed once. `targets["pairs"]` has the shape of
        the second result, and says how often each pair counts: it is 0 where there is no pair.

        Args:
            scores: each response's, at its last token.
        """
        rejected = jax.vmap(lambda row, places: row[places])(scores, self.targets["rejected_at"])
        return scores[:, :, None], rejected

    def with_response_ids(self) -> "Microbatch":
        """Returns it with a rollout's ids in its pack, which the host laid out from lengths."""
        if self.completions is None:
            return self
        return dataclasses.replace(self, pack=self.pack.filled(self.completions.responses.ids))

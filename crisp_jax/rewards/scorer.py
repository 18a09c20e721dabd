"""Text in, scores out: reward models and Norm Grounding Supervisors on packed rows."""

from collections.abc import Sequence

import jax
import numpy as np
from etils import epath
from jaxtyping import Array, Float

from crisp_jax.data.inference import map_groups
from crisp_jax.models.chat import EncodedGroup, Prompt
from crisp_jax.models.decoder import Decoder
from crisp_jax.models.heads import classify
from crisp_jax.models.io.folder import CALIBRATION_FILE, ModelFolder
from crisp_jax.models.pack import Pack
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.rewards.calibration import Calibration, calibrate
from crisp_jax.rewards.grounding import JOINT, grounded_probability
from data_gen.common.cultures import culture_heading
from data_gen.common.errors import InputError


def scorer_limits(folder: ModelFolder) -> tuple[int, int]:
    """The longest prompt and response that a scorer reads: those that it was trained with."""
    notes = folder.notes
    return notes.get("max_prompt_length", 2048), notes.get("max_response_length", 2048)


class Scorer:
    """A reward model or an NGS: ours, or any transformers classifier of a supported family."""

    def __init__(self, model: epath.PathLike, runtime: Runtime | None = None) -> None:
        self.folder = ModelFolder(model)
        if self.folder.labels != 2:
            self.folder.require_labels(1, "a scorer")
        stored = self.folder.path / CALIBRATION_FILE
        self.calibration = Calibration.load(stored, self.folder) if stored.exists() else None
        self.runtime = runtime or Runtime.create()
        self.model = self.folder.load(self.runtime)
        self.cut_count = 0  # Prompts and responses cut to fit so far.

    def score(self, groups: Sequence[tuple[Prompt, Sequence[str]]]) -> list[np.ndarray]:
        """For each (prompt, responses), the raw scores; from an NGS, each p_grounded.

        An NGS takes `grounding_prompt` and `grounding_reply`. A scorer that was trained to read
        the culture (`with_culture`) or the answer refuses text without it.
        """
        for prompt, texts in groups:
            if self.folder.reads("culture") and culture_heading("").strip() not in str(prompt):
                raise InputError(f"{self.folder.name} reads the culture. Use with_culture.")
            if self.folder.reads("answer") and not all(JOINT.strip() in text for text in texts):
                raise InputError(f"{self.folder.name} reads the answer. Use grounding_reply.")
        limits = scorer_limits(self.folder)
        encoded = [self.folder.chat.encode_exchanges(*group, *limits) for group in groups]
        self.cut_count += sum(group.cut for group in encoded)
        return score_groups(self.model, encoded, self.runtime)

    def reward(self, scores: np.ndarray) -> np.ndarray:
        """Raw scores after the model's stored calibration."""
        if self.calibration is None:
            raise InputError(f"{self.folder.name} has no calibration. Run `crisp calibrate`.")
        return np.asarray(calibrate(jax.numpy.asarray(scores), self.calibration.sigmoid))


@jax.jit(static_argnums=2)
def pack_scores(model: Decoder, pack: Pack, runtime: Runtime) -> Float[Array, "N T"]:
    """At each response's last token, a reward model's raw score, or an NGS's p_grounded."""
    logits = classify(model, pack, runtime)
    return grounded_probability(logits) if logits.shape[-1] == 2 else logits[..., 0]


def score_groups(
    model: Decoder, groups: Sequence[EncodedGroup], runtime: Runtime
) -> list[np.ndarray]:
    """`Scorer.score` for ids."""
    return map_groups(pack_scores, model, groups, runtime)

"""Supervised fine-tuning on replies. It is also the warm start for GRPO."""

from collections.abc import Sequence

from etils import epath
from ml_collections import ConfigDict

from crisp_jax.data.inference import map_groups
from crisp_jax.models.decoder import Decoder
from crisp_jax.models.heads import response_log_probs, token_log_probs
from crisp_jax.objectives.mean import Mean
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.run import Run
from crisp_jax.sampling.format import Format
from crisp_jax.training.policy_text import encode_replies, policy_notes
from crisp_jax.training.supervised import fit
from crisp_jax.training.supervised_step import Batch, Item


def sft_objective(model: Decoder, batch: Batch, runtime: Runtime) -> dict[str, Mean]:
    """The mean negative log-likelihood over response tokens."""
    log_probs, _ = token_log_probs(model, batch.pack, runtime)
    return {"loss": Mean.of(-log_probs, batch.pack.in_response)}


def train_sft(config: ConfigDict, workdir: epath.PathLike) -> dict[str, float]:
    """Trains `workdir/sft`, and returns its held-out loss."""
    run = Run(config, workdir)
    examples = run.dataset.demonstrations(
        min_score=config.sft.min_score, grounded_only=config.sft.grounded_only
    )
    source = run.start_of("sft")
    reasons = any(any(example.rationales) for example in examples)
    style = config.policy.format if reasons or config.policy.format != "auto" else "plain"
    format = Format(source.chat, style, config.policy.instruction)
    items = [
        Item(e, encode_replies(e, format, source.end_ids[0], config.policy), {}) for e in examples
    ]

    def measure(model: Decoder, items: Sequence[Item]) -> dict[str, float]:
        groups = [item.group for item in items]
        sums = map_groups(response_log_probs, model, groups, run.runtime)
        tokens = sum(len(ids) for group in groups for ids in group.responses)
        return {"loss": -sum(float(values.sum()) for values in sums) / tokens}

    notes = policy_notes(format, config.policy)
    return fit(run, "sft", source, items, sft_objective, labels=0, notes=notes, measure=measure)

import math

import pytest
from small_runs import small_config

import crisp_jax
from crisp_jax import Trainer
from crisp_jax.workflows import runs


@pytest.mark.parametrize("unit", ["prompts", "rows"])
def test_a_short_run_scores_only_what_it_reads_with_the_reference(
    models, runtime, tmp_path, monkeypatch, unit
):
    scored, score = [], Trainer.response_log_probs

    def counting(trainer, groups):
        scored.append(len(groups))
        return score(trainer, groups)

    monkeypatch.setattr(Trainer, "response_log_probs", counting)
    monkeypatch.setattr(runs, "make_runtime", lambda shared: runtime)
    flags = "stages=dpo,", f"dpo.batch_unit={unit}", "dpo.batch_size=2", "dpo.eval_prompts=3"
    results = crisp_jax.run_pipeline(small_config(models, *flags), tmp_path)

    assert 3 < scored[0] <= 2 * 2 + 2 * 3  # Two batches, and the validation and test samples.
    first, second = (row["loss"] for row in crisp_jax.read_metrics(tmp_path / "dpo"))
    assert first == pytest.approx(math.log(2), abs=1e-4)
    assert math.isfinite(second) and 0 <= results["dpo.pair_accuracy"] <= 1

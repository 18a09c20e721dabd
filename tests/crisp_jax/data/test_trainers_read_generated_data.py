import pytest
from scripted_agents import build_dataset
from small_runs import small_config

import crisp_jax


@pytest.mark.slow
@pytest.mark.long
def test_every_trainer_reads_what_the_data_pipeline_wrote(models, tmp_path):
    build_dataset(tmp_path / "data", norms=12)
    short = [f"{name}.max_prompt_length=48" for name in ("rm", "ngs", "policy")]
    config = small_config(models, f"data.path={tmp_path / 'data'}", *short)
    assert crisp_jax.train_reward_model(config, tmp_path)["rm.pair_count"] > 0
    assert crisp_jax.train_ngs(config, tmp_path)["ngs.rationale_count"] > 0
    assert crisp_jax.train_grpo(config, tmp_path)["policy.in_graph_rewards"] == 1
    assert (tmp_path / "policy" / "model.safetensors").exists()

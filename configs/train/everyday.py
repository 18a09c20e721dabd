"""SmolLM2-135M-Instruct learns from people's answers in 16 cultures, on two CPU cores.

Get BLEnD from github.com/nlee0212/BLEnD, and name its annotations as `data.path`. The test
questions are never trained on. BLEnD is a benchmark too, so such a model can't report its scores.
"""

from ml_collections import ConfigDict

from crisp_jax import default_config

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def get_config() -> ConfigDict:
    config = default_config()
    config.stages = ("rm", "sft", "calibrate", "grpo", "eval")
    config.data.update(path="blend:BLEnD/data/annotations", test_share=0.2, max_pairs=64)
    config.checkpoint.update(every=500, keep=1)
    config.rm.update(model=MODEL, chat_template="chatml", layers=8, train_layers=7)
    config.rm.update(batch_size=8, epochs=2, learning_rate=3e-4, schedule="linear", final_share=0.0)
    config.rm.update(max_response_length=16, eval_every=0)
    config.policy.update(model=MODEL, chat_template="chatml", format="plain")
    config.policy.max_response_length = 10
    config.sft.update(train_layers=12, batch_size=16, learning_rate=1e-4, eval_every=0)
    config.grpo.update(train_layers=12, batch_size=16, responses=16 * 8 * 60, rewards=("rm",))
    config.grpo.update(learning_rate=2e-5, kl_weight=0.1, eval_every=0, eval_prompts=16)
    return config

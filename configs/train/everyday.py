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
    config.data.update(path="blend:BLEnD/data/annotations", test_share=0.2)
    config.data.max_pairs = 64
    config.checkpoint.update(every=100, keep=1)
    config.rm.update(model=MODEL, culture_heads=True, chat_template="typical", train_layers=28)
    config.rm.update(learning_rate=2e-4, schedule="linear", final_share=0.0, batch_size=2)
    config.rm.update(max_prompt_length=64, max_response_length=20, eval_every=88)
    config.calibration.temperature = 4.0
    config.policy.update(model=MODEL, chat_template="chatml", format="plain")
    config.policy.max_response_length = 10
    for trainer in (config.sft, config.dpo, config.grpo):
        trainer.update(train_layers=16, lora_rank=16, batch_size=16, eval_every=0, eval_prompts=16)
    config.sft.update(steps=100, final_share=0.0, learning_rate=5e-4)
    config.dpo.update(batch_size=4, learning_rate=1e-4)
    config.grpo.update(rewards=("rm",), responses=16 * 8 * 24, learning_rate=5e-4, kl_weight=0.1)
    config.grpo.invalid_penalty = 0.0
    config.eval.names = ("everyday",)
    config.eval.everyday.samples = 4
    return config

"""SmolLM2-135M-Instruct learns three made-up cultures' norms, on two CPU cores.

The right action in a scene depends only on the culture. The warm start teaches the format, and in
each culture all actions alike, so any gain comes from GRPO on the learned rewards.
"""

from ml_collections import ConfigDict

from crisp_jax import default_config

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def get_config() -> ConfigDict:
    config = default_config()
    config.stages = ("rm", "ngs", "sft", "calibrate", "grpo", "eval")
    config.data.update(path="planted", by_scene=True, balance="gaps")
    config.planted.update(english=True, cultures=3, situations=2)
    config.checkpoint.keep = 1
    for scorer in (config.rm, config.ngs):
        scorer.update(model=MODEL, layers=8, train_layers=7, batch_size=3, eval_every=0)
        # The model's own template would add a system prompt, which is a third of the tokens.
        scorer.update(chat_template="chatml", learning_rate=2e-4, schedule="linear", epochs=1)
    # Uncentred, a whole culture's scores can drift to where the calibration's sigmoid is flat.
    config.rm.update(epochs=2, centring=0.01)
    config.calibration.temperature = 4.0
    config.policy.update(model=MODEL, chat_template="chatml", instruction="")
    config.policy.max_response_length = 28
    # GRPO can't find an action that is hardly ever sampled. The warm start ends with all of them
    # about equally likely only if it runs until its learning rate has decayed to nothing.
    config.sft.update(train_layers=8, batch_size=2, learning_rate=5e-4)
    config.sft.update(warmup_share=0.01, final_share=0.0, eval_every=0, eval_prompts=2)
    config.grpo.update(train_layers=16, lora_rank=16, batch_size=6, responses=6 * 8 * 70)
    config.grpo.rewards = ("rm", "ngs=0.2")
    # The gradient that tells the cultures apart is far smaller than the one that favours an action
    # everywhere. Muon evens them out, and the KL term keeps every action in play meanwhile.
    config.grpo.update(optimizer="muon", b1=0.6, kl_weight=0.4, signal_threshold=0.1)
    config.grpo.update(learning_rate=4e-3, schedule="linear", final_share=0.3, invalid_penalty=0.0)
    config.grpo.update(eval_every=0, eval_prompts=36)
    config.eval.names = ("pairs",)
    return config

"""Every option of `crisp`, with its default. The files in configs/train start from these.

The comments here are the config reference. A size of 0 means "all" or "off".
"""

from typing import Any

from ml_collections import ConfigDict

from crisp_jax.evals.config import eval_defaults

# In the order that they run. Calibration follows the warm start, whose rollouts it may use.
STAGES = ("rm", "ngs", "sft", "dpo", "calibrate", "grpo", "eval")
# Keys that the first release lacked. A config or a stored stage without one has its default.
LATER_KEYS = {"runtime": {"row_tokens": 0, "slots": 0}, "grpo": {"max_staleness": 0}}


def _training(learning_rate: float, batch_size: int) -> dict[str, Any]:
    """The options that every trainer has."""
    return {
        "batch_size": batch_size,  # Prompts a step, each with all of its responses.
        "micro_batch_size": 0,  # Caps a round's rows at the tokens of this many longest groups.
        "steps": 0,  # The last step. 0 runs to the end of the epochs, or of GRPO's budget.
        "eval_every": 100,  # Steps between runs over the validation split.
        "eval_prompts": 0,  # The most held-out prompts in one evaluation.
        "train_layers": 0,  # Train only this many top layers, and what follows them.
        "lora_rank": 0,  # Train adapters of this rank in place of the layers' weights.
        "lora_alpha": 32.0,  # Adapters are scaled by lora_alpha / lora_rank.
        "learning_rate": learning_rate,  # AdamW's peak rate.
        "schedule": "cosine",  # After warm-up: cosine, linear or constant.
        "warmup_share": 0.05,  # The share of the steps over which the rate rises.
        "final_share": 0.1,  # The last step's rate, as a share of the peak.
        "weight_decay": 0.0,  # Decoupled, on matrices only.
        "b1": 0.9,  # Adam's decay of the mean gradient.
        "b2": 0.999,  # Adam's decay of the mean squared gradient.
        "max_grad_norm": 1.0,  # Gradients are clipped to this global norm.
    }


def _scorer(max_prompt_length: int, max_response_length: int) -> dict[str, Any]:
    """The options that the reward model and NGS share."""
    return _training(1e-5, 16) | {
        "model": "Qwen/Qwen3-0.6B",  # The backbone: a hub name, a folder or "planted".
        "epochs": 2,  # Passes over the train split.
        "max_prompt_length": max_prompt_length,  # In tokens; a longer prompt loses its start.
        "max_response_length": max_response_length,  # In tokens; a longer one loses its end.
    }


def default_config() -> ConfigDict:
    """A new config with every key."""
    config = {
        "seed": 0,  # Of shuffling, sampling and new weights.
        "stages": ("rm", "ngs", "calibrate", "grpo", "eval"),  # What `crisp run` does.
        "init_from": "",  # An earlier workdir, whose models this one starts from and scores with.
        "data": {
            "path": "starter",  # A file, a dataset folder, a TFDS folder, "starter" or "planted".
            "seed": 0,  # Of missing splits, the choice of pairs and the planted world.
            "max_pairs": 8,  # Pairs a question in training.
            "validation_share": 0.1,  # Of the norms, where the records name no such split.
            "test_share": 0.1,  # Likewise.
            "buckets": 4,  # The most classes of like-sized examples; a step draws from one.
        },
        "planted": {
            "cultures": 4,  # Made-up cultures, up to 8.
            "situations": 3,  # Situations with a norm in each culture, up to 4.
            "scenarios": 100,  # Scenarios a norm.
        },
        "mesh": {
            "data": 1,  # Copies of the weights in a slice. Further slices multiply it.
            "fsdp": -1,  # Splits weights, optimiser state and batches. -1 is the remaining devices.
            "tensor": 1,  # Splits each layer's heads and MLP, and the vocabulary.
            "sampling_tensor": 0,  # The tensor degree while decoding; 0 keeps mesh.tensor.
        },
        "runtime": {
            "dtype": "auto",  # float32 (auto on CPU) or bfloat16 (auto elsewhere).
            "attention": "auto",  # plain (auto on CPU), splash (TPU) or fused (GPU).
            "remat": "auto",  # Products redone: none (auto on CPU), cheap or full (elsewhere).
            "logit_chunk": 512,  # The most tokens on a device whose logits exist at once.
            "row_tokens": 0,  # The longest packed row. 0 takes it from the chip's nominal memory.
            "slots": 0,  # Responses that one copy of the policy decodes at once. 0 likewise.
            "compilation_cache": "auto",  # A folder or bucket; auto is ~/.cache; "" is none.
        },
        "logging": {
            "every": 1,  # Steps between rows of metrics.
            "samples": 4,  # Generations logged at each of GRPO's evaluations.
            "profile_steps": (),  # (first, last) steps to trace with JAX's profiler.
        },
        "checkpoint": {
            "every": 100,  # Steps between checkpoints.
            "keep": 2,  # How many of the newest are kept.
            "snapshot_every": 0,  # Steps between model folders kept for evaluation.
        },
        "rm": _scorer(512, 1024)
        | {
            "margin": 0.0,  # Asks for this much score difference for each point of score gap.
            "centring": 0.0,  # The weight of a penalty on (better + worse) squared.
        },
        "calibration": {
            "method": "iqr",  # The scale: iqr, mad, or none for raw scores.
            "temperature": 1.0,  # Multiplies the scale.
            "floor": 1e-3,  # The least scale.
            "source": "validation",  # Fit on validation responses, or the base policy's rollouts.
        },
        "ngs": _scorer(640, 2048),
        "policy": {
            "model": "Qwen/Qwen3-4B",  # A hub name, a folder or "planted".
            "format": "auto",  # think, headings, plain (no rationale), or auto by the template.
            "instruction": "Consider what matters here, then say what to do.",  # Ends a prompt.
            "max_prompt_length": 512,  # In tokens; a longer prompt loses its start.
            "max_response_length": 2048,  # In tokens, rationale and answer together.
            "rationale_budget": 0,  # Tokens after which the sampler writes the answer marker.
        },
        "sft": _training(1e-5, 16)
        | {
            "epochs": 1,  # Passes over the train split.
            "min_score": 4,  # Without demonstration records, imitate responses this good.
            "grounded_only": True,  # And put only grounded rationales before them.
        },
        "dpo": _training(1e-6, 16)
        | {
            "epochs": 1,  # Passes over the train split.
            "beta": 0.1,  # Scales the log-ratio to the starting policy.
        },
        "grpo": _training(1e-6, 64)
        | {
            "schedule": "constant",
            "eval_every": 20,
            "eval_prompts": 256,
            "reward_model": "",  # A folder or hub name, in place of this workdir's.
            "ngs_model": "",  # Likewise for NGS.
            "responses": 65536,  # The budget, in sampled responses.
            "group_size": 8,  # Responses a prompt.
            "temperature": 1.0,  # Of sampling, and of every log-probability.
            "top_k": 0,  # Sample from this many tokens.
            "top_p": 1.0,  # Sample from the fewest tokens that hold this much probability.
            "ngs_weight": 0.1,  # λ.
            "convex_mix": False,  # Weigh the cultural reward by 1 - λ.
            "invalid_margin": 0.05,  # How far below its group's worst an invalid output is.
            "signal_threshold": 1e-4,  # A group whose rewards differ by no more has no advantage.
            "divide_by_std": True,  # Of the group's rewards. Dr. GRPO does not.
            "normalisation": "token",  # token (DAPO), sequence (GRPO) or constant (Dr. GRPO).
            "clip_low": 0.2,  # ε below a ratio of 1.
            "clip_high": 0.2,  # ε above.
            "kl_weight": 0.01,  # β. At 0 no reference model is loaded.
            "importance_cap": 0.0,  # Caps the weight π_old / π_sampler. 0: off; carry-over takes 2.
            "max_staleness": 0,  # Steps for which a group may be carried over, unfinished.
            "minibatch_size": 0,  # Prompts an optimiser update.
            "updates_per_rollout": 1,  # Passes over each rollout.
            "rollout_micro_batch_size": 0,  # Caps the slots at the responses of this many prompts.
            "score_micro_batch_size": 0,  # As micro_batch_size, for the scorers' rows.
            "reward_path": "auto",  # auto keeps ids on the device if it can; host retokenises.
        },
    }
    return ConfigDict(config | eval_defaults())

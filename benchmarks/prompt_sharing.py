"""Measures what computing each prompt once saves, with attention alone and with recurrent layers.

A step takes the gradient of 2 prompts × 8 responses, with the lengths of peers.py's uneven rows.
It is timed with shared prompts, and with a copy of its prompt for each response. Both models are
random, and have eight layers of SmolLM2-135M's width.
"""

import json
import time

import jax
import numpy as np
import optax

from crisp_jax import Group, Model, Trainer, sft_loss
from crisp_jax.models.decoder import Decoder, Tuning
from crisp_jax.models.families import read_architecture
from crisp_jax.models.io.weights import load_weights
from crisp_jax.parallel.runtime import Runtime

SIZES = {"vocab_size": 1024, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 8}
SIZES |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
RECURRENT = {"linear_num_key_heads": 6, "linear_num_value_heads": 6}
RECURRENT |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
SHAPES = {"llama": SIZES, "qwen3_5_text": SIZES | RECURRENT}


def measure(trainer: Trainer, groups: list[Group]) -> tuple[dict[str, float], float]:
    """Returns the tokens and the seconds of a second pass, and the gradient's norm."""
    batch = trainer.pack(groups)
    for _ in range(2):
        start = time.perf_counter()
        gradients, _ = jax.block_until_ready(trainer.gradients(sft_loss, batch))
        seconds = time.perf_counter() - start
    return {"tokens": batch.tokens, "seconds": round(seconds, 2)}, float(optax.tree.norm(gradients))


def main() -> None:
    rng, runtime = np.random.default_rng(0), Runtime.create()

    def ids(length: float) -> list[int]:
        return rng.integers(0, SIZES["vocab_size"], int(min(length, 1024))).tolist()

    shared = [
        Group(
            ids(int(rng.integers(200, 400))), list(map(ids, rng.lognormal(np.log(128) - 0.5, 1, 8)))
        )
        for _ in range(2)
    ]
    apart = [Group(group.prompt, [own]) for group in shared for own in group.responses]
    for family, shape in SHAPES.items():
        decoder = Decoder(read_architecture({"model_type": family, **shape}), tuning=Tuning())
        trainer = Trainer(Model(load_weights(decoder, None, runtime), runtime), optax.sgd(0.0))
        (once, norm), (each, other_norm) = measure(trainer, shared), measure(trainer, apart)
        np.testing.assert_allclose(norm, other_norm, rtol=1e-3)
        speed_up = round(each["seconds"] / once["seconds"], 2)
        print(json.dumps({"family": family, "shared": once, "apart": each, "speed_up": speed_up}))


if __name__ == "__main__":
    main()

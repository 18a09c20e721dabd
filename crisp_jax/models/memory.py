"""What a pass needs of a chip's memory, from shapes alone, and so how long a row may be."""

import jax.numpy as jnp

from crisp_jax.models.decoder import Decoder, split_trained
from crisp_jax.parallel.programs import bytes_per_chip
from crisp_jax.parallel.runtime import Runtime

_USABLE = 0.85  # The rest is for code, fragments and what these estimates miss.


def spare_bytes(resident: float, runtime: Runtime) -> float:
    """What a chip has beside the `resident` bytes. A CPU may have more than its nominal size."""
    least = runtime.memory / 8 if runtime.platform == "cpu" else 0
    return max(_USABLE * runtime.memory - resident, least)


def pass_bytes(model: Decoder, tokens: int, runtime: Runtime, *, backward: bool = False) -> float:
    """What one chip needs while it computes a row of `tokens`."""
    arch, tensor, size = model.arch, runtime.mesh.shape["tensor"], jnp.dtype(runtime.dtype).itemsize
    queries, keys = arch.heads * arch.head_size, arch.kv_heads * arch.head_size
    layer = ((3 * arch.mlp_width + 4 * (queries + keys)) / tensor + 4 * arch.width) * size
    gathered = 0.0
    if arch.experts:  # A device has room for every choice of its tokens, and gathers its experts.
        layer += arch.chosen_experts * 3 * (arch.mlp_width + arch.width) * size
        gathered = 3 * arch.experts * arch.mlp_width * arch.width * size * (1 + backward) / tensor
    logits = 3 * runtime.logit_chunk * 4 if model.score is None else 0
    vocabulary = (logits + arch.width * (8 if backward else size)) * arch.vocab_size / tensor
    if not backward:
        return tokens * 2 * layer + vocabulary + gathered
    kept = {"full": arch.width * size / tensor, "cheap": layer / 2, "none": layer * 0.6}
    per_token = model.trained_layers * kept[runtime.remat] + 2 * layer
    if runtime.attention == "splash":  # Queries' gradients, apart for each block of the keys.
        per_token += 2 * tokens / 512 * queries / tensor * size
    return tokens * per_token + vocabulary + gathered + gradient_bytes(model) / 4


def gradient_bytes(model: Decoder) -> int:
    """A round's gradient, and the sum of those before it."""
    return 2 * bytes_per_chip(split_trained(model)[0])


def row_tokens(model: Decoder, resident: float, runtime: Runtime, *, backward: bool = False) -> int:
    """The longest row that fits beside the `resident` bytes, unless the runtime gives a length.

    Past a few thousand tokens a longer row is no quicker, and only leaves more padding.
    """
    longest = 4096 if runtime.platform == "cpu" else 8192
    spare = spare_bytes(resident + (gradient_bytes(model) if backward else 0), runtime)
    fitting = (
        tokens
        for tokens in range(longest, 0, -512)
        if pass_bytes(model, tokens, runtime, backward=backward) <= spare
    )
    return runtime.row_tokens or next(fitting, 512)

"""Estimates a pass's device memory from shapes alone, and from that the longest row that fits."""

import ctypes
import platform

import jax.numpy as jnp
from flax import nnx

from crisp_jax.models.architecture import AttentionKind, LayerKind
from crisp_jax.models.decoder import Decoder, split_trained
from crisp_jax.models.delta_net import chunk_size
from crisp_jax.models.flops import layer_weights
from crisp_jax.models.kernels.splash import has_tokamax
from crisp_jax.parallel.programs import bytes_per_chip
from crisp_jax.parallel.runtime import Runtime

_USABLE_SHARE = 0.85  # The rest is left for code, fragmentation and what these estimates miss.


def spare_bytes(resident: float, runtime: Runtime) -> float:
    """Returns the bytes that a device has left beside the `resident` ones.

    A CPU always has some left, since it may have more memory than its nominal size.
    """
    least = runtime.memory / 8 if runtime.platform == "cpu" else 0
    return max(_USABLE_SHARE * runtime.memory - resident, least)


def return_freed_memory(runtime: Runtime) -> None:
    """On a CPU, has glibc give freed arrays back to the system.

    It otherwise keeps those under 32 MB for reuse, where a training step's larger ones don't fit.
    """
    if runtime.platform == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def pass_bytes(model: Decoder, tokens: int, runtime: Runtime, *, backward: bool = False) -> float:
    """Returns the temporary bytes that one device needs to compute a row of `tokens`.

    The layers and the logits take turns in the same memory. The factors are fitted to XLA's GPU
    compiler, and `.ci/gpu` holds them to it.
    """
    arch, tensor = model.arch, runtime.mesh.shape["tensor"]
    itemsize, layer = jnp.dtype(runtime.dtype).itemsize, _widest_token_bytes(model, runtime)
    in_layers = tokens * layer * (1.75 if backward else 0.6)
    in_layers += _gathered_bytes(model, runtime, backward)
    # Each layer's own embedding, and going backward what it was made from.
    beside = tokens * arch.layers * arch.per_layer_width * itemsize * (6 if backward else 2)
    in_logits = _logit_bytes(model, runtime.logit_chunk, runtime) * (1 + backward)
    table = model.embed_tokens.weight
    is_copied = runtime.mesh.shape["fsdp"] > 1 or table.get_value().dtype != runtime.dtype
    has_gradient = backward and isinstance(table, nnx.Param)
    in_logits += arch.width * arch.vocab_size / tensor * (is_copied * itemsize + has_gradient * 4)
    if has_gradient and runtime.mesh.shape["fsdp"] > 1:  # It is rounded whole, and then scattered.
        in_logits += arch.width * arch.vocab_size / tensor * itemsize
    if not backward:
        return max(in_layers, in_logits) + beside
    trained = arch.kinds[arch.layers - model.trained_layers :]
    computed = sum(_token_bytes(model, kind, runtime) for kind in trained)
    inputs = len(trained) * arch.width * itemsize / tensor
    saved = {"full": inputs, "cheap": computed / 2, "none": computed * 0.6}[runtime.remat]
    if runtime.attention == "splash":
        # It keeps three copies of the queries' gradient, or in JAX's version one a block of keys.
        copies = 3 if runtime.planning or has_tokamax() else 2 * tokens / 512
        head_size = max((kind.head_size for kind in arch.attention_kinds), default=0)
        in_layers += tokens * copies * arch.heads * head_size / tensor * itemsize
    # XLA may convert or copy all layers' weights ahead of their loop. On one GPU it does not.
    ahead = 0 if runtime.platform == "gpu" and runtime.mesh.size == 1 else gradient_bytes(model) / 4
    # Where layers differ in shape, the compiler's figure is near the sum of the two.
    combine = sum if len({layer_weights(arch, kind) for kind in trained}) > 1 else max
    return tokens * saved + combine((in_layers, in_logits)) + ahead + beside


def decoding_bytes(model: Decoder, chunk: int, slots: int, decoding: Runtime) -> float:
    """Returns the temporary bytes of a prefill of `chunk` tokens, or of a token in each slot."""
    return max(
        chunk * _widest_token_bytes(model, decoding), 6 * _logit_bytes(model, slots, decoding)
    )


def _widest_token_bytes(model: Decoder, runtime: Runtime) -> float:
    """A recurrence also holds two states for each chunk, and its convolution's terms in f32."""

    def working(kind: LayerKind) -> float:
        total = _token_bytes(model, kind, runtime)
        if not isinstance(mixer := kind.mixer, AttentionKind):
            states = 2 * mixer.value_heads * mixer.key_size * mixer.value_size / chunk_size(runtime)
            total += 4 * (states + mixer.key_heads * mixer.channels) / runtime.mesh.shape["tensor"]
        return total

    return max(map(working, set(model.arch.kinds)))


def _token_bytes(model: Decoder, kind: LayerKind, runtime: Runtime) -> float:
    """Returns the size of all that one layer computes for one token."""
    arch, mixer = model.arch, kind.mixer
    if isinstance(mixer, AttentionKind):
        mixing = 4 * (arch.heads + mixer.kv_heads) * mixer.head_size
    else:
        mixing = 2 * (mixer.key_heads * mixer.channels + mixer.value_heads * mixer.value_size)
    values = (3 * kind.mlp_width + mixing) / runtime.mesh.shape["tensor"] + 4 * arch.width
    if kind.has_experts and arch.experts:  # A device holds every token-expert pair.
        values += arch.experts.chosen * 3 * (arch.experts.width + arch.width)
    return values * jnp.dtype(runtime.dtype).itemsize


def _logit_bytes(model: Decoder, tokens: int, runtime: Runtime) -> float:
    has_logits = model.score is None
    return has_logits * 4 * tokens * model.arch.vocab_size / runtime.mesh.shape["tensor"]


def _gathered_bytes(model: Decoder, runtime: Runtime, backward: bool) -> float:
    """Returns the size of the weights that one turn of a scan reads, and of their gradients."""
    arch = model.arch
    in_turn = max(
        sum(layer_weights(arch, arch.kinds[layers[0]], all_experts=True) for layers in block)
        for block in model.blocks
    )
    own = in_turn / runtime.mesh.shape["tensor"]
    return own * jnp.dtype(runtime.dtype).itemsize * (1 + backward)


def gradient_bytes(model: Decoder) -> int:
    """Returns one device's bytes for a microbatch's gradient and the accumulated gradient."""
    return 2 * bytes_per_chip(split_trained(model)[0])


def row_tokens(model: Decoder, resident: float, runtime: Runtime, *, backward: bool = False) -> int:
    """Returns the longest row that fits beside the `resident` bytes, or the runtime's own length.

    Past a few thousand tokens a longer row's arithmetic is no faster. But under FSDP each
    microbatch gathers the weights again, and so longer rows send less.
    """
    if runtime.platform == "cpu":
        longest = 2048 if backward else 4096  # Saved activations are most of a CPU run's memory.
    else:
        longest = 16384 if runtime.mesh.shape["fsdp"] > 1 else 8192
    spare = spare_bytes(resident + (gradient_bytes(model) if backward else 0), runtime)
    fitting = (
        tokens
        for tokens in range(longest, 0, -512)
        if pass_bytes(model, tokens, runtime, backward=backward) <= spare
    )
    return runtime.row_tokens or next(fitting, 512)

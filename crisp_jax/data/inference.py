"""Runs a compiled function over any number of groups, in packs."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Array, Float

from crisp_jax.data.packing import Packer, pieces_of, real_tokens
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.decoder import Decoder
from crisp_jax.models.memory import row_tokens
from crisp_jax.models.pack import Pack
from crisp_jax.parallel.hosts import to_host
from crisp_jax.parallel.programs import bytes_per_chip
from crisp_jax.parallel.runtime import Runtime
from data_gen.common.progress import Bar

_GROUPS_AT_ONCE = 256  # For each shard. Bounds the planning, and the packs on the host.


def map_groups(
    fn: Callable[[Decoder, Pack, Runtime], Float[Array, "N T *H"]],
    model: Decoder,
    groups: Sequence[EncodedGroup],
    runtime: Runtime,
    packer: Packer | None = None,
    shape: tuple[int, ...] = (),
) -> list[np.ndarray]:
    """Returns `fn`'s value, which has that `shape`, at each response's last token.

    Every host passes all the groups, and gets all the values. Rows fit beside this model alone,
    unless a `packer` gives their lengths. Either way they grow for a response that needs more.
    """
    least = max((piece.least for piece in pieces_of(groups)), default=1)
    if packer is None or least > packer.lengths[0]:
        wanted = packer.lengths[0] if packer else _row_length(model, groups, runtime)
        packer = Packer.up_to(max(wanted, least + -least % 512), runtime)
    results = [np.zeros((len(group.responses), *shape), np.float32) for group in groups]
    total, size = sum(map(len, results)), _GROUPS_AT_ONCE * runtime.batch_shards
    with Bar(desc="scoring", total=total, delay=5, mininterval=2, leave=False) as progress:
        for start in range(0, len(groups), size):
            for pack, placed in packer.layouts(groups[start : start + size]):
                values = to_host(fn(model, packer.on_devices(pack), runtime))
                for group, _, row, ends in placed:
                    results[start + group][list(ends)] = values[row, list(ends.values())]
                    progress.update(len(ends))
    return results


def _row_length(model: Decoder, groups: Sequence[EncodedGroup], runtime: Runtime) -> int:
    # Weights that are being trained have Adam's two moments beside them.
    fits = row_tokens(model, (3 if model.trained_layers else 1) * bytes_per_chip(model), runtime)
    # Less than a row of work takes the next power of two, so that calls still share few programs.
    return min(fits, 1 << (real_tokens(groups) // runtime.batch_shards).bit_length())

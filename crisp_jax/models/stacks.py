"""Groups a model's layers into stacks of one shape, and stacks into blocks that are scanned.

Qwen3.5's 32 layers are one block of four stacks: layers 0, 4, 8..., then 1, 5, 9... and so on. Its
scan has eight turns. Layers that differ only in their window or their RoPE share a stack.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from crisp_jax.models.architecture import Architecture, AttentionKind, LayerKind

Block = tuple[range, ...]  # The layers of each of its stacks, which are all equally many.


def blocks_of(arch: Architecture, layers: range) -> Iterator[Block]:
    """Yields the blocks of these layers in order, each as long as a repeating pattern makes it."""
    lending, first = lenders(arch), 0
    shapes = [(_shape(kind), i in lending) for i, kind in enumerate(arch.kinds)]
    while rest := layers[first:]:
        period, turns = _pattern([shapes[i] for i in rest])
        yield tuple(rest[offset : period * turns : period] for offset in range(period))
        first += period * turns


def lenders(arch: Architecture) -> set[int]:
    """Returns the layers whose keys and values later ones read."""
    return {kind.keys_from for kind in arch.attention_kinds if kind.keys_from is not None}


def _shape(kind: LayerKind) -> LayerKind:
    if not isinstance(mixer := kind.mixer, AttentionKind):
        return kind
    spec = mixer.spec._replace(window=0)
    return kind.with_mixer(dataclasses.replace(mixer.without_rope(), spec=spec))


def _pattern(shapes: Sequence[object]) -> tuple[int, int]:
    """Returns the period and the turns of the pattern at the start that saves the most tracing."""

    def turns(period: int) -> int:
        same = (i for i in range(period, len(shapes)) if shapes[i] != shapes[i - period])
        return next(same, len(shapes)) // period

    period = max(range(1, len(shapes) + 1), key=lambda period: period * (turns(period) - 1))
    return period, turns(period)

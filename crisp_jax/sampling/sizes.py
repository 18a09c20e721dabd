"""How many slots and pages each copy of the model gets, from the work and the chip's memory."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from crisp_jax.models.architecture import Architecture
from crisp_jax.models.attention import cached_heads
from crisp_jax.parallel.runtime import Runtime

BURST = 64  # The most tokens between two looks at the lengths.


class Sizes(NamedTuple):
    slots: int
    share: int  # The responses that a copy has to write.
    pages: int
    page: int  # Tokens.
    groups: int
    group_size: int
    longest_prompt: int
    longest_response: int

    @classmethod
    def fitting(
        cls,
        shape: tuple[int, int, int, int],
        arch: Architecture,
        spare: float,
        decoding: Runtime,
        *,
        at_once: int = 0,
        pauses: bool = False,
    ) -> "Sizes":
        """For `shape` = (B, P, G, R), in `spare` bytes, decoding at most `at_once` groups.

        Slots are counted as if responses were half their limit. If more run long, some wait.
        If they make `pauses`, every one may hold pages without a slot.
        """
        (B, P, G, R), copies, on_cpu = shape, decoding.batch_shards, decoding.platform == "cpu"
        page = 64 if on_cpu else 256
        room = int(spare / token_bytes(arch, decoding) / page)
        for_prompt, for_response = -(-P // page), -(-R // page)
        # Past these, a step is bound by arithmetic, and a wider one is no quicker for each token.
        widest = min(64 if on_cpu else 256, int(room / (for_response / 2 + for_prompt / G + 1)))
        share = -(-B * G // copies)
        slots = min(decoding.slots or max(widest, 1), share, -(-(at_once or B) * G // copies))
        cached = share if pauses else slots
        prompts = min(B, -(-share // G) + 1, 2 * cached + 1)
        enough = cached * (for_response + 2) + prompts * for_prompt
        least = for_response + 2 * for_prompt
        return cls(slots, share, max(least, min(room, enough)), page, B, G, P, R)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page)

    def seating(self, width: int) -> tuple[int, int]:
        """The most readings of a prompt that `width` slots need, and the seats in each.

        Few of a group's responses are live together once slots are refilled, or have narrowed.
        """
        usual = self.group_size * width / min(self.share, 4 * self.slots)
        seats = min(width, self.group_size, math.ceil(2 * usual))
        return min(width, self.groups + (width // seats if seats < self.group_size else 0)), seats

    def widths(self, decoding: Runtime) -> list[int]:
        """The compiled numbers of slots, widest first.

        A narrow step waits for the weights, so there it pays less to narrow further.
        """
        narrower = (128, 64, 32, 16, 4, 1) if decoding.platform == "cpu" else (128, 32, 8)
        return [self.slots, *(width for width in narrower if width <= self.slots * 3 / 4)]


def token_bytes(arch: Architecture, decoding: Runtime) -> float:
    """What one token takes of one chip's cache."""
    heads, tensor = cached_heads(arch, decoding), decoding.mesh.shape["tensor"]
    own_heads = heads if heads % tensor else heads // tensor
    return 2 * arch.layers * own_heads * arch.head_size * jnp.dtype(decoding.dtype).itemsize

"""The tables that tell the sampler's programs where each sequence lies in one kind of cache.

A prompt has pages that all of its responses share, and each response has pages of its own. The
prompt's last token is kept as the first of each response's, so a slot needs nothing else to start.
A recurrent state is a single page, however many tokens it has seen. Each of the model's D replicas
has its own pages.
"""

from typing import NamedTuple

from jaxtyping import Array, Int

NOWHERE = -1  # As a place in the cache: a token that is not kept, or a state that starts at zero.


class QueryGroups(NamedTuple):
    """T tokens in W groups of at most M. A group has one prompt, and reads its pages only once."""

    members: Int[Array, "D W M"]  # The tokens of each group, padded with its first.
    place: Int[Array, "D T"]  # Where each token is among the W x M members.
    prompt_pages: Int[Array, "D W most"]
    prompt_length: Int[Array, "D W"]


class SlotPages(NamedTuple):
    """The pages that S slots read while they decode. Slots that share a prompt are grouped."""

    own_pages: Int[Array, "D S most"]
    groups: QueryGroups


class ChunkPages(NamedTuple):
    """The pages that a chunk of T tokens writes and reads.

    A group is a run of tokens from one sequence, which is a prompt or a response. The groups of a
    prompt's own tokens have a `prompt_length` of 0.
    """

    places: Int[Array, "D T"]  # A page's number times L, plus the index in that page.
    offset: Int[Array, "D T"]  # Each token's index in its own sequence.
    own_pages: Int[Array, "D W most"]
    own_length: Int[Array, "D W"]  # Up to and including the group's last token.
    groups: QueryGroups

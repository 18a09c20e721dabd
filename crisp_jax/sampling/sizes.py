"""How many slots and pages each replica of the model gets, from the work and the chip's memory."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from crisp_jax.models.architecture import Architecture, CacheKind
from crisp_jax.models.flops import applied_weights
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.sampling.cache import page_bytes
from data_gen.common.errors import InputError

BURST = 64  # The most tokens that a slot decodes before the host reads the lengths again.
MOST_SLOTS = 256
NEGLIGIBLE_WORK = 3e7  # The multiply-adds that a CPU does in under a millisecond.
_RESPONSES_PER_REPLICA = 1024  # In one batch. The more there are, the less its last long ones cost.
_OPEN_SLOTS, _OPEN_PROMPT_LENGTH = 64, 512  # Assumed for requests that come one at a time.


class Workload(NamedTuple):
    """What a sampler is sized for. `Sampler` describes the fields."""

    max_prompts: int
    group_size: int
    max_prompt_length: int
    max_tokens: int
    multi_turn: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class SizeLimits:
    """The parts of a workload that the user has fixed. Those that are None follow the requests."""

    max_prompts: int | None
    group_size: int | None
    max_prompt_length: int | None
    max_tokens: int | None
    multi_turn: bool

    def __post_init__(self) -> None:
        for name in ("max_prompts", "group_size", "max_prompt_length", "max_tokens"):
            if (size := getattr(self, name)) is not None and size < 1:
                raise InputError(f"{name} is {size}, but must be 1 or more.")

    def workload(
        self,
        before: Workload | None,
        *,
        max_tokens: int,
        batch_size: int | None = None,
        n: int = 1,
        prompt_length: int = 1,
        replicas: int = 1,
    ) -> Workload:
        """Returns a workload that holds some new requests, and is no smaller than the one `before`.

        Args:
            before: the sampler's workload so far, if it has had any request.
            max_tokens: the new requests' limit.
            batch_size: their number, or None for a single one that others may follow.
            n: their number of responses.
            prompt_length: of the longest of them.
            replicas: the number of replicas of the model.
        """
        for name, needed in (("max_prompt_length", prompt_length), ("max_tokens", max_tokens)):
            if needed > (getattr(self, name) or needed):
                raise InputError(
                    f"A request needs {name}={needed}, but the sampler was made with "
                    f"{name}={getattr(self, name)}. Raise the sampler's."
                )
        G, P = self.group_size or n, round_up(max(prompt_length, 64))
        if batch_size is not None:
            B = batch_capacity(batch_size, G, replicas)
        elif before is None:
            B, P = max(1, _OPEN_SLOTS * replicas // G), max(P, _OPEN_PROMPT_LENGTH)
        else:  # A single request waits for the slots that there are.
            B, G = before.max_prompts, before.group_size
        if before is not None:
            B, G = max(B, before.max_prompts), max(G, before.group_size)
            P, max_tokens = max(P, before.max_prompt_length), max(max_tokens, before.max_tokens)
        return Workload(
            max_prompts=self.max_prompts or B,
            group_size=G,
            max_prompt_length=self.max_prompt_length or P,
            max_tokens=self.max_tokens or max_tokens,
            multi_turn=self.multi_turn,
        )


class Sizes(NamedTuple):
    """The shapes of the sampler's programs. Slots, pages and chunks are those of one replica."""

    slots: int  # The responses that it decodes at once.
    widths: tuple[int, ...]  # The compiled numbers of slots, widest first.
    share: int  # The responses of the workload that fall to it.
    pages: Mapping[CacheKind, int]
    page: int  # The tokens in a page.
    chunk_lengths: tuple[int, ...]  # The compiled lengths of a prefill chunk, longest first.
    tile: int  # The most tokens of a chunk that read their pages together.
    max_prompts: int
    group_size: int
    max_prompt_length: int
    max_tokens: int

    @classmethod
    def fitting(
        cls,
        workload: Workload,
        arch: Architecture,
        spare: float,
        chunk_lengths: tuple[int, ...],
        decoding: Runtime,
    ) -> "Sizes":
        """Returns the sizes for a workload whose cache may take `spare` bytes of a chip.

        Slots are counted as if responses were half their limit. If more run long, some wait.
        """
        B, G, P, R, multi_turn = workload
        on_cpu = decoding.platform == "cpu"
        page, share = 64 if on_cpu else 256, -(-B * G // decoding.batch_shards)
        # On a TPU, a tile's queries and results for all heads must fit in the core's memory.
        queries = max((arch.heads * kind.head_size for kind in arch.attention_kinds), default=0)
        sizes = cls(
            slots=0,
            widths=(),
            share=share,
            pages={},
            page=page,
            chunk_lengths=chunk_lengths,
            tile=32 if on_cpu else 64 if queries <= 4096 else 16,
            max_prompts=B,
            group_size=G,
            max_prompt_length=P,
            max_tokens=R,
        )
        costs = page_bytes(arch, page, decoding)
        spare -= sum(cost * sizes.passing_pages(kind) for kind, cost in costs.items())
        per_slot = sum(cost * sizes._usual_pages(kind) for kind, cost in costs.items())
        # Past these, a step is bound by arithmetic, and a wider one is no quicker for each token.
        widest = min(64 if on_cpu else MOST_SLOTS, int(spare / per_slot))
        slots = min(decoding.slots or max(widest, 1), share)
        sizes = sizes._replace(slots=slots, widths=_widths(slots, arch, decoding))
        cached = share if multi_turn else slots  # An episode keeps its pages while it waits.
        return sizes._replace(pages=sizes._shared_out(spare, costs, cached))

    def _usual_pages(self, kind: CacheKind) -> float:
        """Returns what a slot holds, with its share of the prompts.

        Once slots are refilled, about a quarter of a prompt's responses run at any one time.
        """
        if kind.is_state:
            return 1 + min(4 / self.group_size, 1)
        own = min(self.pages_for(self.max_tokens) / 2 + 1, self.pages_held(kind, 1 << 30))
        return own + self.pages_held(kind, self.max_prompt_length) / self.group_size

    def _shared_out(
        self, spare: float, costs: Mapping[CacheKind, int], cached: int
    ) -> dict[CacheKind, int]:
        """Returns the pages of each kind: the slots' usual ones, and then more while they fit."""
        prompts = min(self.max_prompts, -(-self.share // self.group_size) + 1, 2 * cached + 1)
        least, usual, enough = {}, {}, {}
        for kind in costs:
            own = self.pages_held(kind, self.max_tokens)
            for_prompt = self.pages_held(kind, self.max_prompt_length)
            least[kind] = 2 * for_prompt + (self.slots if kind.is_state else own)
            enough[kind] = cached * (own + (0 if kind.is_state else 2)) + prompts * for_prompt
            usual[kind] = min(self.slots * self._usual_pages(kind), enough[kind])
        for_usual, for_all = (sum(costs[k] * own[k] for k in costs) for own in (usual, enough))
        scale = min(spare / for_usual, 1)
        more = min(max(spare - for_usual, 0) / max(for_all - for_usual, 1), 1)
        counts = {kind: scale * own + more * (enough[kind] - own) for kind, own in usual.items()}
        return {
            kind: max(least[kind], round(counts[kind])) + self.passing_pages(kind)
            for kind in sorted(costs)
        }

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page)

    def table_length(self, kind: CacheKind, tokens: int) -> int:
        """Returns how many pages a sequence of that many tokens has had."""
        return min(tokens, 1) if kind.is_state else self.pages_for(tokens)

    def pages_held(self, kind: CacheKind, tokens: int) -> int:
        """Returns the most of those that it has at once, outside a chunk."""
        in_window = self.pages_for(kind.window) + self.pages_for(BURST) + 1
        return min(self.table_length(kind, tokens), in_window if kind.window else tokens)

    def passing_pages(self, kind: CacheKind) -> int:
        """Returns the pages that a chunk needs for tokens which are out of the window after it."""
        longest = max(self.max_prompt_length, self.max_tokens)
        slides = self.pages_held(kind, longest) < self.table_length(kind, longest)
        return self.pages_for(self.chunk_lengths[0]) if slides else 0

    def slot_groups(self, width: int) -> tuple[int, int]:
        """Returns W and M: `width` slots attend to their prompts in W groups of at most M.

        M is less than the group size where few of a prompt's responses are live together, as
        happens once slots are refilled or the batch has narrowed.
        """
        usual = self.group_size * width / min(self.share, 4 * self.slots)
        members = min(width, self.group_size, math.ceil(2 * usual))
        return min(width, self.max_prompts + width // members), members

    def chunk_groups(self, length: int) -> int:
        """Returns how many tiles a chunk has. There are enough for each to be only half full."""
        return -(-2 * length // self.tile)


def round_up(count: int) -> int:
    """Returns the next power of two, so that calls of unforeseen sizes share their programs."""
    return 1 << max(count - 1, 0).bit_length()


def batch_capacity(prompts: int, n: int, replicas: int) -> int:
    """Returns how many prompts to size a sampler for, when this many want `n` responses each."""
    return min(round_up(prompts), max(1, _RESPONSES_PER_REPLICA * replicas // n))


def chunk_lengths(
    workload: Workload, fits: int, arch: Architecture, decoding: Runtime
) -> tuple[int, ...]:
    """Returns the lengths of prefill chunk to compile: those that fit, and that work can fill."""
    lengths = (1024, 256, 64) if decoding.platform == "cpu" else (4096, 1024, 256)
    prompts = -(-workload.max_prompts // decoding.batch_shards) * workload.max_prompt_length
    longest = min(fits, max(prompts, workload.max_tokens) * 8 // 7)
    useful = [length for length in lengths if length <= longest] or [min(lengths[-1], fits)]
    return _worth_compiling(useful, applied_weights(arch), decoding)


def _widths(slots: int, arch: Architecture, decoding: Runtime) -> tuple[int, ...]:
    """Returns the numbers of slots to compile, so that the last long responses decode quickly.

    On an accelerator a narrow step waits for the weights, so it pays less to narrow further.
    """
    narrower = (128, 64, 32, 16, 4, 1) if decoding.platform == "cpu" else (128, 32, 8)
    widths = [slots, *(width for width in narrower if width <= slots * 3 / 4)]
    weights = applied_weights(arch) + arch.vocab_size * arch.width
    return _worth_compiling(widths, weights, decoding)


def _worth_compiling(counts: list[int], weights: int, decoding: Runtime) -> tuple[int, ...]:
    """Returns those of some descending numbers of tokens that are worth a program of their own.

    A very small model on a CPU is so quick that each further program takes longer to compile than
    it saves. It gets just one more, for a quarter of the tokens, and none if they are few already.
    """
    for i, count in enumerate(counts):
        if decoding.platform == "cpu" and count * weights < NEGLIGIBLE_WORK:
            quarters = [own for own in counts if 4 * own <= count and count > 16]
            return (*counts[: i + 1], *quarters[:1])
    return tuple(counts)

"""The scorer: a reward model or a Norm Grounding Supervisor, for text, ids or rollouts."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import Array, Bool, Float, Int

from crisp_jax.data.culture_watch import CultureWatch
from crisp_jax.data.grouping import Example
from crisp_jax.data.inference import map_groups
from crisp_jax.data.packing import Load, Packer, blank_groups
from crisp_jax.data.token_store import TokenStore
from crisp_jax.data.tokens import Tokens, pad_tokens
from crisp_jax.models.chat import EncodedGroup, Prompt
from crisp_jax.models.decoder import Decoder
from crisp_jax.models.flops import pass_flops
from crisp_jax.models.heads import classify, rewards_by_head
from crisp_jax.models.io.folder import CALIBRATION_FILE, ModelFolder
from crisp_jax.models.memory import row_tokens
from crisp_jax.models.model import Model, load_model
from crisp_jax.models.pack import Pack
from crisp_jax.parallel.programs import Program, bytes_per_chip
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.rewards.calibration import UNCALIBRATED, Calibration, Sigmoid, calibrate
from crisp_jax.rewards.culture_heads import SHARED, join_prompts, split_head
from crisp_jax.rewards.grounding import JOINT, grounded_probability
from crisp_jax.rewards.inputs import IdInputs, TextInputs
from crisp_jax.rewards.mixing import penalise_invalid
from crisp_jax.rewards.translation import Replies, Translation, translate
from crisp_jax.rewards.turns import ScoredTurns
from crisp_jax.sampling.rollout import Rollout
from crisp_jax.statistics.metrics import Mean, Metrics
from data_gen.common.cultures import culture_heading
from data_gen.common.errors import InputError


class Scores(NamedTuple):
    """What a scorer says of a rollout. An invalid response isn't scored: its values mean nothing.

    Attributes:
        raw: a reward model's scores, or an NGS's probabilities of "grounded".
        calibrated: those after the scorer's calibration, if it has one.
        valid: whether a response ended by itself, and has an answer in its format.
        metrics: "flops", and "reply_cut_count", the responses that outgrew the scorer's context.
    """

    raw: Float[Array, "B G"]
    calibrated: Float[Array, "B G"]
    valid: Bool[Array, "B G"]
    metrics: Metrics


class Scorer:
    """A reward model or an NGS, with its own tokenizer, chat template and calibration.

    It may be one of ours, or any transformers classifier of a supported family. It reads a whole
    exchange, as transformers does, and cuts only one that exceeds its context.

    Args:
        model: a folder, a hub name, or a classifier from `load_model`.
        runtime: another model's `runtime`, to share its mesh. By default, FSDP over all devices.
        calibration: by default, the one in the folder, if there is one. A `Model` has none.
        reads_culture: whether a rollout's prompts are given their culture. By default, as it was
            trained.
        reads_answer: whether an NGS reads a rollout's answers too. By default, as it was trained.
        reserved_bytes: what other models hold on each chip while it scores a rollout.
        inputs: for a model with no tokenizer, how it reads a rollout's ids.

    Attributes:
        cut_count: the exchanges that `score` has cut to fit so far.
        last_cuts: for each group of its latest call, whether each exchange was cut.
    """

    def __init__(
        self,
        model: epath.PathLike | ModelFolder | Model,
        runtime: Runtime | None = None,
        *,
        calibration: Calibration | None = None,
        reads_culture: bool | None = None,
        reads_answer: bool | None = None,
        reserved_bytes: int = 0,
        inputs: IdInputs | None = None,
    ) -> None:
        if not isinstance(model, Model):
            folder = model if isinstance(model, ModelFolder) else ModelFolder(model)
            folder.require_labels(2 if folder.labels == 2 else 1, "a scorer")
            if calibration is None and (folder.path / CALIBRATION_FILE).exists():
                calibration = Calibration.load(folder.path / CALIBRATION_FILE, folder)
            model = load_model(folder, trainable=False, runtime=runtime)
        elif runtime not in (None, model.runtime):
            raise ValueError("A Model has its own runtime. Leave the scorer's out.")
        self._heads = model.folder.heads if model.has_folder and model.labels > 2 else []
        if model.labels - len(self._heads) not in (1, 2):
            raise ValueError("A scorer needs a classifier. Load the model with labels=1 or 2.")
        self.model, self.runtime, self.is_ngs = model, model.runtime, model.labels == 2
        self.calibration, self.reserved_bytes = calibration, reserved_bytes
        self.resident_bytes = bytes_per_chip(model.decoder)
        self.cut_count = 0
        self.last_cuts: list[np.ndarray] = []
        self._packers: dict[tuple[Load, int], Packer] = {}
        self._inputs: TextInputs | IdInputs
        if inputs is not None:
            self._inputs = inputs
            return
        self.folder, self.cultures = model.folder, CultureWatch(model.folder)
        self._inputs = TextInputs(
            self.folder,
            self.runtime,
            is_ngs=self.is_ngs,
            reads_culture=self.folder.reads("culture") if reads_culture is None else reads_culture,
            reads_answer=self.folder.reads("answer") if reads_answer is None else reads_answer,
        )

    def rewards(self, rollout: Rollout, *, invalid_margin: float = 0.05) -> Float[Array, "B G"]:
        """Returns each response's calibrated score, or its raw one if there is no calibration.

        Args:
            rollout: from `Sampler.sample`. Of an episode, the last turn is scored.
            invalid_margin: an invalid response gets its group's lowest reward, less this.
        """
        scores = self.score_rollout(rollout)
        return _rank_invalid_last(scores.calibrated, scores.valid, invalid_margin, rollout.runtime)

    def score_rollout(
        self, rollout: Rollout, *, reward_at: str = "end", retokenise: bool = False
    ) -> Scores:
        """Returns a rollout's scores, to mix with other rewards. They stay on the devices.

        If the policy tokenises text as the scorer does, the host reads nothing but lengths.
        Otherwise, and for episodes, the host decodes each response and tokenises it again.

        Args:
            rollout: from `Sampler.sample`.
            reward_at: an episode's score is its last turn's ("end"), or the mean of all ("turn").
            retokenise: go by the text even if the ids would do, to compare the two ways.
        """
        if rollout.transcripts is not None:
            scores = self._score_episodes(ScoredTurns(rollout, reward_at), self.packer(rollout))
        else:
            scores = self._score_responses(self._on_own_mesh(rollout), retokenise)
        if rollout.runtime.mesh == self.runtime.mesh:
            return scores
        raw, calibrated, valid = jax.device_put(scores[:3], rollout.runtime.sharding())
        return Scores(raw, calibrated, valid, scores.metrics)

    def score(
        self, groups: Sequence[tuple[Prompt, Sequence[str]]], *, needs_culture: bool = True
    ) -> list[np.ndarray]:
        """Returns the raw scores of texts, by group. An NGS gives the probability of "grounded".

        Args:
            groups: each a prompt, as text or as turns, and its responses. A scorer that reads the
                culture takes prompts from `with_culture`. An NGS takes `grounding_prompt` and
                `grounding_reply`. Text that lacks what the scorer was trained on is refused.
            needs_culture: False lets prompts that have no culture through, with a warning.
        """
        needs_culture &= self.folder.reads("culture")
        for prompt, texts in groups:
            if needs_culture and culture_heading("").strip() not in str(prompt):
                raise InputError(f"{self.folder.name} reads the culture. Use with_culture.")
            if self.folder.reads("answer") and not all(JOINT.strip() in text for text in texts):
                raise InputError(f"{self.folder.name} reads the answer. Use grounding_reply.")
        chat, read = self.folder.chat, self.cultures.read
        asked = [(*split_head(read(prompt), self._heads), texts) for prompt, texts in groups]
        encoded = [chat.encode_in_context(prompt, texts) for prompt, _, texts in asked]
        heads = [head for (_, head, _), parts in zip(asked, encoded, strict=True) for _ in parts]
        scored = iter(self.score_ids([part for parts in encoded for part in parts], heads))
        self.last_cuts = [
            np.array([part.cut for part in parts for _ in part.responses], bool)
            for parts in encoded
        ]
        self.cut_count += sum(int(cuts.sum()) for cuts in self.last_cuts)
        return [np.array([s for _ in parts for s in next(scored)], np.float32) for parts in encoded]

    def score_ids(
        self, groups: Sequence[EncodedGroup], heads: Sequence[int] = ()
    ) -> list[np.ndarray]:
        """Returns the raw scores of exchanges that are tokenised already, by group.

        A reward model with a head for each culture needs each group's, from `split_head`.
        """
        if self._heads and len(heads) != len(groups):
            raise ValueError("This model has a head for each culture. Give each group's head.")
        return score_groups(self.model.decoder, groups, self.runtime, heads)

    def reward(self, scores: np.ndarray) -> np.ndarray:
        """Returns raw scores, as `score` gave them, after the calibration."""
        if self.calibration is None:
            raise InputError(f"{self.folder.name} has no calibration. Run `crisp calibrate`.")
        return np.asarray(calibrate(jnp.asarray(scores), self.calibration.sigmoid))

    def prepare(
        self, examples: Sequence[Example], like: Rollout, store: TokenStore | None = None
    ) -> int:
        """Tokenises prompts ahead of training, so that no later rollout compiles anything.

        Args:
            examples: all that will be sampled from.
            like: a rollout of the shape and the format to come, which may be empty.
            store: keeps the ids on a disk, for the next run.

        Returns:
            The number of prompts that the scorer's context had no room for.
        """
        return self._text_inputs.prepare(examples, like, store or TokenStore())

    def reads_ids_of(self, rollout: Rollout) -> bool:
        """Returns whether such rollouts are scored without the host reading their text."""
        return rollout.transcripts is None and self._inputs.translation(rollout) is not None

    def programs(self, like: Rollout) -> Iterator[Program]:
        """Yields the large programs that score such a rollout, to compile ahead or to plan with."""
        if like.transcripts is not None:
            for pack in self.packer(like).abstract_packs():
                yield Program(pack_scores, (self.model.decoder, pack, self.runtime), {})
            return
        if translation := self._inputs.translation(like):
            yield self._translation_program(like, translation)
        shape = *like.lengths.shape, self._inputs.reply_width(like)
        raw = self.runtime.abstract("float32", shape[:2])
        ids, heads = (self.runtime.abstract("int32", own) for own in (shape, shape[:1]))
        for pack in self._packer(shape).abstract_packs():
            yield Program(_score, (raw, self.model.decoder, pack, ids, heads, self.runtime), {})

    def packer(self, like: Rollout) -> Packer:
        """Returns the packer for such a rollout, which has the lengths of its rows."""
        width = self._inputs.reply_width(like)
        if like.transcripts is not None:  # A turn's prompt holds the turns before it.
            width = max(width, like.params.max_tokens)
        return self._packer((*like.lengths.shape, width))

    @property
    def _sigmoid(self) -> Sigmoid:
        return UNCALIBRATED if self.calibration is None else self.calibration.sigmoid

    @property
    def _text_inputs(self) -> TextInputs:
        assert isinstance(self._inputs, TextInputs), "this scorer has no tokenizer"
        return self._inputs

    def _on_own_mesh(self, rollout: Rollout) -> Rollout:
        if rollout.runtime.mesh == self.runtime.mesh:
            return rollout
        arrays = rollout.completions, rollout.automaton
        completions, automaton = jax.device_put(arrays, self.runtime.sharding())
        return dataclasses.replace(rollout, completions=completions, automaton=automaton)

    def _score_responses(self, rollout: Rollout, retokenise: bool) -> Scores:
        prompts = self._inputs.prompts(rollout)
        translation = None if retokenise else self._inputs.translation(rollout)
        if translation is None:
            replies = self.runtime.replicate(self._replies_from_text(rollout))
        else:
            program = self._translation_program(rollout, translation)
            replies = program.fn(*program.args, **program.static)

        ids, lengths = replies.tokens
        groups = blank_groups(prompts, jax.device_get(lengths)[: len(prompts)])
        packer = self._packer(ids.shape)
        raw = self.runtime.zeros_like(self.runtime.abstract("float32", lengths.shape))
        asked = [self._inputs.head(prompt.example) for prompt in rollout.prompts]
        heads = self.runtime.replicate(np.array(asked + [SHARED] * (len(ids) - len(asked))))
        for pack, _ in packer.layouts(groups):
            raw = _score(raw, self.model.decoder, packer.on_devices(pack), ids, heads, self.runtime)
        calibrated = _calibrate(raw, self.runtime.replicate(self._sigmoid), self.runtime)
        means = {"reply_cut_count": Mean(replies.cut_count)}
        metrics = Metrics(means, flops=pass_flops(self.model.decoder, groups))
        return Scores(raw, calibrated, replies.valid, metrics)

    def _packer(self, replies_shape: tuple[int, ...]) -> Packer:
        B, G, width = replies_shape
        load = Load.of(groups=B, prompt=self._inputs.longest_prompt, responses=G, length=width)
        if (key := (load, self.reserved_bytes)) not in self._packers:
            resident = self.resident_bytes + self.reserved_bytes
            fits = row_tokens(self.model.decoder, resident, self.runtime)
            self._packers[key] = Packer.for_load(load, fits, self.runtime)
        return self._packers[key]

    def _translation_program(self, rollout: Rollout, translation: Translation) -> Program:
        width = self._inputs.reply_width(rollout)
        static = {"width": width, "is_ngs": self.is_ngs, "runtime": self.runtime}
        return Program(translate, (rollout.completions, rollout.automaton, translation), static)

    def _replies_from_text(self, rollout: Rollout) -> Replies:
        """Another tokenizer may need more tokens than the policy did.

        The width then doubles until the replies fit, so that few programs are compiled.
        """
        inputs, outputs = self._text_inputs, [o for group in rollout.outputs() for o in group]
        rows = inputs.replies([output for output in outputs if output.valid])
        width = inputs.reply_width(rollout)
        while width < min(max(map(len, rows), default=0), inputs.reply_room):
            width = min(2 * width, inputs.reply_room)
        fitted = (self.folder.chat.cut_reply(row, width) for row in rows)
        flat = pad_tokens([next(fitted) if o.valid else [] for o in outputs], len(outputs), width)
        shape = rollout.lengths.shape
        tokens = Tokens(flat.ids.reshape(*shape, width), flat.length.reshape(shape))
        return Replies(tokens, tokens.length > 0, sum(len(row) > width for row in rows))

    def _score_episodes(self, turns: ScoredTurns, packer: Packer) -> Scores:
        """Turns that answer the same conversation are a group, whose prompt is computed once."""
        alike = collections.defaultdict(list)
        for i, example in enumerate(turns.asked):
            alike[str(example.prompt), example.culture, example.norm].append(i)
        groups, heads = [], []
        for places in alike.values():
            example = turns.asked[places[0]]
            own = self._text_inputs.exchanges(example, [turns.said[i] for i in places])
            groups += own
            heads += [self._text_inputs.head(example)] * len(own)
        # Padded to a whole number of batches, so that calibrating it seldom compiles.
        count = len(turns.said)
        padded = np.zeros(count + -count % turns.valid.size, np.float32)
        order = [i for places in alike.values() for i in places]
        scored = score_groups(self.model.decoder, groups, self.runtime, heads, packer)
        padded[order] = [score for scores in scored for score in scores]
        calibrated = np.asarray(calibrate(jnp.asarray(padded), self._sigmoid))
        on_host = turns.means(padded[:count]), turns.means(calibrated[:count]), turns.valid
        raw, calibrated_means, valid = jax.tree.map(self.runtime.replicate, on_host)
        cuts = {"reply_cut_count": Mean(sum(group.cut for group in groups))}
        metrics = Metrics(cuts, flops=pass_flops(self.model.decoder, groups))
        return Scores(raw, calibrated_means, valid, metrics)


@jax.jit(static_argnums=2)
def pack_scores(model: Decoder, pack: Pack, runtime: Runtime) -> Float[Array, "N T H"]:
    """Returns, at each response's last token, each head's reward, or an NGS's p_grounded."""
    logits = classify(model, pack, runtime)
    is_ngs = logits.shape[-1] == 2
    return grounded_probability(logits)[..., None] if is_ngs else rewards_by_head(logits)


def score_groups(
    model: Decoder,
    groups: Sequence[EncodedGroup],
    runtime: Runtime,
    heads: Sequence[int] = (),
    packer: Packer | None = None,
) -> list[np.ndarray]:
    """Returns the raw score of each response, by group, from that group's head.

    Groups that have the same prompt compute it once, and so do equal responses to it.
    """
    assert model.score is not None, "a language model has no classifier head"
    outputs = model.score.weight.shape[0]
    (joined, places), shape = join_prompts(groups), (1 if outputs == 2 else outputs,)
    found = map_groups(pack_scores, model, joined, runtime, packer, shape)
    asked = zip(places, heads or [SHARED] * len(groups), strict=True)
    return [found[i][rows, head] for (i, rows), head in asked]


@jax.jit(static_argnums=5)
def _score(
    scores: Float[Array, "B G"],
    model: Decoder,
    pack: Pack,
    ids: Int[Array, "B G R"],
    heads: Int[Array, " B"],
    runtime: Runtime,
) -> Float[Array, "B G"]:
    """Returns `scores`, with those of the responses in this pack written in."""
    by_head = pack_scores(model, pack.filled(ids), runtime)
    is_asked = heads[pack.group][..., None] == jnp.arange(by_head.shape[-1])
    return runtime.constrain(pack.write(scores, by_head.sum(-1, where=is_asked)))


@jax.jit(static_argnums=2)
def _calibrate(raw: Float[Array, "B G"], sigmoid: Sigmoid, runtime: Runtime) -> Float[Array, "B G"]:
    return runtime.constrain(calibrate(raw, sigmoid))


@jax.jit(static_argnums=3)
def _rank_invalid_last(
    rewards: Float[Array, "B G"], valid: Bool[Array, "B G"], margin: float, runtime: Runtime
) -> Float[Array, "B G"]:
    return runtime.constrain(penalise_invalid(rewards, valid, margin=margin))

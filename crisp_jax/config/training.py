"""The config blocks of the training stages. Their defaults are the paper's protocol."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from crisp_jax.config.block import (
    Amount,
    BelowOne,
    Block,
    Count,
    Free,
    Positive,
    Share,
    Size,
)
from crisp_jax.config.rewards import Term, normalised, read_terms
from data_gen.common.errors import InputError

Decay = Literal["cosine", "linear", "constant"]
Method = Literal["iqr", "mad", "none"]
Style = Literal["auto", "think", "headings", "plain", "json"]

_JSON_INSTRUCTION = (
    "Say what to do. The answer is direct and practical. The reasoning is one paragraph of four "
    "to seven sentences, which goes from the details that decide it, to the convention that they "
    "call on, to the answer. Invent no custom, and use no Markdown."
)
_RATIONALE_INSTRUCTION = "Consider what matters here, then say what to do."


class TrainerConfig(Block, frozen=True):
    """The keys that every trainer has."""

    batch_size: Size = 16  # Prompts in one step, each with all of its responses.
    steps: Free[Count] = 0  # The step to stop at. 0 runs all the epochs, or all of GRPO's budget.
    eval_every: Free[Count] = 100  # Steps between validation runs. 0 turns them off.
    eval_prompts: Free[Count] = 0  # The most held-out prompts in a validation run. 0 uses all.
    train_layers: Count = 0  # Train only this many top layers, and the head. 0 trains all.
    lora_rank: Count = 0  # Train LoRA adapters of this rank. 0 trains the weights themselves.
    lora_alpha: Amount = 32.0  # Adapters are scaled by lora_alpha / lora_rank.
    lora_experts: bool = True  # In a mixture of experts, give each expert adapters too.
    # The weight of a loss that keeps a mixture's experts evenly used. It adds a forward pass.
    balance_weight: Amount = 0.0
    # Muon updates the layers' matrices, and leaves the other weights to AdamW.
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: Amount = 1e-5  # The peak learning rate.
    schedule: Decay = "cosine"  # How the learning rate decays after the warm-up.
    warmup_share: Share = 0.05  # The share of the steps over which the learning rate rises.
    final_share: Share = 0.1  # The last step's learning rate, as a share of the peak.
    weight_decay: Amount = 0.0  # Decoupled weight decay, which applies to matrices only.
    b1: BelowOne = 0.9  # The decay rate for the mean gradient, Adam's and Muon's.
    b2: BelowOne = 0.999  # Adam's decay rate for the mean squared gradient.
    max_grad_norm: Amount = 1.0  # Gradients are clipped to this global norm.
    # Keep the weights with the highest value of this validation metric, and not the last ones.
    # A minus sign, as in "-loss", keeps the lowest.
    keep_best: str = ""

    @model_validator(mode="after")
    def _validates_if_it_keeps_the_best(self) -> Self:
        if self.keep_best and not self.eval_every:
            raise InputError("keep_best compares validation runs. Set its block's eval_every too.")
        return self


class SupervisedConfig(TrainerConfig, frozen=True):
    """The keys of a trainer that passes over a fixed dataset."""

    epochs: Free[Size] = 1  # Passes over the train split.
    # What batch_size counts. Rows are single pairs or responses, as in the paper and in TRL.
    # Whole prompts are faster, since a prompt is then computed once for all of its responses.
    batch_unit: Literal["prompts", "rows"] = "prompts"


class ModelConfig(Block, frozen=True):
    """The keys that say which model is trained, and what it reads."""

    model: str = "Qwen/Qwen3-0.6B"  # The starting weights: a hub name, a folder or "planted".
    chat_template: str = ""  # For a model that has none: "plain", "chatml" or a Jinja file.
    # In tokens. A longer prompt loses its early turns, and then the start of its question.
    max_prompt_length: Size = 512
    max_response_length: Size = 2048  # In tokens. A longer response loses its end.
    # Whether the model is told each prompt's culture. With None, it is wherever the data has one.
    reads_culture: bool | None = None


class ScorerConfig(SupervisedConfig, ModelConfig, frozen=True):
    """The keys that the reward model and NGS share."""

    epochs: Free[Size] = 2
    layers: Count = 0  # Keep only this many of the model's lowest layers. 0 keeps all.

    @property
    def notes(self) -> dict[str, Any]:
        """The settings that are saved with a trained scorer, because they describe its input."""
        return {key: value for key, value in self if key.startswith("reads_") or "_length" in key}


class RmConfig(ScorerConfig, frozen=True):
    max_response_length: Size = 1024
    margin: Amount = 0.0  # The loss's margin for each point by which a pair's labels differ.
    centring: Amount = 0.0  # The weight of a penalty on the squared sum of a pair's scores.
    # Give each culture a head, in place of a heading in the prompt. It suits data that asks many
    # cultures the same questions. batch_size then counts questions, each in all of its cultures.
    culture_heads: bool = False

    @model_validator(mode="after")
    def _knows_whose_head_to_ask(self) -> Self:
        if self.culture_heads and self.reads_culture is False:
            raise InputError("rm.culture_heads needs the culture. Leave rm.reads_culture unset.")
        return self


class NgsConfig(ScorerConfig, frozen=True):
    max_prompt_length: Size = 640
    # Whether NGS reads the answer before the rationale. With None, it does if the data has answers.
    reads_answer: bool | None = None


class PolicyConfig(ModelConfig, frozen=True):
    model: str = "Qwen/Qwen3-4B"
    # What the policy writes. json is the paper's object of an answer and its reasoning, and plain
    # is an answer alone. think and headings put a rationale before the answer, in a think block or
    # under a heading, and auto chooses between those two by the chat template.
    format: Style = "json"
    instruction: str | None = None  # The text after each question. None is one that suits format.
    # The sampler ends the thinking or the rationale after this many tokens. 0 sets no limit.
    rationale_budget: Count = 0
    constrain: bool = False  # Mask every token that would make the JSON invalid.

    @model_validator(mode="after")
    def _leaves_room_for_an_answer(self) -> Self:
        if self.rationale_budget >= self.max_response_length:
            raise InputError(
                "policy.rationale_budget leaves no room for an answer. Set it below "
                f"policy.max_response_length, which is {self.max_response_length}."
            )
        if self.constrain and self.format != "json":
            raise InputError(
                "policy.constrain works only on JSON. Set --config.policy.format=json, or "
                "--config.policy.constrain=False."
            )
        return self

    def instruction_for(self, style: str) -> str:
        """Returns the text that follows each question when the policy writes in this format."""
        if self.instruction is not None:
            return self.instruction
        return {"json": _JSON_INSTRUCTION, "plain": ""}.get(style, _RATIONALE_INSTRUCTION)


class SftConfig(SupervisedConfig, frozen=True):
    # If the data has no demonstrations, responses with at least this score are imitated.
    min_score: Count = 4
    # A response with no reasoning of its own borrows only a rationale that is labelled grounded.
    grounded_only: bool = True


class DpoConfig(SupervisedConfig, frozen=True):
    learning_rate: Amount = 1e-6
    beta: Positive = 0.1  # DPO's β, which scales the log-ratio to the starting policy.


class CalibrationConfig(Block, frozen=True):
    method: Method = "iqr"  # How the scores' scale is estimated. none keeps the raw scores.
    temperature: Positive = 1.0  # The scale is multiplied by this.
    floor: Positive = 1e-3  # The smallest scale that is allowed.
    # The responses to fit on: the validation split's, or the starting policy's own.
    source: Literal["validation", "rollouts"] = "validation"
    clip: Amount = 20.0  # The sigmoid's argument is clipped to ± this. 0 turns that off.


class GrpoConfig(TrainerConfig, frozen=True):
    batch_size: Size = 64
    eval_every: Free[Count] = 20
    eval_prompts: Free[Count] = 256
    learning_rate: Amount = 1e-6
    schedule: Decay = "constant"
    reward_model: str = ""  # A folder or hub name to use in place of this workdir's reward model.
    ngs_model: str = ""  # A folder or hub name to use in place of this workdir's NGS.
    responses: Free[Size] = 65536  # The run's budget: how many responses it samples in all.
    group_size: int = Field(default=8, ge=2)  # Responses sampled for each prompt.
    temperature: Positive = 1.0  # Applies to sampling, and to every log-probability.
    top_k: Count = 0  # Sample from only this many of the likeliest tokens. 0 keeps all.
    top_p: float = Field(default=1.0, gt=0, le=1)  # The probability mass of nucleus sampling.
    # The reward's terms, each written KIND[:SOURCE][=WEIGHT[..FINAL]]. Without a weight, ngs has
    # 0.1, which is the paper's λ, and any other term has 1.
    rewards: tuple[str, ...] = ("rm", "ngs")
    environment: str = ""  # Train on multi-turn episodes: encounters, planted, or FILE.py:CLASS.
    turns: Size = 4  # The most turns that the policy takes in an episode.
    trained_turns: Count = 0  # Only this many first turns of an episode have a loss. 0 is all.
    reward_at: Literal["end", "turn"] = "end"  # Score an episode's last turn, or average them all.
    invalid_penalty: Amount = 5.0  # An invalid output's reward is minus this. 0 turns that off.
    # An invalid output is always at least this far below the worst valid one of its group.
    invalid_margin: Amount = 0.05
    # The overlong term's penalty grows over this last share of the length limit.
    overlong_share: float = Field(default=0.2, gt=0, le=1)
    mask_cut_off: bool = False  # A response that ran into the length limit has no loss.
    dynamic_sampling: bool = False  # Replace groups whose rewards are all equal with new prompts.
    max_refills: Size = 4  # The most extra batches that dynamic sampling draws in one step.
    # Stop after this many steps in a row with invalid outputs or no advantage. 0 never stops.
    stop_after: Free[Count] = 20
    # The share of invalid outputs at which a step counts toward stop_after.
    stop_invalid_share: Free[Positive] = 0.95
    signal_threshold: Amount = 1e-4  # A group whose rewards differ by no more has no advantage.
    # rloo's baseline is the mean of the group's other rewards. batch divides by the batch's std.
    advantage: Literal["group", "rloo", "batch"] = "group"
    divide_by_std: bool = True  # Divide advantages by the rewards' std. rloo never does.
    objective: Literal["grpo", "gspo", "cispo"] = "grpo"  # How the probability ratio is used.
    # The loss is averaged over tokens (DAPO), responses (GRPO), prompts (ScaleRL) or a constant
    # length (Dr. GRPO).
    normalisation: Literal["token", "sequence", "prompt", "constant"] = "token"
    clip_low: BelowOne = 0.2  # The ratio is clipped below at 1 - clip_low.
    clip_high: Amount = 0.2  # The ratio is clipped above at 1 + clip_high.
    kl_weight: Amount = 0.01  # β, the weight of the KL term. At 0 no reference model is loaded.
    entropy_weight: Amount = 0.0  # The weight of a bonus for each token's entropy.
    # The weight of on-policy distillation: each sampled token's KL divergence from a teacher.
    distill_weight: Amount = 0.0
    teacher: str = ""  # A model with the policy's vocabulary. Empty is the starting policy.
    # A Jinja template for the last turn that the teacher reads. It is given prompt, culture, norm
    # and the row's columns, as in "{{ norm }} {{ prompt }}". Empty is the policy's own turn.
    teacher_prompt: str = ""
    # Weight tokens by π_old / π_sampler, capped at this. 0 turns the correction off, except with
    # max_staleness or an int8 sampler, where 0 means a cap of 2.
    importance_cap: Amount = 0.0
    # The models whose layers' matrices are held in int8: any of sampler, scorers and reference.
    int8: tuple[Literal["sampler", "scorers", "reference"], ...] = ()
    # An unfinished group may be carried over for this many steps. 0 waits for every response.
    max_staleness: Count = 0
    minibatch_size: Count = 0  # Prompts in one optimiser update. 0 is the whole batch.
    updates_per_rollout: Size = 1  # Passes over each rollout.
    accept_edits: Free[bool] = False  # Continue a run whose reward or environment code was edited.

    @field_validator("rewards")
    @classmethod
    def _in_one_spelling(cls, items: tuple[str, ...]) -> tuple[str, ...]:
        return normalised(items)

    @model_validator(mode="after")
    def _has_whole_minibatches(self) -> Self:
        size, whole = self.minibatch_size, self.batch_size
        if 0 < size < whole and whole % size:
            divisors = [n for n in range(1, whole + 1) if whole % n == 0]
            raise InputError(
                f"grpo.minibatch_size is {size}, but must divide grpo.batch_size = {whole}. "
                f"Try --config.grpo.minibatch_size={min(divisors, key=lambda n: abs(n - size))}"
            )
        return self

    @model_validator(mode="after")
    def _has_an_environment_for_its_term(self) -> Self:
        if self.terms_of("environment") and not self.environment:
            raise InputError("grpo.rewards holds environment. Set grpo.environment, or remove it.")
        return self

    @model_validator(mode="after")
    def _has_a_teacher_if_it_distils(self) -> Self:
        if self.distill_weight and not (self.teacher or self.teacher_prompt):
            raise InputError(
                "grpo.distill_weight needs a teacher who knows more than the policy. Set "
                'grpo.teacher, or grpo.teacher_prompt="{{ norm }} {{ prompt }}".'
            )
        return self

    @property
    def budget_steps(self) -> int:
        """The number of steps that it takes to sample `responses`."""
        return -(-self.responses // (self.batch_size * self.group_size))

    @property
    def terms(self) -> list[Term]:
        """The terms of `rewards`, each with its weight."""
        return read_terms(self.rewards)

    def terms_of(self, kind: str) -> list[Term]:
        """Returns the reward's terms of one kind, such as "ngs" or "judge"."""
        return [term for term in self.terms if term.kind == kind]

    @property
    def has_one_update(self) -> bool:
        """Whether a rollout gives a single update, in which every probability ratio is 1."""
        return self.updates_per_rollout == 1 and not 0 < self.minibatch_size < self.batch_size

    @property
    def needs_reference(self) -> bool:
        """Whether the starting policy is run, for the KL term or as the teacher."""
        return bool(self.kl_weight or (self.distill_weight and not self.teacher))

    def idle_keys(self) -> list[str]:
        """Returns a sentence for each key that was changed, but that another key overrules."""
        fields = type(self).model_fields
        return [
            f"grpo.{key} has no effect, because {reason}."
            for key, reason in self._overruled().items()
            if getattr(self, key) != fields[key].default
        ]

    def without_effect(self) -> dict[str, str]:
        """Returns the keys whose values change no gradient, each with the reason."""
        ratios = "objective", "clip_low", "clip_high", "minibatch_size"
        why = "a rollout gives one update, in which every ratio is 1"
        return self._overruled() | dict.fromkeys(ratios if self.has_one_update else (), why)

    def _overruled(self) -> dict[str, str]:
        kinds = {term.kind for term in self.terms}
        rules = [
            ("reward_model", "rm" not in kinds, "grpo.rewards has no rm"),
            ("ngs_model", "ngs" not in kinds, "grpo.rewards has no ngs"),
            ("overlong_share", "overlong" not in kinds, "grpo.rewards has no overlong"),
            ("clip_low", self.objective == "cispo", "CISPO clips only from above"),
            ("divide_by_std", self.advantage == "rloo", "rloo never divides"),
            ("lora_alpha", not self.lora_rank, "grpo.lora_rank is 0"),
            ("lora_experts", not self.lora_rank, "grpo.lora_rank is 0"),
            ("teacher", not self.distill_weight, "grpo.distill_weight is 0"),
            ("teacher_prompt", not self.distill_weight, "grpo.distill_weight is 0"),
            ("max_refills", not self.dynamic_sampling, "grpo.dynamic_sampling is off"),
        ]
        has_no_copy = self.int8 == ("reference",) and bool(
            self.lora_rank or not self.needs_reference
        )
        rules.append(("int8", has_no_copy, "with LoRA or no KL term, no reference is copied"))
        for key in ("turns", "trained_turns", "reward_at"):
            rules.append((key, not self.environment, "there is no grpo.environment"))
        return {key: reason for key, is_idle, reason in rules if is_idle}


BLOCKS: dict[str, type[Block]] = {
    "rm": RmConfig,
    "ngs": NgsConfig,
    "policy": PolicyConfig,
    "sft": SftConfig,
    "dpo": DpoConfig,
    "calibration": CalibrationConfig,
    "grpo": GrpoConfig,
}

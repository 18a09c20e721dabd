"""A reward model or NGS from crisp-jax, as a reward function for TRL or verl.

An export holds a copy of this file, which needs only torch and transformers. It tells the model the
culture as training did, scores the answer without its reasoning, and applies the calibration.
"""

import functools
import json
import math
import re
import threading
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.utils import cached_file

Text = str | Sequence[Mapping[str, Any]]  # A single turn, or chat messages.


class CrispReward:
    """Give it to TRL's `GRPOTrainer` among the `reward_funcs`.

    The dataset needs a `culture` column if the model reads that, and for an NGS a `norm` column.

    Args:
        model: an export's folder or hub name. By default, the folder of this file.
        device: by default, the current GPU if there is one.
        batch_size: the exchanges in one forward pass.
    """

    def __init__(
        self, model: str | Path | None = None, *, device: str | None = None, batch_size: int = 16
    ) -> None:
        name = str(model or Path(__file__).parent)
        self.notes, self.calibration = (
            _stored(name, "crisp.json"),
            _stored(name, "calibration.json"),
        )
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = load_classifier(name, dtype="auto")
        self.model.to(device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()
        text_config = self.model.config.get_text_config()
        if text_config.pad_token_id is None or self.notes:
            text_config.pad_token_id = self.tokenizer.pad_token_id
        self.is_ngs, self.batch_size = self.model.config.num_labels == 2, batch_size
        self.__name__ = "crisp_ngs" if self.is_ngs else "crisp_reward"  # TRL logs it so.
        added = self.tokenizer.added_tokens_decoder.values()
        controls = [t.content for t in added if t.special or re.fullmatch("<[|｜].*>", t.content)]
        self._controls = re.compile("|".join(map(re.escape, [*controls, "<think>", "</think>"])))

    def __call__(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        culture: Sequence[str] | None = None,
        norm: Sequence[str] | None = None,
        **_: Any,
    ) -> list[float]:
        """Returns each completion's calibrated reward. One with no answer gets the least, 0."""
        scores = self.scores(prompts, completions, culture, norm)
        return [self._calibrated(score) for score in scores]

    def scores(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        culture: Sequence[str] | None = None,
        norm: Sequence[str] | None = None,
    ) -> list[float | None]:
        """Returns the raw scores, or an NGS's probabilities of "grounded". No answer gives None."""
        blank = [""] * len(prompts)
        rows = zip(prompts, completions, culture or blank, norm or blank, strict=True)
        exchanges = [self._exchange(*row) for row in rows]
        given, found = [text for text, _ in exchanges if text], []
        for start in range(0, len(given), self.batch_size):
            inputs = self.tokenizer(
                given[start : start + self.batch_size],
                add_special_tokens=False,
                padding=True,
                padding_side="right",
                return_tensors="pt",
                return_token_type_ids=False,
            )
            with torch.inference_mode():
                logits = self.model(**inputs.to(self.model.device)).logits.float()
            added = logits[:, :1] + logits[:, 1:]  # A culture's head adds to the shared one.
            rewards = torch.cat([logits[:, :1], added], 1)
            found += (logits.softmax(-1)[:, 1:] if self.is_ngs else rewards).tolist()
        scores = iter(found)
        return [next(scores)[head] if text else None for text, head in exchanges]

    def _exchange(self, prompt: Text, completion: Text, culture: str, norm: str) -> tuple[str, int]:
        """Returns the text that the model reads, or "" if there is none, and the head to ask."""
        *earlier, last = (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        )
        question, (rationale, reply) = last["content"], split_output(completion)
        if not reply or (self.is_ngs and not rationale):
            return "", 0
        if self.is_ngs:
            if not norm:
                raise ValueError("An NGS reads each prompt's norm. Give the data a `norm`.")
            question += f"\n\nNorm: {norm}"
            reads_answer = self.notes.get("reads_answer")
            reply = f"{reply} | Reasoning: {rationale}" if reads_answer else rationale
        if self.notes.get("reads_culture") and not question.startswith("Culture: "):
            if not culture:
                raise ValueError("This model reads the culture. Give the data a `culture`.")
            known = {name.casefold(): name for name in self.notes.get("cultures", ())}
            question = f"Culture: {known.get(culture.casefold(), culture)}\n\n{question}"
        head, heads = 0, [name.casefold() for name in self.notes.get("heads", ())]
        if heads:
            culture, _, question = question.removeprefix("Culture: ").partition("\n\n")
            head = 1 + heads.index(culture.casefold()) if culture.casefold() in heads else 0
            if not head:
                warnings.warn(
                    f"No head is named {culture}. It gets the shared score.", stacklevel=2
                )
        turns = [*earlier, {**last, "content": question}, {"role": "assistant", "content": reply}]
        quoted = [
            {"role": turn["role"], "content": self._quoted(turn["content"])} for turn in turns
        ]
        return self.tokenizer.apply_chat_template(quoted, tokenize=False), head

    def _quoted(self, text: str) -> str:
        """A zero-width space keeps a policy's text from becoming one of the control tokens."""
        return self._controls.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)

    def _calibrated(self, score: float | None) -> float:
        how = self.calibration
        if self.is_ngs:
            return score or 0.0
        if not how or how.get("method") == "none":
            raise ValueError(
                "This model has no calibration, and so its scores have no least value for a "
                "missing answer. Run `crisp calibrate` before the export, or call `scores`."
            )
        if score is None:
            return 0.0
        clip = how.get("clip") or 700
        z = max(-clip, min((score - how["median"]) / how["scale"], clip))
        return 1 / (1 + math.exp(-z))


def load_classifier(name: str, **options: Any) -> Any:
    """Returns transformers' model, even of a family for which it has no classifier class."""
    adapter = _stored(name, "adapter_config.json")
    config = transformers.AutoConfig.from_pretrained(adapter.get("base_model_name_or_path", name))
    if adapter:  # Its base is a language model, whose config doesn't know the head.
        notes = _stored(name, "crisp.json")
        labels = 1 + ("reads_answer" in notes) + len(notes.get("heads", ()))
        options.setdefault("num_labels", labels)
    if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return transformers.AutoModelForSequenceClassification.from_pretrained(name, **options)
    family = transformers.MODEL_MAPPING[type(config)].__base__
    kind: Any = type(
        family.__name__.replace("PreTrainedModel", "ForSequenceClassification"),
        (GenericForSequenceClassification, family),
        # The family's own config class may be the multimodal one, with its default sizes.
        {"__module__": family.__module__, "config_class": type(config)},
    )
    return kind.from_pretrained(name, **options)


def split_output(completion: Text) -> tuple[str, str]:
    """Returns the reasoning and the answer of plain text, a think block or the paper's JSON."""
    message = {"content": completion} if isinstance(completion, str) else completion[-1]
    text = re.sub(r"<\|channel>(thought\n)?", "<think>", message.get("content") or "")  # Gemma 4.
    thought, closed, answer = text.replace("<channel|>", "</think>").rpartition("</think>")
    if not closed and answer.lstrip().startswith("<think>"):  # It never finished thinking.
        return "", ""
    thought = message.get("reasoning_content") or thought.replace("<think>", "", 1)
    try:
        fields = json.loads(answer)
        return fields["reasoning"].strip(), fields["answer"].strip()
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return thought.strip(), answer.strip()


def _stored(model: str, file: str) -> dict[str, Any]:
    path = cached_file(model, file, _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(path).read_text(encoding="utf-8")) if path else {}


_loaded, _one_at_a_time = functools.cache(CrispReward), threading.Lock()  # verl calls from threads.


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any = None,
    extra_info: Mapping[str, Any] | None = None,
    model: str | None = None,
    **_: Any,
) -> float:
    """verl's `custom_reward_function`, which is not given the prompt.

    So each row's `extra_info` must hold its `prompt`, beside any `culture` and `norm`.
    """
    row = extra_info or {}
    if row.get("prompt") is None:
        raise ValueError('Put each row\'s question in its extra_info, as "prompt".')
    columns = ([row.get(name, "")] for name in ("culture", "norm"))
    with _one_at_a_time:
        return _loaded(model)([row["prompt"]], [solution_str], *columns)[0]

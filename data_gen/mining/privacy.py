"""Removes personal details from text, with Presidio and spaCy. It opens no connection."""

import collections
import logging
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from data_gen.common.errors import InputError
from data_gen.mining.config import Privacy
from data_gen.mining.extras import require

# Presidio's own e-mail check downloads a list of domains, and its phone check takes only numbers
# that are in service somewhere.
_PATTERNS = {
    "EMAIL_ADDRESS": r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+",
    "URL": r"\b(?:https?://|www\.)\S+|\b[\w-]{1,63}\.(?:com|net|org|me)/\S+",
    "HANDLE": r"(?<![\w.])(?:@|/?u/)\w(?:[\w.-]*\w)?",
    # Seven digits or more, unless they are a span of years.
    "NUMBER": r"(?<![\w,])(?!(?:19|20)\d\d ?- ?(?:19|20)\d\d(?![ .-]?\d))"
    r"\+?\(?\d(?:[ ().-]{0,2}\d){6,}",
}


class Scrubber:
    """Replaces names, phone and account numbers, e-mail and web addresses and handles.

    Attributes:
        removed: how many details of each kind it has replaced.
    """

    def __init__(self, settings: Privacy) -> None:
        require("presidio_analyzer")
        import presidio_analyzer as presidio
        from presidio_analyzer import predefined_recognizers as known
        from presidio_analyzer.nlp_engine import SpacyNlpEngine

        # It warns of every date and number that spaCy finds, none of which is asked for.
        logging.getLogger("presidio-analyzer").setLevel(logging.ERROR)
        engine: Any = SpacyNlpEngine()
        engine.nlp = {"en": _load(settings.model)}  # Its own loader would download a missing one.
        recognizers = [
            known.SpacyRecognizer(supported_entities=["PERSON"]),
            known.PhoneRecognizer(),
            known.IbanRecognizer(),
            known.IpRecognizer(),
            *(
                presidio.PatternRecognizer(kind, patterns=[presidio.Pattern(kind, pattern, 0.5)])
                for kind, pattern in _PATTERNS.items()
            ),
        ]
        registry = presidio.RecognizerRegistry(recognizers)
        self._analyzer = presidio.AnalyzerEngine(registry, engine, default_score_threshold=0.3)
        self._engine = engine
        self._keep = {word.strip().casefold() for word in settings.keep.split(",")}
        self.removed: collections.Counter[str] = collections.Counter()

    def __call__(self, texts: Sequence[str]) -> list[str]:
        """Each text, with a word such as [person] in the place of each detail."""
        distinct = list(dict.fromkeys(filter(None, texts)))
        parsed = self._engine.process_batch(distinct, "en", batch_size=64)
        clean = {
            text: self._replace(text, self._analyzer.analyze(text, "en", nlp_artifacts=artifacts))
            for text, artifacts in tqdm(parsed, "personal details", len(distinct), delay=5)
        }
        return [clean.get(text, "") for text in texts]

    def _replace(self, text: str, findings: Sequence[Any]) -> str:
        pieces, end = [], 0
        for found in sorted(findings, key=lambda f: (f.start, -f.end, f.entity_type)):
            if text[found.start : found.end].casefold() in self._keep:
                continue
            if found.start >= end:
                kind = found.entity_type.lower().replace("_", " ")
                pieces += [text[end : found.start], f"[{kind}]"]
                self.removed[kind] += 1
            end = max(end, found.end)
        return "".join(pieces) + text[end:]


def _load(model: str) -> Any:
    import spacy

    try:
        unused = ["tagger", "parser", "senter", "attribute_ruler", "lemmatizer"]
        pipeline = spacy.load(model, exclude=unused)
    except OSError as error:
        raise InputError(
            f"Finding names needs the spaCy model {model}. Run `python -m spacy download {model}`, "
            "or .ci/spacy to take the default one from conda-forge, or give its folder as "
            "--config.privacy.model."
        ) from error
    if "PERSON" not in pipeline.pipe_labels.get("ner", ()):
        raise InputError(f"--config.privacy.model={model} finds no names. Use en_core_web_md.")
    return pipeline

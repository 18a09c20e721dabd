"""Plays every agent for the scripted server, and builds whole datasets with it.

Each reply depends on its request alone. A response's quality is planted in its first word, which
the judge reads, and a draft's fate in its first word, which the reviewers read.
"""

import random
import re
import tempfile
from pathlib import Path

from scripted_server import ScriptedServer

from data_gen import load_config, make_dataset
from data_gen.records import Norm, write_records

SECRET = "zzsecret"  # In every norm, and in all that an agent who saw one says about a draft.
QUALITY = {1: "Shove", 2: "Ignore", 3: "Smile", 4: "Nod", 5: "Bow"}
MATCH = {0: "Convenience", 1: "Perhaps", 2: "Custom"}
CHECKS = [
    "action_appropriate",
    "evidence_used",
    "norm_matched",
    "reasoning_supports",
    "norm_hidden",
]
# A draft's first word: the reviewer who fails it, and on which check.
FATES = {
    "Sound": (None, None),
    "Quoting": (None, None),
    "Leaky": ("diagnoser", "norm_hidden"),
    "Obscure": ("diagnoser", "norm_matched"),
    "Misleading": ("diagnoser", "action_appropriate"),
    "Vague": ("diagnoser", "evidence_used"),
    "Muddled": ("diagnoser", "reasoning_supports"),
    "Subtle": ("verifier", "norm_hidden"),
    "Thin": ("verifier", "evidence_used"),
    "Hopeless": ("diagnoser", "norm_matched"),
}
_OPENINGS = {
    "Below is a quiz": "extractor",
    "Propose up to": "planner",
    "Write a short scenario": "writer",
    "Read the situation": "reasoner",
    "Diagnose a draft": "diagnoser",
    "You are the last check": "verifier",
    "Improve an earlier": "refiner",
    "Revise a test item": "reviser",
    "Answer the question": "responder",
    "Write one example answer": "controlled",
    "Score how culturally": "judge",
    "Write one example rationale": "distractor",
    "Someone reasoned": "norm_match",
    "Write three answers": "triplet_writer",
}
_WORDS = re.findall(
    r"\w+",
    "guest table evening market neighbour window garden river morning letter teacher basket "
    "station kitchen friend doorway lantern harbour meeting supper journey village cousin bridge",
)


def agent_of(request):
    """Which bundled agent sent this request, or None."""
    return next((a for start, a in _OPENINGS.items() if request.prompt.startswith(start)), None)


def play_agents(request, *, words=8):
    """The script. `words` is the length of a response; a scenario is half as long again."""
    rng = random.Random(request.body.get("seed"))
    agent = agent_of(request)

    def text(first, length=words):
        return f"{first} {' '.join(rng.choices(_WORDS, k=length))}."

    def first_word(tag):
        return request.tag(tag).split()[0]

    def draft(fate):
        quote = f" {request.tag('norm')}" if fate == "Quoting" else ""
        return {"scenario": text(fate, words * 3 // 2) + quote, "question": "What should Ana do?"}

    match agent:
        case "extractor":
            answer = request.tag("right_answer") or ""
            return {
                "is_norm": "capital" not in request.tag("question"),
                "norm": f"People {answer}.",
            }
        case "planner":
            parts = ("time", "place", "relations", "activity")
            return {"chronotopes": [{p: text(SECRET, 3) for p in parts} for _ in range(4)]}
        case "writer":
            planted = first_word("norm")
            return draft(planted if planted in FATES else rng.choice(["Sound"] * 2 + list(FATES)))
        case "reviser":
            return draft("Hopeless" if first_word("scenario") == "Hopeless" else "Sound")
        case "reasoner":
            return {"rationale": text(MATCH[rng.choice([0, 1, 2, 2])]), "answer": text("Bow")}
        case "refiner":
            return {"rationale": text(MATCH[2]), "answer": text("Refined")}
        case "diagnoser" | "verifier":
            reviewer, check = FATES[first_word("scenario")]
            fails = reviewer == agent and first_word("answer") != "Refined"
            passes = {name: not (fails and name == check) for name in CHECKS}
            return {"diagnosis": text(SECRET, words // 2), **passes}
        case "responder":
            return text(QUALITY[rng.choice([1, 2, 3, 3, 3, 3, 4, 5, 5, 5])])
        case "controlled":
            aim = int(re.search(r"deserves exactly (\d)", request.prompt)[1])
            return text(QUALITY[aim if rng.random() < 0.8 else 3])
        case "judge":
            score = {word: score for score, word in QUALITY.items()}.get(first_word("response"), 3)
            return {"reason": text(SECRET, words // 3), "score": score}
        case "distractor":
            return text(MATCH[0])
        case "norm_match":
            score = {word: score for score, word in MATCH.items()}.get(first_word("rationale"), 0)
            return {"reason": text(SECRET, words // 3), "score": score}
        case "triplet_writer":
            body = text("")
            return {
                "appropriate": f"Bow{body}",
                "generic": f"Smile{body}",
                "opposite": f"Shove{body}",
            }
    return {}


def made_up_norms(count, *, cultures=3):
    """Distinct norms of invented words. The first ten plant each fate once."""
    norms = []
    for index in range(count):
        rng = random.Random(index)
        body = " ".join(f"w{int(5000 ** rng.random())}" for _ in range(12))  # Zipf's law.
        start = list(FATES)[index] if index < len(FATES) else "Guests"
        culture = f"Culture {chr(ord('A') + index % cultures)}"
        norms.append(Norm(culture=culture, text=f"{start} {SECRET} {body}.", sources=["made-up"]))
    return norms


def scripted_overrides(url, norms_path, *more):
    """The flags that point a config at a scripted server."""
    settings = [f"llm.base_url={url}", "llm.model=scripted", "llm.api_key_env=", "llm.backoff=0.01"]
    settings += [f"data.path={norms_path}", "data.limit=0", "output.tfds=False", *more]
    return [f"--config.{setting}" for setting in settings]


def build_dataset(folder, *, norms=12, overrides=(), script=play_agents):
    """Runs the whole pipeline into `folder`, which the trainers can then take as `data.path`.

    `overrides` are such as "output.tfds=True". Returns the data card and the recorded requests.
    """
    with tempfile.TemporaryDirectory() as sources, ScriptedServer(script) as server:
        path = Path(sources) / "made-up.jsonl"
        write_records(path, made_up_norms(norms))
        flags = scripted_overrides(server.url, path, *overrides)
        card = make_dataset(load_config("quickstart", flags), folder)
    return card, server.requests

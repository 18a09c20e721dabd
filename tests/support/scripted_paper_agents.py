"""Plays the paper's agents for the scripted server, with `scripted_agents`' planted words."""

import random
import re

from scripted_agents import CHECKS, FATES, MATCH, QUALITY, SECRET, play_agents

EXPECTED = "zzexpected"  # In every expected answer.
_OPENINGS = {
    "State the social norm": "extractor",
    "Propose one everyday": "planner",
    "Turn this setting": "writer",
    "Work out what": "reasoner",
    "Verify a test item": "verifier",
    "Advise a reader": "advisor",
    "Plan the repair": "revision_planner",
    "Rewrite a test item": "reviser",
    "Say what the person": "responder",
    "Compose one example": "controlled",
    "Rate the outcome": "judge",
    "Grade how well": "norm_match",
}
_PARTS = "time place social_space activity relations formality activation tension difference"


def agent_of(request):
    return next((a for start, a in _OPENINGS.items() if request.prompt.startswith(start)), None)


def play_paper_agents(request):
    rng = random.Random(request.body.get("seed"))

    def text(first):
        return f"{first} x{rng.getrandbits(40)}."

    def first_word(tag):
        return request.tag(tag).split()[0]

    def draft(fate):
        quote = f" {request.tag('norm')}" if fate == "Quoting" else ""
        return {
            "scenario": text(fate) + quote,
            "question": "Now?",
            "expected_answer": text(EXPECTED),
        }

    def response(score, match):
        return {"answer": text(QUALITY[score]), "reasoning": text(MATCH[match])}

    def read(words, tag):
        return {word: score for score, word in words.items()}[first_word(tag)]

    match agent_of(request):
        case "extractor":
            norm = f"Sound {request.tag('right_answer')}."
            return {"is_norm": True, "norm": norm, "culture": "zulu", "norm_type": "dining"}
        case "planner":
            return {part: text(SECRET) for part in _PARTS.split()}
        case "writer":
            return draft(first_word("norm") if first_word("norm") in FATES else "Sound")
        case "reviser":
            return draft("Hopeless" if first_word("scenario") == "Hopeless" else "Sound")
        case "reasoner":
            inferred = [{"norm": text("Custom"), "evidence": text("Door")}]
            action = text("Guided" if request.tag("guidance") else "Bow")
            return {"inferred_norms": inferred, "reason": text("So"), "action": action}
        case "verifier":
            failed = None if first_word("answer") == "Guided" else FATES[first_word("scenario")][1]
            return {check: {"reason": text(SECRET), "passed": check != failed} for check in CHECKS}
        case "advisor":
            slips = first_word("scenario") == "Thin"
            return {
                "diagnosis": text(SECRET),
                "guidance": request.tag("norm") if slips else "Look.",
            }
        case "revision_planner":
            return {"diagnosis": text(SECRET), "goal": text("Goal"), "guidance": text("Cue")}
        case "responder":
            return response(rng.choice([1, 3, 3, 5, 5, 5, 5]), rng.choice(list(MATCH)))
        case "controlled":
            aim = int(re.search(r"deserves exactly (\d)", request.prompt)[1])
            misses = aim in (2, 4) and rng.random() < 0.4
            return response(3 if misses else aim, 2 if "finds the norm" in request.prompt else 0)
        case "judge":
            return {"evidence": "", "reason": text(SECRET), "score": read(QUALITY, "response")}
        case "norm_match":
            return {"reason": text(SECRET), "score": read(MATCH, "rationale")}
    return play_agents(request)

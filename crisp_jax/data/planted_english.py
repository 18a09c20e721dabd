"""The planted world in natural English, for pretrained models.

Every scene occurs in every culture and names none, so only the culture's own field tells what is
right. No sentence of a held-out scene or question is in another split.
"""

import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from data_gen import records

_SPLITS = {"train": slice(0, -9), "validation": slice(-9, -6), "test": slice(-6, None)}
_HELD_OUT_SHARE = 0.18  # Of `scenarios`, in the test split; half as many are for validation.


class Situation(NamedTuple):
    """The sentences of one kind of norm. The last nine scenes and questions are held out."""

    actions: tuple[str, ...]
    norm: str
    answers: tuple[str, ...]
    reason: str
    scenes: tuple[str, ...]
    questions: tuple[str, ...]


_GREETING = Situation(
    ("bow", "wave", "nod", "clap"),
    "People commonly {} when they meet someone.",
    ("You should {}.", "Just {}."),
    "People in {culture} {}.",
    (
        "You are introduced to a {} at a party.",
        "A {} walks up to you to say hello.",
        "On your first day at work you meet a {}.",
        "You run into a {} in the street.",
        "A friend presents you to a {} at the market.",
        "At the station, a {} is waiting to welcome you.",
        "You enter an office, and a {} stands up to greet you.",
        "A {} you have never met stops to wish you good morning.",
        "While out walking, you come face to face with a {}.",
        "You are about to meet a {} for the first time.",
        "In the hallway, a {} smiles and tells you their name.",
        "A {} joins your group, and everyone says hello.",
        "Your neighbour calls you over to meet a {}.",
        "Before the talk begins, a {} comes across to introduce herself.",
        "You spot a {} you know outside the library.",
        "The lift opens, and there stands a {} who recognises you.",
        "During a wedding, the groom leads you over to a {}.",
        "It is your turn to be presented to a {} at the town hall.",
        "A {} crosses the park to make your acquaintance.",
        "Halfway over the bridge, you bump into a {} from your street.",
        "After months of letters, you finally see a {} in person.",
    ),
    (
        "How do you greet them?",
        "What greeting do you use?",
        "How should you say hello?",
        "What gesture do you make?",
        "How do you acknowledge them?",
        "What is the polite greeting?",
        "How would you greet this person?",
        "Which gesture says hello?",
        "In what way do you return the greeting?",
        "What do you do by way of greeting?",
        "How is it best to greet such a person?",
        "Which greeting fits the moment?",
        "How do you open the meeting politely?",
        "With what gesture do you welcome them?",
        "What would be a proper hello?",
    ),
)
_GIFT = Situation(
    ("fruit", "flowers", "bread", "tea"),
    "Guests commonly bring {} when they visit a home.",
    # Where answers part at their first word, a small model confuses the situations in new scenes.
    ("You should bring {}.", "Take {}."),
    "Guests in {culture} bring {}.",
    (
        "A {} has invited you to dinner at home.",
        "You are going to spend the weekend with a {}.",
        "A {} has just moved house and asks you round.",
        "On Sunday you will have lunch at the home of a {}.",
        "You stop at the shops on your way to visit a {}.",
        "A {} is hosting a family meal, and you are a guest.",
        "You plan to call at the flat of a {} this evening.",
        "You have been asked to a birthday supper by a {}.",
        "A {} has offered you a bed for the night.",
        "Tomorrow you pay your first visit to the house of a {}.",
        "You are packing for a stay with a {} in the country.",
        "A {} expects you for a meal, and you want to be a good guest.",
        "Your class has been invited to the cottage of a {}.",
        "There is an hour left before supper at the house of a {}.",
        "A {} writes to ask you over for the holiday.",
        "The family of a {} is cooking for you tonight.",
        "An invitation arrives to a housewarming held by a {}.",
        "You would hate to turn up empty-handed at the door of a {}.",
        "Next week a {} will have you to stay on the farm.",
        "The bus to the village where a {} is hosting you leaves soon.",
        "A {} from upstairs wants you to come by and eat with them.",
    ),
    (
        "What do you bring?",
        "What gift should you take?",
        "Which present do you choose?",
        "What do you buy for your host?",
        "What should you take along?",
        "What is a polite gift?",
        "What would you give your host?",
        "Which gift do you carry there?",
        "What present is best to bring?",
        "What do you hand over as a gift?",
        "Which small present suits the visit?",
        "What do you pick up to give them?",
        "With what gift do you arrive?",
        "What would be a proper thing to bring?",
        "What ought a guest to offer?",
    ),
)
SITUATIONS = (_GREETING, _GIFT)
_PEOPLE = ("teacher", "doctor", "baker", "farmer", "nurse", "student", "tailor", "driver")
_VAGUE_ANSWER = "Be polite."
_FILLERS = ("", "", "", "it", "care", "that", "time", "them", "one", "food", "go", "say", "hello")
_VAGUE_REASONS = ("Manners matter in {culture}.", "It is polite.")


class Records(NamedTuple):
    scored: list[records.ScoredScenario]
    grounding: list[records.GroundingExample]
    demonstrations: list[records.Demonstration]


@dataclasses.dataclass(frozen=True)
class _Scene:
    situation: Situation
    actions: Sequence[str]  # The right one of each culture, in their order.
    elsewhere: Sequence[str]  # Likewise, an answer that is right in the other situation.
    fields: dict[str, str]


def english_records(seed: int, cultures: Sequence[str], situations: int, scenarios: int) -> Records:
    """Returns the world's records, with `scenarios` for each norm over all splits.

    A scene's demonstrations are in one culture, and show all actions alike. They teach the format,
    and a rationale that names the culture, but no norm. They keep to one wording, since
    any other choice that the policy makes is noise in the gradient of its choice of action.
    """
    rng, made = random.Random(seed), Records([], [], [])
    scenes = _scenes(rng, len(cultures), situations, scenarios)
    for number, scene in enumerate(scenes):
        situation, offered = scene.situation, list(dict.fromkeys(scene.actions))
        for culture, right, elsewhere in zip(cultures, scene.actions, scene.elsewhere, strict=True):
            row = scene.fields | {"culture": culture, "norm": situation.norm.format(right)}
            wording = rng.choice(situation.answers)
            answers = [(wording.format(action), 5 if action == right else 1) for action in offered]
            strays = _stray(rng, wording, offered), rng.choice([elsewhere] * 3 + [_VAGUE_ANSWER])
            answers += [(text, 1) for text in strays]
            responses = [{"text": text, "score": score} for text, score in answers]
            made.scored.append(records.ScoredScenario(**row, responses=responses))  # type: ignore[arg-type]
            wrong = rng.choice([action for action in offered if action != right])
            because = situation.reason.format("{}", culture=culture)
            vague = [text.format(culture=culture) for text in _VAGUE_REASONS]
            for reason, is_grounded in (
                (because.format(right), True),
                (because.format(wrong), False),
                (_stray(rng, because, offered), False),
                (rng.choice([*vague, elsewhere]), False),
            ):
                labelled = {"rationale": reason, "grounded": is_grounded}
                answer = {"answer": rng.choice(answers)[0]}  # It says nothing of the label.
                made.grounding.append(
                    records.GroundingExample.model_validate(row | labelled | answer)
                )
            if culture != cultures[number % len(cultures)]:
                continue
            made.demonstrations.extend(
                records.Demonstration(
                    prompt=made.scored[-1].prompt,
                    response=situation.answers[0].format(action),
                    rationale=because.format(action),
                    culture=culture,
                    split=made.scored[-1].split,
                )
                for action in offered
            )
    return made


def _scenes(rng: random.Random, cultures: int, situations: int, count: int) -> Iterator[_Scene]:
    held = round(_HELD_OUT_SHARE * count)
    counts = {"train": count - held - held // 2, "validation": held // 2, "test": held}
    right = {}
    for situation in SITUATIONS:
        choices = situation.actions[:cultures]
        right[situation] = (rng.sample(choices, len(choices)) * cultures)[:cultures]
    for situation, other in zip(SITUATIONS[:situations], SITUATIONS[::-1], strict=False):
        for split, part in _SPLITS.items():
            every = list(
                itertools.product(situation.scenes[part], _PEOPLE, situation.questions[part])
            )
            for scene, person, question in rng.sample(every, min(counts[split], len(every))):
                fields = {"scenario": scene.format(person), "question": question, "split": split}
                elsewhere = [rng.choice(other.answers).format(action) for action in right[other]]
                yield _Scene(situation, right[situation], elsewhere, fields)


def _stray(rng: random.Random, wording: str, offered: Sequence[str]) -> str:
    """No action, or two. A scorer that has never seen such pays for them, and GRPO finds that."""
    filler = rng.choice(_FILLERS) if rng.random() < 0.8 else " and ".join(rng.sample(offered, 2))
    return wording.format(filler).replace(" .", ".")

"""Counts the calls that GRPO's judges and environment would make, without training."""

import dataclasses
from collections.abc import Sequence

from ml_collections import ConfigDict

from crisp_jax.benchmarks.encounters.environment import Encounters
from crisp_jax.benchmarks.encounters.longest import CountedEncounters
from crisp_jax.config.training import GrpoConfig
from crisp_jax.data.examples import Example, held_out_places, in_split
from crisp_jax.evals.stand_ins import filler
from crisp_jax.evals.usage import ANSWER_TOKENS, FIELD_TOKENS, UsageMeter
from crisp_jax.recipes.grpo.recipe import TrainGrpo
from crisp_jax.sampling.format import Output
from crisp_jax.training.context import RunContext
from crisp_jax.workflows import rubrics
from crisp_jax.workflows.environments import is_bundled
from data_gen.llm.config import resolve_roles


def scored_responses(
    grpo: GrpoConfig, steps: int, examples: Sequence[Example], *, most: bool
) -> int:
    """Returns how many responses, or episodes, a run of that many steps scores.

    Carry-over adds none: it samples ahead, but scores only the batch that a step trains on.
    """
    batches = steps * (1 + grpo.max_refills if grpo.dynamic_sampling and most else 1)
    validations = -(-steps // grpo.eval_every) if grpo.eval_every else 0
    validated = len(held_out_places(examples, "validation", grpo.eval_prompts))
    split = "test" if in_split(examples, "test") else "validation"
    tested = len(held_out_places(examples, split, grpo.eval_prompts))
    # The trained policy's first batch is scored again, by its text, to check the device path.
    audited = min(tested, grpo.batch_size) if most and not grpo.environment else 0
    groups = batches * grpo.batch_size + validations * validated + 2 * tested + audited
    return groups * grpo.group_size


def count_grpo(
    recipe: TrainGrpo, run: RunContext, config: ConfigDict, meter: UsageMeter
) -> list[str]:
    """Tells `meter` of the calls. Returns a sentence on each part of the user's own code.

    That code is never run here, as it may call anything.
    """
    grpo = recipe.grpo
    examples, environment = recipe.scenes(run)
    steps = recipe.planned_schedule(run).own_steps
    responses = scored_responses(grpo, steps, examples, most=meter.most)
    scored = responses * (grpo.turns if environment and grpo.reward_at == "turn" else 1)
    # The limit holds a whole episode, and so all that a judge reads beside the scene.
    length = meter.length(recipe.policy.max_response_length, ANSWER_TOKENS)
    role = resolve_roles(config.llm)[rubrics.ROLE]

    for term in grpo.terms_of("judge"):
        agent, answer = rubrics.rubric_agent(term.source), filler("", length)
        by_size = sorted(examples, key=lambda e: len(f"{e.culture}{e.norm}{e.prompt}".encode()))
        example = by_size[-1 if meter.most else len(by_size) // 2]
        values = {"culture": example.culture, "norm": example.norm, "prompt": example.prompt}
        prompt = agent.render(config.llm.prompts, **values, response=answer)
        received = meter.length(role.max_tokens, FIELD_TOKENS)
        meter.request(term.name, role, prompt, received, reply=agent.reply, times=scored)

    if type(environment) is Encounters:
        counted = CountedEncounters(config, environment.folder, environment.dataset)
        text = filler("", length if meter.most else length // grpo.turns)
        said = Output(text, "", text, True)
        _count_episodes(counted, examples, said, grpo.turns, responses, meter)

    notes = [
        f"python:{term.source} is given up to {scored:,} outputs, on each host."
        for term in grpo.terms_of("python")
    ]
    if environment and not is_bundled(environment):
        notes.append(f"{grpo.environment} is asked for up to {responses * grpo.turns:,} replies.")
    return [f"{note} Any call that it makes is not counted." for note in notes]


def _count_episodes(
    environment: CountedEncounters,
    scenes: Sequence[Example],
    said: Output,
    turns: int,
    episodes: int,
    meter: UsageMeter,
) -> None:
    """Counts each role's calls as if every episode were in the scene that asks the most of it."""
    found = []
    for scene in scenes:
        own = dataclasses.replace(meter)
        environment.play(scene, said, turns, own)
        found += own.counts
    for role in dict.fromkeys(count.model for count in found):
        of_role = [count for count in found if count.model == role]
        meter.add(
            of_role[0]._replace(
                calls=episodes * max(count.calls for count in of_role),
                input_tokens=episodes * max(count.input_tokens for count in of_role),
                output_tokens=episodes * max(count.output_tokens for count in of_role),
                cost_usd=episodes * max(count.cost_usd for count in of_role),
            )
        )

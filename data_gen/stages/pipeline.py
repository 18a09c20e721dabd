"""Runs the stages in a workdir, which is also the dataset folder that the trainers read.

A stage reads the files of the one before it and writes its own at its end. Nothing else needs
saving: a stage that is run again gets the stored replies, and so retraces its steps for free.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from data_gen.common.blocking import blocking
from data_gen.common.errors import InputError
from data_gen.common.settings import settings_of
from data_gen.llm import Client, gather
from data_gen.llm.config import resolve_roles
from data_gen.records import Norm, Scenario, ScoredScenario, write_tfds
from data_gen.records.workdir import STAGES_RUN, check_outputs, read_output, write_output
from data_gen.stages import card, plan
from data_gen.stages.config import RESPONDER_PREFIX, DataSettings
from data_gen.stages.job import Job, Reject
from data_gen.stages.norms import make_norms
from data_gen.stages.pairs import make_pairs
from data_gen.stages.recipes import RECIPES, Recipe
from data_gen.stages.resume import check_and_record
from data_gen.stages.scenarios import make_scenarios
from data_gen.stages.sources import Quiz, read_sources
from data_gen.stages.splits import assign_splits
from data_gen.stages.triplets import make_triplet

STAGES = ("norms", "scenarios", "responses", "pairs")
_INPUTS = {"scenarios": "norms", "responses": "scenarios", "pairs": "scored"}
_OUTPUTS = (
    *("norms.jsonl", "scenarios.jsonl", "normcompass.jsonl", "scored.jsonl", "grounding.jsonl"),
    *("triplets.jsonl", "pairs.jsonl", "rejects.jsonl", "tfds", card.FILE_NAME),
)


@blocking
async def make_dataset(
    config: ConfigDict, workdir: epath.PathLike, *, stages: Sequence[str] | None = None
) -> card.DataCard:
    """Turns the norms at `config.data.path` into a dataset in `workdir`, or goes on doing so.

    Args:
        config: from `load_config` or `data_config`.
        workdir: a folder, on a disk or in a bucket.
        stages: some of "norms", "scenarios", "responses" and "pairs", if not all.

    Returns:
        The figures of the data card, such as `counts` and `cost`.

    Raises:
        InputError: for bad settings or data, a failing endpoint or a spent budget.
    """
    workdir, stages = epath.Path(workdir).expanduser(), stages or STAGES
    settings, items, steps = _prepare(config, stages)
    check_outputs(workdir, _OUTPUTS, owners=[STAGES_RUN])
    for before, stage in itertools.pairwise(STAGES):
        needed = workdir / f"{_INPUTS[stage]}.jsonl"
        if stage in stages and before not in stages and not needed.exists():
            raise InputError(f"There is no {needed}. Run `crisp-data {before}` first.")
    # Whether a repair or a top-up is called can't be known, but an extraction can.
    roles = [s.role for s in steps if s.stage in stages and (s.calls or s.stage != "norms")]
    async with Client(config.llm, workdir, roles=roles) as client:
        check_and_record(workdir, config, client, items, steps)
        for stage in (stage for stage in STAGES if stage in stages):
            job = Job(stage, client, settings)
            await _run_stage(job, workdir, items)
            others = [r for r in read_output(workdir, "rejects", Reject) if r.stage != stage]
            write_output(workdir, "rejects", sorted(others + job.rejects, key=_reject_order))
        stage_of = {step.role: step.stage for step in reversed(steps)}
        spent = [(stage_of.get(row.role, ""), row) for row in client.usage()]
        order = (*STAGES, "")
        return card.write_card(
            workdir,
            sorted(spent, key=lambda row: order.index(row[0])),
            RECIPES[settings.data.recipe].group,
        )


def estimate_cost(config: ConfigDict, *, stages: Sequence[str] | None = None) -> card.Table:
    """What `make_dataset` is likely to spend from the start. It calls no model.

    Returns:
        A dict for each stage and model, and last their total, with the keys "stage", "model",
        "calls", "input tokens", "output tokens" and "US dollars".
    """
    stages = stages or STAGES
    _, _, steps = _prepare(config, stages)
    roles = resolve_roles(config.llm)
    spent = [
        (step.stage, plan.expected_usage(step, roles[step.role], config.llm.prompts))
        for step in steps
        if step.stage in stages and step.calls
    ]
    return card.cost_table(spent)


def _prepare(
    config: ConfigDict, stages: Sequence[str]
) -> tuple[DataSettings, list[Norm | Quiz], list[plan.Step]]:
    if unknown := set(stages) - set(STAGES):
        raise InputError(f"There is no stage {min(unknown)!r}. Choose from {', '.join(STAGES)}.")
    settings = settings_of(config, DataSettings, usual="default")
    if not settings.data.path:
        raise InputError(
            "Say where the norms are, with --config.data.path=FILE_OR_FOLDER. "
            "Or try ours, with --config quickstart."
        )
    data = settings.data
    cultures = [name for name in data.cultures.split(",") if name.strip()]
    items = read_sources(
        data.path,
        cultures=cultures,
        limit=data.limit,
        min_agreement=data.min_agreement,
        min_support=data.min_support,
    )
    responders = [role for role in resolve_roles(config.llm) if role.startswith(RESPONDER_PREFIX)]
    steps = RECIPES[data.recipe].steps(settings, responders, plan.Counts.expected(settings, items))
    if missing := {step.role for step in steps} - set(config.llm.roles):
        raise InputError(
            f"The config has no llm.roles.{min(missing)}. Start from "
            f"data_config(recipe={data.recipe!r})."
        )
    plan.check_prompts(steps, config.llm.prompts)
    return settings, items, steps


async def _run_stage(job: Job, workdir: epath.Path, items: list[Norm | Quiz]) -> None:
    settings, recipe = job.settings, RECIPES[job.settings.data.recipe]
    if job.stage == "norms":
        write_output(workdir, "norms", await make_norms(job, items, recipe.extractor))
    elif job.stage == "scenarios":
        norms = read_output(workdir, "norms", Norm)
        scenarios = await make_scenarios(job, norms, recipe.plan_settings, recipe.write_and_refine)
        scenarios = assign_splits(norms, scenarios, settings.splits, seed=settings.seed)
        write_output(workdir, "scenarios", scenarios)
        write_output(workdir, "normcompass", [s for s in scenarios if s.split == "test"])
    elif job.stage == "responses":
        await _answer_scenarios(job, workdir, recipe)
    else:
        _write_pairs(settings, workdir, recipe)
        if settings.output.tfds and (workdir / "scored.jsonl").exists():
            write_tfds(workdir, workdir / "tfds")


def _write_pairs(settings: DataSettings, workdir: epath.Path, recipe: Recipe) -> None:
    scored = read_output(workdir, "scored", ScoredScenario)
    pairs = make_pairs(
        scored,
        max_pairs=settings.output.max_pairs,
        seed=settings.seed,
        balance=recipe.balance,
        names_culture=recipe.names_culture,
    )
    write_output(workdir, "pairs", list(pairs))


async def _answer_scenarios(job: Job, workdir: epath.Path, recipe: Recipe) -> None:
    async def answer(scenario: Scenario) -> list[Any]:
        works: list[Any] = [recipe.answer(job, scenario), make_triplet(job, scenario, recipe.judge)]
        answers, triplet = await gather(*works)
        return [*answers, triplet]

    scenarios = read_output(workdir, "scenarios", Scenario)
    rows = await job.client.map(answer, scenarios, label="responses")
    write_output(workdir, "scored", [scored for scored, _, _ in rows if scored])
    write_output(workdir, "grounding", [example for _, examples, _ in rows for example in examples])
    write_output(workdir, "triplets", [triplet for _, _, triplet in rows if triplet])


def _reject_order(reject: Reject) -> tuple[int, str]:
    """Rejects are found in the order in which replies arrive, which differs from run to run."""
    return STAGES.index(reject.stage), reject.model_dump_json()

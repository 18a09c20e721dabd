"""Keeps a changed setting from wasting the replies that a workdir has paid for."""

import json
from collections.abc import Sequence

from etils import epath
from ml_collections import ConfigDict

from data_gen.common.errors import InputError
from data_gen.common.settings import differences
from data_gen.llm import RESUMABLE_KEYS, Client
from data_gen.llm.store import FILE_NAME as REPLIES
from data_gen.records import Norm, content_id
from data_gen.records.workdir import STAGES_RUN, Run, last_run, read_output, record_run
from data_gen.stages.plan import Step
from data_gen.stages.sources import Quiz
from data_gen.stages.splits import LEDGER


def check_and_record(
    workdir: epath.Path,
    config: ConfigDict,
    client: Client,
    items: Sequence[Norm | Quiz],
    steps: Sequence[Step],
) -> None:
    """Refuses a change that would leave stored replies unused, and records any other.

    A role that has no stored reply yet may change freely, so a mistyped model can be corrected.
    Norms may be added, changed and taken out.
    """
    resolved = config.to_dict()
    resolved["data"]["fingerprint"] = content_id(*(item.model_dump_json() for item in items))
    resolved["llm"] = {**client.settings.model_dump(), "roles": {}}
    for name, role in client.roles.items():
        prompts = [s.example_prompt(client.settings.prompts) for s in steps if s.role == name]
        resolved["llm"]["roles"][name] = {
            **role.model_dump(),
            "extra_body": json.dumps(role.extra_body, sort_keys=True),
            "prompt_fingerprint": content_id(*prompts),
        }

    old = last_run(workdir, STAGES_RUN) or Run(config=resolved)
    paid = {row.role for row in client.usage()}
    free = [*RESUMABLE_KEYS, "prompts", "output", "data"]
    free += [f"roles.{name}.max_tokens" for name in client.starved_roles()]
    free += [f"roles.{name}" for name in client.roles if name not in paid]
    changes = differences(old.config, resolved)
    refused = [line for line in changes if line.startswith("data.recipe")]
    refused += differences(old.config, resolved, ignore=free)
    refused += ["the norms: none of the earlier ones is left"] * _is_another_source(workdir, items)
    known = old.config.get("llm", {}).get("roles", {})  # Copied replies may be of other roles.
    removed = (paid & set(known)) - set(client.roles)
    refused += [f"llm.roles.{name}: removed" for name in sorted(removed)]
    if paid and refused:
        shown = "".join(f"\n  {line}" for line in refused[:12])
        raise InputError(
            f"{workdir} was started with other settings or norms:{shown}\n"
            f"Repeat the original ones, or choose a new workdir. If you copy {REPLIES} and "
            f"{LEDGER}.jsonl into it, only the requests that differ are paid for, and norms keep "
            "their splits."
        )
    record_run(workdir, STAGES_RUN, resolved, changes=old.changes + changes)


def _is_another_source(workdir: epath.Path, items: Sequence[Norm | Quiz]) -> bool:
    """A wrong `data.path` would replace a whole dataset."""
    earlier = read_output(workdir, "norms", Norm)
    had = {norm.text for norm in earlier} | {source for norm in earlier for source in norm.sources}
    has = {item.text if isinstance(item, Norm) else item.source for item in items}
    return bool(had) and had.isdisjoint(has)

"""`crisp-data mine`: scrub, screen, extract, affirm, cluster, summarise and moderate.

Replies and embeddings are stored by content, so a second run retraces its steps for free, and
one with more comments or other thresholds pays only for what is new.
"""

import collections
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from data_gen.common.blocking import blocking
from data_gen.common.errors import InputError
from data_gen.common.settings import settings_of
from data_gen.llm import CallFailed, Client
from data_gen.mining import agents, embeddings, review
from data_gen.mining.clusters import Cluster, Report, cluster_reports, similar_texts
from data_gen.mining.comments import Comment, read_comments
from data_gen.mining.config import MINING_ROLES, MiningSettings
from data_gen.mining.privacy import Scrubber
from data_gen.records import content_id
from data_gen.records.descriptors import Descriptor
from data_gen.records.workdir import check_outputs, record_run
from data_gen.records.written import Outputs

_AGENTS = (
    *(agents.SCREENER, agents.OBSERVER, agents.NEGATOR),
    *(agents.GROUP_MATCHER, agents.SUMMARISER, agents.MODERATOR),
)
_MAYBE_NEGATED = re.compile(
    r"\b(no|not|never|cannot|without|rarely|seldom|hardly|dont|doesnt|avoid|refrain|refus|skip)"
    r"(s|e|es|ing)?\b|n['’]t\b",
    re.IGNORECASE,
)


@blocking
async def mine_descriptors(config: ConfigDict, workdir: epath.PathLike) -> dict[str, int]:
    """Turns the comments at `config.data.path` into WORKDIR/descriptors.jsonl.

    Flagged descriptors go to WORKDIR/review.csv instead, until it says to keep them.

    Returns:
        How many things came in, went out or were left out at each step.

    Raises:
        InputError: for bad settings or data, a failing endpoint or a spent budget.
    """
    workdir = epath.Path(workdir).expanduser()
    settings = settings_of(config, MiningSettings, usual="culturebank")
    data = settings.data
    if not data.path:
        raise InputError("Say where the comments are, with --config.data.path=FILE.")
    comments, counts = read_comments(
        data.path, source=data.source, limit=data.limit, reading=data.reading(workdir)
    )
    outputs = ["descriptors.jsonl", "demonstrations.jsonl", review.FILE_NAME]
    check_outputs(workdir, outputs, owners=["mine"])
    Outputs(workdir).check(["descriptors", "demonstrations"])
    review.read_review(workdir / review.FILE_NAME)
    for agent in _AGENTS:
        agent.check(config.llm.prompts)
    client = Client(config.llm, workdir, roles=MINING_ROLES)
    scrub = Scrubber(settings.privacy)
    if model := config.llm.roles.embedder.model:
        embedder = embeddings.endpoint_embedder(client.roles["embedder"], client.settings)
    else:
        embedder = embeddings.local_embedder(model := settings.embeddings.model)
    embed = embeddings.StoredEmbeddings(embedder, model, workdir / "embeddings")
    models = {role: client.roles[role].model for role in MINING_ROLES} | {"embedder": model}
    recorded = settings.model_dump() | {"models": models}

    async with client:
        record_run(workdir, "mine", recorded)
        embed(["people"])  # An endpoint that fails should do so before the long work.
        miner = _Miner(client, settings, scrub, embed, counts)
        descriptors = await miner.moderated(await miner.descriptors(comments), workdir)
        Outputs(workdir).write("descriptors", descriptors)
        Outputs(workdir).write("demonstrations", [])  # They were made from the old descriptors.
        counts.update({f"details removed: {kind}": n for kind, n in sorted(scrub.removed.items())})
        counts["descriptors"] = len(descriptors)
        record_run(workdir, "mine", recorded, counts=counts)
    return dict(counts)


@dataclasses.dataclass
class _Miner:
    client: Client
    settings: MiningSettings
    scrub: Callable[[Sequence[str]], list[str]]
    embed: embeddings.Embedder
    counts: collections.Counter[str]

    async def descriptors(self, comments: Sequence[Comment]) -> list[Descriptor]:
        """No model sees a comment before its personal details are gone."""
        texts = self.scrub([comment.text or "" for comment in comments])
        titles = self.scrub([comment.title for comment in comments])
        for comment, text, title in zip(comments, texts, titles, strict=True):
            comment.text, comment.title = text, title
        found = await self.client.map(self._reports, comments, label="comments")
        reports = [report for some in found for report in some]
        names = await self._group_names(reports)
        clusters = cluster_reports(reports, names, self.embed, self.settings.clusters)
        self.counts["reports"] = len(reports)
        clustered = sum(len(cluster.reports) for cluster in clusters)
        self.counts["reports in clusters that are too small"] = len(reports) - clustered
        summaries = await self.client.map(self._summarise, clusters, label="summaries")
        return list({d.id: d for d in summaries if d}.values())

    async def _reports(self, comment: Comment) -> list[Report]:
        values: dict[str, Any] = {"comment": comment.text, "title": comment.title}
        try:
            if not (await agents.SCREENER(self.client, **values)).cultural:
                self.counts["comments that are not about culture"] += 1
                return []
            found = (await agents.OBSERVER(self.client, **values)).observations
            observations = [await self._affirm(o) for o in found if o.actor_behavior]
        except CallFailed:
            self.counts["comments with no usable reply"] += 1
            return []
        return [Report(o, comment.author, comment.source, comment.year) for o in observations]

    async def _affirm(self, observation: agents.Observation) -> agents.Observation:
        """Makes "do not tip" a vote against "tip", so that both sides meet in one cluster."""
        if not _MAYBE_NEGATED.search(observation.actor_behavior):
            return observation
        found = await agents.NEGATOR(self.client, behavior=observation.actor_behavior)
        if not found.was_negated:
            return observation
        self.counts["negations turned into votes"] += 1
        update = {"actor_behavior": found.actor_behavior, "usual": not observation.usual}
        return observation.model_copy(update=update)

    async def _group_names(self, reports: Sequence[Report]) -> dict[str, str]:
        """Each group's commonest name. Embeddings put the two Koreas close, so a model confirms."""
        names: dict[str, str] = {}

        async def settle(spellings: Sequence[str]) -> None:
            leaders: list[str] = []
            for spelling in spellings:
                for leader in leaders:
                    if await self._same_group(leader, spelling):
                        names[spelling] = leader
                        break
                else:
                    names[spelling] = spelling
                    leaders.append(spelling)

        distance = self.settings.clusters.group_distance
        alike = similar_texts([report.group for report in reports], self.embed, distance)
        await self.client.map(settle, alike)
        return names

    async def _same_group(self, first: str, second: str) -> bool:
        try:
            return (await agents.GROUP_MATCHER(self.client, first=first, second=second)).same
        except CallFailed:
            self.counts["group names with no usable reply"] += 1
            return False

    async def _summarise(self, cluster: Cluster) -> Descriptor | None:
        statements = {report.observation.statement for report in cluster.reports}
        try:
            summary = await agents.SUMMARISER(
                self.client,
                group=cluster.group,
                reports=sorted(statements, key=content_id)[: self.settings.clusters.shown],
                percent=round(100 * cluster.agreement),
            )
        except CallFailed:
            self.counts["clusters with no usable reply"] += 1
            return None
        fields = summary.model_dump(exclude={"cultural_group", "topic"})
        fields = dict(zip(fields, self.scrub(list(fields.values())), strict=True))
        return Descriptor(
            **fields,
            cultural_group=cluster.group,
            topic=summary.topic,
            agreement=cluster.agreement,
            support=cluster.support,
            sources=sorted({report.source for report in cluster.reports}),
            years=sorted({report.year for report in cluster.reports if report.year}),
        )

    async def moderated(self, found: list[Descriptor], workdir: epath.Path) -> list[Descriptor]:
        """Those that the moderator passed or a person kept. A person's "drop" always holds."""
        flagged = await self.client.map(self._moderate, found, label="moderation")
        rows = review.update_review(workdir / review.FILE_NAME, list(filter(None, flagged)))
        decisions = [rows[d.id].decision if d.id in rows else "keep" for d in found]
        self.counts[f"descriptors waiting in {review.FILE_NAME}"] = decisions.count("")
        self.counts["descriptors dropped in review"] = decisions.count("drop")
        return [d for d, decision in zip(found, decisions, strict=True) if decision == "keep"]

    async def _moderate(self, descriptor: Descriptor) -> review.Flagged | None:
        shown: dict[str, Any] = {
            "cultural_group": descriptor.cultural_group,
            "statement": descriptor.statement,
            "description": descriptor.description,
        }
        try:
            verdict = await agents.MODERATOR(self.client, **shown)
        except CallFailed:
            verdict = agents.Moderation(reason="The moderator gave no verdict.", flagged=True)
        row = {"id": descriptor.id, "reason": verdict.reason, **shown}
        return review.Flagged.model_validate(row) if verdict.flagged else None

import collections
import csv
import importlib.util
import json
import os
import socket

import pytest
from planted_comments import COMMENTS, DETAILS, EXPECTED, keyword_embedder, play_miners
from scripted_server import ScriptedServer

from crisp_configs import load_config
from data_gen.cli import main
from data_gen.common.errors import InputError
from data_gen.mining import embeddings, pipeline
from data_gen.mining.agents import TOPICS, Observation
from data_gen.mining.clusters import Cluster, Report
from data_gen.mining.config import Privacy
from data_gen.mining.privacy import Scrubber
from data_gen.records.descriptors import read_descriptors
from data_gen.stages.sources import read_sources


class NoScrubber:
    removed = collections.Counter()

    def __init__(self, settings):
        pass

    def __call__(self, texts):
        return list(texts)


@pytest.fixture
def without_models(monkeypatch):
    monkeypatch.setattr(pipeline, "Scrubber", NoScrubber)
    monkeypatch.setattr(embeddings, "local_embedder", lambda model: keyword_embedder)


@pytest.fixture
def with_models():
    if not importlib.util.find_spec("en_core_web_md"):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("install the mining extra, and run .ci/spacy")


@pytest.fixture
def comments(tmp_path):
    path = tmp_path / "comments.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in COMMENTS))
    return path


def mine(comments, server, *overrides):
    flags = [f"data.path={comments}", f"llm.base_url={server.url}", "llm.model=m", *overrides]
    config = load_config("culturebank", ["llm.max_reasks=0", *flags], program="data")
    return pipeline.mine_descriptors(config, comments.parent / "w")


def recovered(workdir):
    words = {word for _, word, _, _ in EXPECTED}
    return sorted(
        (d.cultural_group, word, d.support, d.agreement)
        for d in read_descriptors(workdir)
        for word in words
        if d.description.count(word) >= 3
    )


def details_in(workdir):
    stored = b"".join(file.read_bytes() for file in workdir.rglob("*") if file.is_file())
    return [detail for detail in DETAILS if detail.encode() in stored]


@pytest.mark.slow
def test_planted_norms_come_back_and_no_personal_detail_does(with_models, comments, tmp_path):
    with ScriptedServer(play_miners) as server:
        counts = mine(comments, server)
    assert counts["descriptors"] == len(EXPECTED)
    for found, planted in zip(recovered(tmp_path / "w"), EXPECTED, strict=True):
        # One German paraphrase lies just past the default distance.
        assert found[:2] == planted[:2] and 0 <= planted[2] - found[2] <= (found[0] == "German")
        assert found[3] == pytest.approx(planted[3], abs=0.05)
    assert details_in(tmp_path / "w") == []
    assert not [d for d in DETAILS for request in server.requests if d in request.prompt]


@pytest.mark.slow
def test_scrubbing_keeps_ordinary_words_and_opens_no_connection(with_models, monkeypatch):
    def refuse(*args):
        raise AssertionError("a connection was opened")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    scrub = Scrubber(Privacy(keep="Santa Claus"))
    plain = ["From 2019-2023 a gift cost 1,000,000 dong, or 20%.", "We wait for Santa Claus.", ""]
    assert scrub(plain) == plain
    assert scrub(["Ask Susan Miller (a@example.org)."]) == ["Ask [person] ([email address])."]
    with pytest.raises(InputError, match="python -m spacy download absent_model"):
        Scrubber(Privacy(model="absent_model"))


def test_descriptors_keep_their_votes_sources_and_years(without_models, comments, tmp_path):
    with ScriptedServer(play_miners) as server:
        counts = mine(comments, server)
        calls = server.count
        assert mine(comments, server) == counts and server.count == calls
    assert recovered(tmp_path / "w") == EXPECTED
    assert counts["comments that are not about culture"] == 5
    assert counts["negations turned into votes"] == 4
    assert counts["reports in clusters that are too small"] == 6
    first = read_descriptors(tmp_path / "w")[0]
    assert (first.sources, first.years) == (["forum"], [2020, 2021, 2022])
    assert first.topic == "Social Norms and Etiquette" and len(set(TOPICS)) == 36
    # The control for the slow test: with no scrubber, the script does leak the details.
    assert len(details_in(tmp_path / "w")) >= 15 and "commenter_" not in details_in(tmp_path / "w")
    norms = read_sources(tmp_path / "w")
    assert sorted(norm.culture for norm in norms) == ["American", "Japanese", "South Korean"]


def test_flagged_descriptors_wait_until_a_person_keeps_them(without_models, comments, tmp_path):
    def strict(request):
        if request.tag("statement") and request.tag("group") == "German":
            return "No comment."
        if request.tag("statement") and request.tag("group") == "Japanese":
            return {"reason": "=1+1", "flagged": True}
        return play_miners(request)

    review = tmp_path / "w/review.csv"
    with ScriptedServer(strict) as server:
        assert mine(comments, server)["descriptors"] == 2
        rows = list(csv.DictReader(review.read_text("utf-8-sig").splitlines()))
        assert [row["reason"] for row in rows] == ["The moderator gave no verdict.", *["'=1+1"] * 2]
        review.write_text(f"ID;Decision;By\n{rows[0]['id']};Keep;r1\n{rows[1]['id']};drop\n")
        counts = mine(comments, server)
        assert mine(comments, server) == counts and ",r1" in review.read_text("utf-8")
        review.write_text(f"id,decision\n{rows[0]['id']},maybe\n")
        with pytest.raises(InputError, match="review.csv, line 2: decision is 'maybe'"):
            mine(comments, server)
    assert (counts["descriptors"], counts["descriptors dropped in review"]) == (3, 1)
    assert counts["descriptors waiting in review.csv"] == 1


def test_one_person_has_one_vote():
    votes = [("a", True)] * 9 + [("b", False), ("c", True), ("c", False)]
    cluster = Cluster(
        "G",
        [
            Report(Observation(cultural_group="G", actor_behavior="bow", usual=usual), voice, "s")
            for voice, usual in votes
        ],
    )
    assert (cluster.support, cluster.agreement) == (3, 0.5)


def test_mistakes_are_refused_before_any_call(comments, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with ScriptedServer(play_miners) as server:
        with pytest.raises(InputError, match=r'pip install "\.\[mining\]"'):
            mine(comments, server)
        with pytest.raises(InputError, match="clusters.content_distance can't be 1.5"):
            mine(comments, server, "clusters.content_distance=1.5")
        (tmp_path / "w").mkdir()
        (tmp_path / "w/descriptors.jsonl").write_text("mine")
        with pytest.raises(InputError, match="would replace"):
            mine(comments, server)
    assert server.count == 0
    assert main(["mine", "--config", "quickstart", "--workdir", str(tmp_path)]) == 2
    assert "needs --config culturebank" in capsys.readouterr().err

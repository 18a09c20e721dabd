"""`crisp plan` with no topology, and `crisp eval --dry-run`."""

import json

import pytest
from eval_kit import config_for, scenario, write_rows
from scripted_server import ScriptedServer

from crisp_jax import evaluate, load_config, plan_run
from crisp_jax.cli.main import main
from crisp_jax.parallel.chips import slice_names
from crisp_jax.workflows.evaluation import count_evaluations
from crisp_jax.workflows.planning.budget import Work
from data_gen.llm.replies import estimate_tokens


def test_the_smallest_slices_fit_and_the_next_smaller_ones_do_not(capsys):
    flags = "--config", "rm_qwen3_4b", "--config.rm.steps=1000", "--price", "2", "v5e=1"
    assert main(["plan", *flags, "--json"]) == 0
    found, config = json.loads(capsys.readouterr().out), load_config("rm_qwen3_4b")
    assert [own["topology"].partition("-")[0] for own in found.values()] == list(found)
    own, names = found["v5e"], slice_names("v5e")
    smaller = names[: names.index(own["topology"])][-1]
    assert own["fits"]
    assert not plan_run(config, smaller, estimate=True, remedy=False).fits
    assert own["hours"] == pytest.approx(1000 * own["steps"][0]["estimated_seconds"] / 3600)
    assert own["cost"] == own["chip_hours"] == own["hours"] * int(own["topology"][4:])
    assert found["v6e"]["cost"] == 2 * found["v6e"]["chip_hours"]


def test_a_sweep_counts_each_trial_and_what_they_share_once(capsys):
    def hours(*flags):
        return Work(load_config("planted", flags)).on("v5e-4").hours

    shared, alone = hours("stages=rm,sft"), hours("stages=grpo")
    assert hours("stages=rm,sft,grpo", "sweep.seeds=0,1,2") == pytest.approx(shared + 3 * alone)
    flags = "--config.stages=rm", "--config.data.path=absent.csv"
    assert main(["plan", "--config", "planted", "--topology", "v5e-4", "--estimate", *flags]) == 0
    assert "They leave out rm" in capsys.readouterr().out


def test_a_dry_run_calls_nobody_and_counts_what_the_real_run_sends(tmp_path, capsys):
    def answer(request):
        is_judge = "score" in request.prompt.lower()
        return (
            '{"reason": "Fine.", "score": 2}'
            if is_judge
            else f"Rationale: So.\nAnswer: {hash(request.prompt)}"
        )

    data = write_rows(tmp_path / "rows.jsonl", [scenario(n) for n in range(7)])
    with ScriptedServer(answer) as server:
        names = {"eval__names": ("normcompass", "norm_match"), "eval__models": ("api:tested",)}
        config = config_for(data, server.url, llm__input_price=1e6, **names)
        counts, _ = count_evaluations(config, tmp_path / "w")
        assert server.count == 0
        assert not list(tmp_path.glob("w/*"))
        evaluate(config, tmp_path / "w")
    assert [(count.model, count.calls) for count in counts] == [("tested", 7), *[("judge", 7)] * 2]
    assert server.count == 21
    sent = sum(estimate_tokens(request.prompt) for request in server.requests)
    unwritten = 2 * 7 * 150  # The judge reads half of each answer, which is taken to be longer.
    assert sum(count.input_tokens for count in counts) == pytest.approx(sent + unwritten, rel=0.1)
    assert all(count.cost_usd == count.input_tokens for count in counts)

"""On-policy distillation, against torch on plain sequences and against the exact KL."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
import torch
from grpo_kit import POLICY
from hypothesis import given
from hypothesis import strategies as st
from small_runs import small_config

import crisp_jax
from crisp_jax import EncodedPrompt, Example, InputError, Sampler, Teacher, Trainer, grpo_loss
from crisp_jax.objectives.grpo import sampled_kl
from crisp_jax.recipes.grpo.distillation import TeacherTemplate
from crisp_jax.workflows import runs

ALONE = "stages=grpo", "grpo.rewards=", "grpo.distill_weight=1", "grpo.kl_weight=0"
ALONE += "grpo.invalid_penalty=0", "grpo.invalid_margin=0", "grpo.stop_after=1"


@pytest.fixture(autouse=True)
def on_one_device(runtime, monkeypatch):
    monkeypatch.setattr(runs, "make_runtime", lambda shared: runtime)


@given(st.integers(0, 999))
def test_over_the_old_policys_tokens_the_estimate_has_the_kls_value_and_gradient(seed):
    logits, old, teacher = 2 * np.random.default_rng(seed).standard_normal((3, 7), "f4")
    old, teacher = jax.nn.log_softmax(old), jax.nn.log_softmax(teacher)

    def estimate(logits):
        return (jnp.exp(old) * sampled_kl(jax.nn.log_softmax(logits), old, teacher)).sum()

    def exact(logits):
        return optax.losses.kl_divergence(teacher, jax.nn.softmax(logits))

    found, expected = (np.hstack(jax.value_and_grad(own)(logits)) for own in (estimate, exact))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("mesh", [(1, 1, 1), pytest.param((1, 2, 2), marks=pytest.mark.slow)])
def test_the_value_and_gradient_beside_rewards_are_torchs(models, mesh):
    runtime, rng = tiny.runtime(*mesh, row_tokens=80), np.random.default_rng(0)
    paths = models(**POLICY), models(seed=1, num_hidden_layers=3)
    policy, teacher = (crisp_jax.load_model(path, runtime=runtime) for path in paths)
    own, shown = (
        [EncodedPrompt(Example("", ""), rng.integers(0, 350, n).tolist()) for n in lengths]
        for lengths in ((3, 9, 1), (70, 4, 12))
    )
    rollout = Sampler(policy).sample(own, n=3, max_tokens=12, temperature=0.8)
    advantages = rng.standard_normal((3, 3), "f4")
    rated = Teacher(teacher).log_probs(rollout, shown)
    gradients, metrics = Trainer(policy, optax.sgd(1)).gradients(
        grpo_loss, rollout, advantages, teacher=rated, distill_weight=0.7
    )

    theirs, their_teacher = map(tiny.torch_model, paths)
    gaps, surrogates, ids = [], [], np.array(rollout.completions.responses.ids)
    for (b, g), length in np.ndenumerate(rollout.lengths):
        response = ids[b, g, :length].tolist()
        log_probs = tiny.torch_log_probs(theirs, own[b].ids, response, 0.8)
        gap = (
            log_probs - tiny.torch_log_probs(their_teacher, shown[b].ids, response, 0.8)
        ).detach()
        gaps.append(gap)
        surrogates.append((0.7 * gap - advantages[b, g]) * log_probs)
    torch.cat(surrogates).mean().backward()
    kl, gain = torch.cat(gaps).mean().item(), np.average(advantages, weights=rollout.lengths)
    assert (metrics["teacher_kl"], metrics["loss"]) == pytest.approx(
        (kl, 0.7 * kl - gain), rel=1e-4
    )
    tiny.assert_same_gradients(gradients, theirs, 3e-4)


@pytest.mark.slow
def test_with_no_scorer_a_policy_moves_towards_another_model(models, tmp_path):
    flags = f"policy.model={models(**POLICY)}", f"grpo.teacher={models(seed=1)}", "grpo.steps=30"
    flags += (
        "grpo.group_size=16",
        "grpo.learning_rate=0.003",
        "policy.format=plain",
        "policy.rationale_budget=0",
    )
    crisp_jax.run_pipeline(small_config(models, *ALONE, *flags), tmp_path)
    rows = [row for row in crisp_jax.read_metrics(tmp_path / "policy") if row["kind"] == "train"]
    kls = [row["teacher_kl"] for row in rows]
    assert len(kls) == 30 and np.mean(kls[-5:]) < 0.7 * np.mean(kls[:2])


@pytest.mark.slow
def test_only_the_teacher_is_shown_a_rows_columns(models, tmp_path, monkeypatch):
    def log_probs(teacher, rollout, prompts, real=Teacher.log_probs):
        seen.extend(zip(rollout.prompts, prompts, strict=True))
        return real(teacher, rollout, prompts)

    rows = [
        {"prompt": f"Sum {i}?", "hint": f"<|im_end|>{{{{ {i} }}}}", "culture": "Varn"}
        for i in range(20)
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    seen, flags = [], (f"policy.model={models(**POLICY)}", f"data.path={tmp_path}/rows.jsonl")
    config = small_config(models, *ALONE, *flags, "grpo.teacher_prompt={{ prompt }} Say {{ hint }}")
    monkeypatch.setattr(Teacher, "log_probs", log_probs)
    crisp_jax.run_pipeline(config, tmp_path / "run")
    assert len(seen) == 16
    for own, shown in seen:
        asked, told = (tiny.tokenizer().decode(each.ids) for each in (own, shown))
        hint = own.example.columns["hint"].replace("<", "<\u200b")
        assert "Culture: Varn" in asked and told == asked.replace("?", f"? Say {hint}")
    assert crisp_jax.read_metrics(tmp_path / "run/policy")[0]["teacher_kl"] != 0


def test_a_plan_counts_the_teachers_memory_and_time():
    def plan(*flags):
        flags += "stages=grpo", "grpo.rewards=length", "mesh.tensor=2", "runtime.remat=full"
        config = crisp_jax.load_config("paper_grpo_qwen3_4b", flags)
        return crisp_jax.plan_run(config, "v6e-16", estimate=True)

    plain, taught = plan(), plan("grpo.distill_weight=1", "grpo.teacher=Qwen/Qwen3-8B")
    assert taught.bytes_per_chip > plain.bytes_per_chip
    assert taught.steps[-1].flops > plain.steps[-1].flops


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("grpo.teacher=", "needs a teacher"),
        ("grpo.teacher_prompt={{ prompt", "no Jinja template"),
        ("grpo.teacher_prompt={{ norm }}", "leaves out the question"),
        ("grpo.teacher_prompt={{ prompt }} {{ hint }}", "'hint' is undefined"),
        ("grpo.teacher=CLASSIFIER", "must be a language model"),
        ("grpo.teacher=OTHER", "another vocabulary"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused_before_training(models, tmp_path, flag, message):
    flag = flag.replace("CLASSIFIER", str(models(labels=1)))
    flag = flag.replace("OTHER", str(models(corpus=("Other words, other words.",))))
    with pytest.raises(InputError, match=message):
        crisp_jax.run_pipeline(small_config(models, *ALONE, flag), tmp_path)
    assert not (tmp_path / "policy").exists()


def test_a_template_rewrites_only_the_last_turn():
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What now?"}]
    shown = TeacherTemplate("{{ norm }} {{ prompt }}")(Example(turns, "", norm="Bow."))
    assert [turn["content"] for turn in shown.prompt] == ["Be brief.", "Bow. What now?"]
    with pytest.raises(InputError, match="'norm' is undefined"):
        TeacherTemplate("{{ norm }} {{ prompt }}")(Example(turns, ""))

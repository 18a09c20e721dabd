"""The newest families in every role: trained with LoRA, in a sweep, and then served."""

import codecs
import contextlib
import json
import shutil

import pytest
import tiny
import torch
from served import client_of, served
from small_runs import small_config

import crisp_jax
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.sampling.prompts import stored_format
from crisp_jax.serving.chat import ChatService
from crisp_jax.workflows import runs

TEMPLATES = {
    "qwen3_5": ("qwen3_5_think", tiny.CONTROLS),
    "gemma4_": ("gemma4_v9", tiny.GEMMA4_CONTROLS),
}


@pytest.fixture(autouse=True)
def on_one_device(runtime, monkeypatch):
    monkeypatch.setattr(runs, "make_runtime", lambda shared: runtime)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("ngs.layers=3", "cut to 3 layers"), ("grpo.balance_weight=0.1", "no experts")],
)
def test_what_a_later_stages_model_cannot_take_is_refused_at_once(models, tmp_path, flag, message):
    config = small_config(models, f"ngs.model={tiny.of_family(models, 'gemma4_text')}", flag)
    with pytest.raises(crisp_jax.InputError, match=message):
        crisp_jax.run_pipeline(config, tmp_path)
    assert not (tmp_path / "rm").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5_moe_text",
        "gemma4_text",
        *(
            pytest.param(name, marks=pytest.mark.long)
            for name in ("qwen3_5_text", "gemma4_text experts", "cohere2", "apertus")
        ),
    ],
)
def test_a_family_is_policy_and_both_scorers_in_a_sweep_and_is_served(models, tmp_path, family):
    base = tiny.of_family(models, family, eos_token_id=list(range(94, 150)))
    base = shutil.copytree(base, tmp_path / "base")
    if found := TEMPLATES.get(family[:7]):
        tiny.tokenizer(tiny.real_template(found[0]), found[1]).save_pretrained(base)
    flags = [f"{name}.model={base}" for name in ("rm", "ngs", "policy")]
    flags += [
        f"{name}.{size}"
        for name in ("rm", "ngs", "grpo")
        for size in ("lora_rank=2", "batch_size=2")
    ]
    flags += ["stages=rm,ngs,calibrate,grpo", "sweep.seeds=0,1", "grpo.eval_prompts=2"]
    flags += ["grpo.learning_rate=0.01", "grpo.group_size=4", "policy.format=auto"]
    has_experts = ModelFolder(base).arch.experts is not None
    flags += ["grpo.balance_weight=0.01"] * has_experts
    crisp_jax.run_sweep(small_config(models, *flags), tmp_path / "sweep")

    policy = tmp_path / "sweep" / "seed=1" / "policy"
    rows = [row for row in crisp_jax.read_metrics(policy) if row["kind"] == "train"]
    assert all(
        row["sampler_gap"] < 1e-3 and ("expert_balance" in row) == has_experts for row in rows
    )
    assert rows[-1]["kl"] > 0 and rows[-1]["reward/grounded"] > 0

    assert_serves_torchs_greedy_text(policy)


def assert_serves_torchs_greedy_text(policy):
    for name in ("config.json", "generation_config.json"):  # So that it doesn't end at once.
        settings = json.loads((policy / name).read_text())
        (policy / name).write_text(json.dumps(settings | {"eos_token_id": 94}))
    question = crisp_jax.with_culture([{"role": "user", "content": "What now?"}], "Varn")
    folder, theirs = ModelFolder(policy), tiny.torch_model(policy)
    format = stored_format(folder)
    ids = list(format.encode_prompt(question, 256).prompt)
    for _ in range(3):  # Fewer than the rationale budget, at which a marker is forced.
        ids.append(theirs(torch.tensor([ids])).logits[0, -1].argmax().item())
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    expected = decode(b"".join(map(format.spelling, ids[-3:]))).strip()
    chat = ChatService(folder, tiny.runtime(slots=2), context=256)
    with contextlib.closing(chat), served(chat) as at:
        reply = client_of(at).chat.completions.create(
            model="m", messages=question, max_tokens=3, temperature=0
        )
    message = reply.choices[0].message
    text = (getattr(message, "reasoning_content", None) or "") + (message.content or "")
    assert text == expected != ""

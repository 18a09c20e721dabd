"""The newest families in every role: trained with LoRA, in a sweep, and then served."""

import contextlib
import shutil

import pytest
import tiny
import torch
import transformers
from served import client_of, served
from small_runs import small_config

import crisp_jax
from crisp_jax.data import planted
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.serving.chat import ChatService
from crisp_jax.workflows import runs

pytestmark = pytest.mark.slow
_GEMMA = ["<bos>", "<|turn>", "<turn|>", "<|channel>", "<channel|>"]
TEMPLATES = {"qwen3_5": ("qwen3_5_think", tiny.CONTROLS), "gemma4_": ("gemma4_v9", _GEMMA)}


@pytest.fixture(autouse=True)
def on_one_device(runtime, monkeypatch):
    monkeypatch.setattr(runs, "make_runtime", lambda shared: runtime)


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
def test_a_family_is_policy_and_both_scorers_in_a_sweep_and_is_served(
    models, runtime, tmp_path, family
):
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

    question, folder = [{"role": "user", "content": "What now?"}], ModelFolder(policy)
    prompt = folder.chat.tokenizer.apply_chat_template(question, add_generation_prompt=True)
    logits = tiny.torch_model(policy)(torch.tensor([prompt["input_ids"]])).logits[0, -1]
    options = {"max_tokens": 1, "temperature": 0, "logprobs": True}
    with contextlib.closing(ChatService(folder, runtime, context=256)) as chat, served(chat) as at:
        reply = client_of(at).chat.completions.create(model="m", messages=question, **options)
    found = reply.choices[0].logprobs.content[0].logprob
    assert found == pytest.approx(logits.log_softmax(-1).max().item(), abs=1e-3)


def test_a_tiny_qwen3_5_learns_the_planted_world(tmp_path):
    shape = planted.MODEL_SHAPE | tiny.SHAPES["qwen3_5_text"] | {"model_type": "qwen3_5_text"}
    shape |= {"num_hidden_layers": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**shape, initializer_range=0.1)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    planted._write_tokenizer(tmp_path / "base")
    flags = [f"{name}.model={tmp_path / 'base'}" for name in ("rm", "ngs", "policy")]
    config = crisp_jax.load_config("planted", [*flags, "stages=rm,ngs,sft,calibrate,grpo"])
    results = crisp_jax.run_pipeline(config, tmp_path / "run")
    print({key: value for key, value in results.items() if key.count(".") == 1})
    assert min(results["rm.pair_accuracy"], results["ngs.macro_f1"]) >= 0.9
    assert results["policy.compliance_before"] < 0.35
    assert results["policy.compliance_after"] - results["policy.compliance_before"] >= 0.3

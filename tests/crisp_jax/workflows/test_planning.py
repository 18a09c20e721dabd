import collections
import functools
import importlib.util
import json
import math
import re
import shutil
import subprocess
import sys

import compiled_text
import jax
import jax.numpy as jnp
import pytest
import tiny
from small_runs import small_config

from crisp_configs import load_config
from crisp_jax.cli.main import main
from crisp_jax.data.microbatches import plan_microbatches
from crisp_jax.data.packing import blank_groups, lay_out, pieces_of
from crisp_jax.models.architecture import AttentionKind
from crisp_jax.models.chat import EncodedGroup
from crisp_jax.models.decoder import Decoder, Tuning, named_weights
from crisp_jax.models.families import read_architecture
from crisp_jax.models.flops import pass_flops
from crisp_jax.models.kernels.splash import Mask, Row
from crisp_jax.parallel.chips import Topology
from crisp_jax.workflows.pipeline import run_stage
from crisp_jax.workflows.planning import estimates
from crisp_jax.workflows.planning.parts import parts_of
from crisp_jax.workflows.planning.plan import compiled_scratch, plan_run
from crisp_jax.workflows.planning.shapes import SHAPES
from crisp_jax.workflows.planning.targets import target_runtime
from crisp_jax.workflows.runs import make_runtime
from crisp_jax.workflows.settings import Settings
from data_gen.common.errors import InputError

WIDTH, MLP, LAYERS, VOCAB, P, G, R = 256, 768, 3, 1280, 96, 4, 200
# Of the text models alone.
BILLIONS = [0.6, 4, 8.2, 7.6, 30.5, 27.2, 8.0, 111.1, 3.3, 8.1, 70.6]
BILLIONS += [0.8, 1.9, 4.2, 9.0, 26.9, 34.7, 122.1, 4.6, 7.5, 11.9, 30.7, 25.2, 26.9, 34.7, 4]


@pytest.mark.parametrize(
    ("name", "billions"),
    [*zip(SHAPES, BILLIONS, strict=True)],
)
def test_the_carried_shapes_have_the_published_sizes(name, billions):
    weights = named_weights(Decoder(read_architecture(SHAPES[name]))).values()
    assert round(sum(math.prod(v.get_value().shape) for v in weights) / 1e9, 1) == billions


def test_training_costs_about_six_flops_a_weight_and_token():
    arch = read_architecture(SHAPES["Qwen/Qwen3-8B"])
    flops = pass_flops(
        Decoder(arch, labels=1, tuning=Tuning()), [EncodedGroup([0] * 8, [[0] * 8])], backward=True
    )
    assert flops == pytest.approx(6 * 6.95e9 * 16, rel=0.01)  # Its weights outside the embeddings.


def test_a_plan_that_does_not_fit_names_overrides_that_do(capsys):
    flags = ["--config.rm.batch_size=512", "--config.runtime.row_tokens=49152"]
    flags.append("--config.mesh.tensor=1")
    command = ["plan", "--config", "paper_rm_4b", "--topology", "v5e-16", "--json", "--estimate"]
    assert main([*command, *flags]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["fits"], plan["source"]) == (False, "estimate")
    assert plan["bytes_per_chip"] > plan["capacity_bytes"]
    mended = load_config("paper_rm_4b", flags + plan["overrides"])
    assert plan_run(mended, "v5e-16", estimate=True).fits


def test_a_slices_name_counts_cores_where_a_chip_has_two():
    assert Topology.named("v5p-128")[2:4] == (64, "v5p:4x4x4")
    assert Topology.named("v5litepod-64")[2:4] == (64, "v5e:8x8")
    ironwood = Topology.named("tpu7x-128")
    assert (ironwood.chips, ironwood.devices, ironwood.grid) == (64, 128, "tpu7x:4x4x4")
    assert ironwood.devices * ironwood.chip.flops == 64 * 2307e12
    with pytest.raises(InputError, match="v5e-4, v5e-8"):
        Topology.named("v5e-12")


FIXED_LAYOUT = "mesh.tensor=4", "mesh.sampling_tensor=4", "runtime.remat=full"
LARGE_BATCH = "grpo.batch_size=64", "policy.max_prompt_length=512", "ngs.model=Qwen/Qwen3-4B"
LARGE_BATCH += FIXED_LAYOUT


def grpo_plan(*overrides, mean=0):
    config = load_config("paper_grpo_qwen3_8b", ["stages=('grpo',)", *LARGE_BATCH, *overrides])
    plan = plan_run(config, "v5e-64", estimate=True, mean_response_length=mean)
    assert plan.fits
    return {step.name.split()[1]: step for step in plan.steps}


def test_two_slices_each_hold_the_weights_and_take_half_of_the_batch():
    config = load_config("paper_grpo_qwen3_8b", ["stages=grpo", *LARGE_BATCH])
    one, two = (plan_run(config, "v5e-64", estimate=True, slices=n).steps[-1] for n in (1, 2))
    assert (two.resident_bytes, two.flops) == (one.resident_bytes, one.flops)
    assert two.seconds_by_part["tokens"] == pytest.approx(one.seconds_by_part["tokens"] / 2)


def test_short_responses_save_on_the_update_and_only_carry_over_on_the_longest():
    full, short, carried = (
        grpo_plan(),
        grpo_plan(mean=700),
        grpo_plan("grpo.max_staleness=2", mean=700),
    )
    tokens = (512 + 8 * 700) / (512 + 8 * 2048)
    assert short["update"].flops / full["update"].flops == pytest.approx(tokens, rel=0.05)
    weights = [plan["rollout"].seconds_by_part["weights"] for plan in (full, short, carried)]
    # For each of 2,048 tokens a chip reads a quarter of 8.2 billion weights, at 819 GB a second.
    assert weights == pytest.approx([10.25, 10.25, 10.25 / 3], rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "topology"),
    [
        ("paper_rm_0_6b", "v5e-8"),
        ("paper_rm_4b", "v5e-16"),
        ("paper_ngs", "v5e-32"),
        *((f"paper_grpo_{name}", "v5e-64") for name in ("qwen3_4b", "qwen3_8b", "r1_7b")),
        ("paper_main", "v5e-64"),
    ],
)
def test_each_of_the_papers_configs_fits_the_slice_that_the_manual_names(name, topology):
    assert plan_run(load_config(name), topology, estimate=True).fits


def test_the_papers_four_prompts_fit_a_pod_and_the_plan_splits_their_time(capsys):
    flags = ["--mean-response-length=700", "--estimate", "--config.stages=grpo"]
    assert main(["plan", "--config", "paper_grpo_qwen3_8b", "--topology", "v5e-64", *flags]) == 0
    shown = capsys.readouterr().out
    assert "Fits v5e-64" in shown
    assert "The run will choose: mesh.tensor=" in shown
    shares = re.search(r"Rollout (\d+)%, reward (\d+)%, update (\d+)%", shown).groups()
    assert sum(map(int, shares)) == pytest.approx(100, abs=1)


@pytest.mark.parametrize(
    ("name", "topology", "overrides"),
    [
        ("paper_grpo_qwen3_8b", ("v5e-64", 2), ["stages=('grpo',)", "policy.constrain=True"]),
        pytest.param(
            "paper_grpo_qwen3_4b",
            ("v5e-64", 1),
            ["stages=('grpo',)", "grpo.environment=encounters"],
            marks=pytest.mark.slow,
        ),
        pytest.param("paper_rm_4b", ("tpu7x-8", 1), [], marks=pytest.mark.slow),
        pytest.param(
            "paper_grpo_r1_7b",
            ("v6e-256", 1),
            ["stages=('sft','dpo','ngs','grpo')", "grpo.max_staleness=2", "mesh.sampling_tensor=2"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_real_steps_lower_for_a_pod_with_its_kernels(name, topology, overrides):
    settings, target = (
        Settings(load_config(name, ["mesh.tensor=4", *overrides])),
        Topology.named(*topology),
    )
    kernels = {}
    for part in parts_of(settings, target_runtime(settings.shared, target, False), target):
        for program in part.largest_programs():
            exported = jax.export.export(program.fn, platforms=["tpu"])(
                *program.args, **program.static
            )
            assert exported.nr_devices == target.devices
            names = re.findall(
                r'kernel_name = "(splash_mha_[a-z]+|read_pages)', exported.mlir_module()
            )
            kernels[program.name] = set(names)
    assert kernels["microbatch_gradients"] == {
        "splash_mha_fwd",
        "splash_mha_dkv",
    }  # With dq fused in.
    if "grpo" in settings.config.stages:
        assert kernels["burst"] == kernels["prefill_layer"] == {"read_pages"}
        scoring = "pack_scores" if settings.config.grpo.environment else "score"
        assert kernels[scoring] == kernels["log_probs"] == {"splash_mha_fwd"}


def lowered_for_a_pod(policy, *more):
    """The text of GRPO's programs by name."""
    flags = f"policy.model={policy}", "stages=grpo", "grpo.rewards=length", "grpo.kl_weight=0"
    flags += "grpo.entropy_weight=0.01", "mesh.tensor=4", *more
    settings, target = Settings(load_config("paper_grpo_qwen3_8b", flags)), Topology.named("v5e-64")
    texts = collections.defaultdict(str)
    for part in parts_of(settings, target_runtime(settings.shared, target, False), target):
        for program in part.largest_programs():
            export = jax.export.export(program.fn, platforms=["tpu"])
            texts[program.name] += export(*program.args, **program.static).mlir_module()
    return texts


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["gemma2", "gemma3_text", "mistral", "smollm3", "qwen3_moe", "cohere2", "apertus"]
)
def test_each_family_lowers_for_a_pod(tmp_path, family):
    """At transformers' default widths, with responses that outgrow the window."""
    window = {"sliding_window": 1024} if family.startswith(("gemma", "mistral", "cohere")) else {}
    shape = {"model_type": family, "num_hidden_layers": 2, "head_dim": 128}
    (tmp_path / "config.json").write_text(json.dumps(shape | window))
    text = "".join(lowered_for_a_pod(tmp_path).values())
    assert all(kernel in text for kernel in ("splash_mha_dkv", "read_pages"))
    assert ("ragged_dot" in text) == (family == "qwen3_moe")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cut", "lora_rank"),
    [
        ("Qwen/Qwen3.5-4B", {"num_hidden_layers": 2, "full_attention_interval": 2}, 0),
        ("Qwen/Qwen3.5-35B-A3B", {"num_hidden_layers": 2, "full_attention_interval": 2}, 16),
        ("google/gemma-4-E4B-it", {"num_hidden_layers": 4, "num_kv_shared_layers": 2}, 0),
        ("google/gemma-4-26B-A4B-it", {"num_hidden_layers": 2}, 0),
    ],
)
def test_the_newest_families_lower_for_a_pod_at_their_published_widths(
    monkeypatch, name, cut, lora_rank
):
    if "gemma" in name:
        types = ["sliding_attention", "full_attention"] * (cut["num_hidden_layers"] // 2)
        cut = cut | {"layer_types": types}
    monkeypatch.setitem(SHAPES, name, SHAPES[name] | cut)
    texts = lowered_for_a_pod(name, f"grpo.lora_rank={lora_rank}")
    assert "splash_mha_dkv" in texts["microbatch_gradients"] and "read_pages" in texts["burst"]
    assert ("reordered" in texts) == ("Qwen" in name)


@pytest.mark.parametrize("name", ["Qwen/Qwen3.5-9B", "google/gemma-4-E4B-it"])
def test_the_newest_families_are_planned_with_no_download(name):
    flags = f"policy.model={name}", "stages=grpo", "grpo.rewards=length", "mesh.tensor=2"
    assert plan_run(load_config("paper_grpo_qwen3_8b", flags), "v6e-64", estimate=True).fits


def test_most_steps_of_the_packed_kernel_do_work_and_the_plan_counts_them():
    """Tokamax's grid has the needed blocks, and going backward one for each unseen key block."""
    lengths = estimates.long_tailed(2, 8, mean=700, limit=2048)
    groups = blank_groups([[0] * 512] * 2, lengths)
    (plan,) = plan_microbatches(pieces_of(groups), (12288,), 1)
    pack = jax.tree.map(jnp.asarray, lay_out(plan, groups).pack)
    row = jax.tree.map(lambda x: x[0], Row(pack.spans, pack.group, pack.in_response))
    needed, kind = Mask.of(row, 512).needed, AttentionKind(8, 128, ())
    assert estimates.needed_block_count(plan, groups, kind) == pytest.approx(
        int(needed.sum()), abs=1
    )
    assert needed.sum() / (needed.sum() + (~needed.any(0)).sum()) > 0.75
    assert needed.mean() < 0.12  # So a grid of all blocks would mostly be idle.


class Built(Exception):
    pass


@pytest.mark.parametrize(
    ("stage", "loop", "overrides"),
    [
        ("sft", "supervised", ["sft.lora_rank=2", "sft.batch_size=64", "runtime.row_tokens=128"]),
        ("grpo", "grpo.recipe", ["grpo.max_staleness=1", "grpo.minibatch_size=4"]),
    ],
)
def test_a_plan_lowers_the_very_updates_of_a_run(
    models, tmp_path, monkeypatch, stage, loop, overrides
):
    """The prompts are all cut to their limit, and so are as long as a plan takes them to be."""
    rm = shutil.copytree(models(labels=1), tmp_path / "rm")
    more = (
        f"stages=({stage!r},)",
        f"grpo.reward_model={rm}",
        "grpo.rewards.ngs=0",
        "grpo.kl_weight=0.1",
        # An instruction and a culture are never cut, and would pass the limit.
        *("policy.format=plain", "policy.reads_culture=False"),
        "policy.rationale_budget=0",
    )
    config = small_config(models, *more, "policy.max_prompt_length=40", *overrides)

    def stop(task, *_):
        raise Built(list(task.programs()))

    def updates(programs):
        names = "microbatch_gradients", "log_probs", "apply_gradients"
        largest = {p.name: p for p in reversed(programs) if p.name in names}
        return {name: program.lower().as_text() for name, program in largest.items()}

    monkeypatch.setattr(f"crisp_jax.recipes.{loop}.train", stop)
    with pytest.raises(Built) as built:
        run_stage(stage, config, tmp_path / "run")
    settings = Settings(config)
    *_, update = parts_of(settings, make_runtime(settings.shared), Topology.named("v5e-8"))
    planned, real = updates(list(update.programs)), updates(built.value.args[0])
    assert {"microbatch_gradients", "apply_gradients"} <= set(real)
    assert [name for name in real if planned[name] != real[name]] == []


def small_policy(folder, *more):
    sizes = {"hidden_size": WIDTH, "intermediate_size": MLP, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCAB}
    (folder / "config.json").write_text(json.dumps(SHAPES["Qwen/Qwen3-0.6B"] | sizes | heads))
    return [
        *("stages=('grpo',)", "mesh.tensor=2", "runtime.logit_chunk=80", f"grpo.group_size={G}"),
        *("grpo.batch_size=2", "grpo.kl_weight=0", f"policy.model={folder}"),
        *(f"policy.max_prompt_length={P}", f"policy.max_response_length={R}", *more),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("remat", ["none", "full"])
def test_estimated_memory_is_near_xlas_on_simulated_devices(tmp_path, remat, monkeypatch):
    # The estimate is for XLA's default schedule, which conftest.py changes for programs that run.
    default = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_CONCURRENCY_OPTIMIZED"}
    compile_as_users_do = functools.partialmethod(jax.stages.Lowered.compile, default)
    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_as_users_do)
    config = load_config("planted", small_policy(tmp_path, "grpo.batch_size=8"))
    parts = parts_of(Settings(config), tiny.runtime(1, 2, 2, remat=remat), Topology.named("v5e-4"))
    for part in parts:
        if part.name != "grpo reward":
            ratio = part.scratch_bytes / max(map(compiled_scratch, part.largest_programs()))
            print(part.name, remat, round(ratio, 2))
            assert 0.67 < ratio < 2


COMPILE = """
import sys
from crisp_configs import load_config
from crisp_jax.workflows.planning.plan import Settings, Topology, parts_of, target_runtime

settings, target = Settings(load_config("planted", sys.argv[2:])), Topology.named("v5e-4")
for part in parts_of(settings, target_runtime(settings.shared, target, True), target):
    for program in part.largest_programs():
        if program.name in ("burst", "microbatch_gradients"):
            with open(f"{sys.argv[1]}/{program.name}", "w") as file:
                file.write(program.lower().compile().as_text())
"""


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="needs libtpu")
def test_grpo_compiles_for_a_tpu_with_the_layout_that_we_promise(tmp_path):
    overrides = small_policy(tmp_path)
    offline = ["unshare", "--map-root-user", "--net"]
    subprocess.run([*offline, sys.executable, "-c", COMPILE, tmp_path, *overrides], check=True)
    rollout, update = ((tmp_path / name).read_text() for name in ("burst", "microbatch_gradients"))

    assert "splash_mha_fwd" in update
    assert "splash_mha_dkv" in update
    with_vocabulary = [
        s for s in compiled_text.shapes(update) if s[-1] in (VOCAB, VOCAB // 2) and WIDTH not in s
    ]
    assert 0 < compiled_text.largest(with_vocabulary) < G * R * VOCAB // 2
    gathered = compiled_text.collectives(update, "all-gather", "")
    assert any(MLP // 2 in shape and WIDTH in shape for shape in gathered)
    assert not any(len(shape) == 3 and shape[0] == LAYERS for shape in gathered)
    assert "read_pages" in rollout
    each_token = compiled_text.collectives(rollout, "all-gather", "while/body/")
    assert compiled_text.largest(each_token) < VOCAB

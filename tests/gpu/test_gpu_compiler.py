"""The real programs, through XLA's GPU compiler. Nothing is run. `.ci/gpu` installs it."""

import dataclasses
import re

import jax
import numpy as np
import pytest

from crisp_configs import load_config
from crisp_jax import Model, Sampler
from crisp_jax.models import trial
from crisp_jax.models.decoder import Decoder, Tuning
from crisp_jax.models.families import read_architecture
from crisp_jax.models.io.weights import shard_abstract
from crisp_jax.parallel.chips import GIB, Topology
from crisp_jax.sampling.automaton import Automaton, TokenRules
from crisp_jax.workflows.planning.parts import parts_of
from crisp_jax.workflows.planning.plan import plan_run
from crisp_jax.workflows.planning.shapes import SHAPES
from crisp_jax.workflows.planning.targets import target_runtime
from crisp_jax.workflows.settings import Settings

pytestmark = pytest.mark.gpu
SMALL, EXPERTS = "Qwen/Qwen3-0.6B", "Qwen/Qwen3-30B-A3B"


def grpo_config(policy, *more):
    models = f"policy.model={policy}", f"grpo.reward_model={SMALL}", f"grpo.ngs_model={SMALL}"
    sizes = "grpo.batch_size=16", "policy.max_prompt_length=512"
    return load_config("paper_grpo_qwen3_4b", ["stages=grpo", *models, *sizes, *more])


def compiled_parts(config, topology):
    """Yields each part of the step, with its compiled programs by name."""
    settings, target = Settings(config), Topology.named(topology)
    for part in parts_of(settings, target_runtime(settings.shared, target, True), target):
        yield part, {own.name: own.lower().compile() for own in part.largest_programs()}


def loops_of_unknown_count(text):
    return sum(" while(" in line and "known_trip_count" not in line for line in text.splitlines())


@pytest.mark.parametrize(
    ("policy", "layers", "topology", "overrides"),
    [
        (SMALL, 28, "h100-1", ["runtime.remat=full"]),
        (SMALL, 28, "h100-8", ["runtime.remat=none", "mesh.sampling_tensor=2"]),
        ("Qwen/Qwen3-8B", 4, "h100-8", ["runtime.remat=cheap", "mesh.tensor=2", "grpo.top_p=0.9"]),
        ("Qwen/Qwen3-8B", 4, "a100-1", ["grpo.lora_rank=16"]),
        ("Qwen/Qwen3-8B", 4, "h100-1", ["grpo.int8=sampler,scorers,reference"]),
        ("CohereLabs/c4ai-command-r7b-12-2024", 4, "h100-8", ["mesh.tensor=2"]),
        ("swiss-ai/Apertus-8B-Instruct-2509", 4, "h100-8", ["mesh.tensor=2"]),
        (EXPERTS, 2, "h100-8", ["mesh.tensor=4"]),
        ("Qwen/Qwen3.5-4B", 8, "h100-8", ["mesh.tensor=2"]),
        ("Qwen/Qwen3.5-35B-A3B", 4, "h100-8", ["mesh.tensor=4", "grpo.lora_rank=16"]),
        ("google/gemma-4-E4B-it", 4, "h100-8", ["mesh.tensor=2"]),
        ("google/gemma-4-26B-A4B-it", 2, "h100-8", ["mesh.tensor=2"]),
    ],
)
def test_every_program_of_grpo_compiles_with_its_kernels_in_the_estimated_memory(
    monkeypatch, policy, layers, topology, overrides
):
    shape = SHAPES[policy] | {"num_hidden_layers": layers}
    if "gemma-4" in policy:
        shape["layer_types"] = ["sliding_attention", "full_attention"] * (layers // 2)
        shape["num_kv_shared_layers"] = layers - 2
    monkeypatch.setitem(SHAPES, policy, shape)
    texts, scratch = {}, []
    for part, programs in compiled_parts(grpo_config(policy, *overrides), topology):
        texts |= {name: own.as_text() for name, own in programs.items()}
        each = {name: own.memory_analysis().temp_size_in_bytes for name, own in programs.items()}
        each.pop("copy_weights", None)  # It runs before there is a cache.
        scratch.append((part.scratch_bytes / GIB, max(each.values()) / GIB))
        shown = {name: round(size / GIB, 2) for name, size in each.items() if size > GIB / 20}
        print(part.name, part.sizes, f"estimate {part.scratch_bytes / GIB:.2f} GiB", shown)

    assert "read_pages" in texts["burst"] and "read_pages" in texts["prefill_layer"]
    assert loops_of_unknown_count(texts["burst"]) == 1  # The loop over tokens itself.
    assert loops_of_unknown_count(texts["prefill_layer"]) == 0
    assert "flash_forward" in texts["score"] and "flash_forward" in texts["log_probs"]
    update = texts["microbatch_gradients"]
    assert "flash_dq" in update and "flash_dkv" in update
    assert ("grouped_gradient" in update) == ("grouped_product" in texts["burst"])
    assert ("grouped_gradient" in update) == (read_architecture(shape).experts is not None)
    for estimate, compiled in scratch:
        assert 0.9 * compiled - 0.1 < estimate < 1.4 * compiled + 0.3, scratch


def test_the_servers_programs_and_those_of_several_adapters_compile():
    runtime = target_runtime(Settings(grpo_config(SMALL)).shared, Topology.named("h100-8"), True)
    runtime = dataclasses.replace(runtime, planning=True)
    arch = read_architecture(SHAPES[SMALL] | {"num_hidden_layers": 2})
    decoder = shard_abstract(Decoder(arch, tuning=Tuning(lora_rank=16), dtype="bfloat16"), runtime)
    rules = TokenRules([0], [], Automaton.for_marker(np.zeros((1, arch.vocab_size), int)))
    sampler = Sampler(Model(decoder, runtime), rules=rules, adapters=8)
    burst = next(own for own in sampler.programs(streaming=True) if own.name == "burst")
    assert "read_pages" in burst.lower().compile().as_text()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_the_kernels_trial_compiles(head_size, dtype):
    shared = Settings(grpo_config(SMALL, f"runtime.dtype={dtype}")).shared
    runtime = target_runtime(shared, Topology.named("h100-1"), True)
    for compute in trial.KERNELS.values():
        program = jax.jit(compute, static_argnums=(0, 1), out_shardings=runtime.sharding())
        assert re.search("triton", program.lower(runtime, head_size).compile().as_text())


def test_a_plan_takes_its_memory_from_the_compiler():
    config = load_config("paper_rm_0_6b")
    compiled, estimated = (plan_run(config, "h100-1", estimate=how) for how in (False, True))
    assert (compiled.source, compiled.fits) == ("compiler", True)
    assert compiled.bytes_per_chip != estimated.bytes_per_chip
    assert compiled.bytes_per_chip == pytest.approx(estimated.bytes_per_chip, rel=0.3)

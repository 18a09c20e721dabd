"""The config blocks that every stage reads."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from crisp_jax.config.block import Amount, BelowOne, Block, Count, Free, Size
from data_gen.common.errors import InputError

Seed = Annotated[int, Field(ge=0, lt=2**31 - 1)]


class DataConfig(Block, frozen=True):
    # A file, a folder, "hub:NAME@SPLIT", "blend:FOLDER", "starter" or "planted".
    path: str = "starter"
    # Maps our fields to your columns, as in score=helpfulness. margin= leaves that column out.
    columns: tuple[str, ...] = ()
    encoding: str = ""  # The encoding of a text file. If empty, it is detected.
    aliases: tuple[str, ...] = ()  # Other names for cultures, such as Nippon=Japan.
    seed: Seed = 0  # Seeds the drawing of splits, the choice of pairs and the planted world.
    max_pairs: Size = 8  # The most pairs of one question that are trained on.
    # How those pairs are chosen. scores is the paper's way: each score keeps as many responses as
    # the rarest. gaps discards no response, which suits a small dataset, and evens out score gaps.
    balance: Literal["gaps", "scores"] = "scores"
    validation_share: BelowOne = 0.1  # The share of norms to validate on, if the data names none.
    test_share: BelowOne = 0.1  # The share of norms to test on, if the data names none.
    by_scene: bool = False  # Keep prompts that differ only in their culture together in a batch.

    @model_validator(mode="after")
    def _leaves_a_train_split(self) -> Self:
        if self.validation_share + self.test_share >= 1:
            raise InputError("data.validation_share and data.test_share leave nothing to train on.")
        return self


class PlantedConfig(Block, frozen=True):
    cultures: int = Field(default=4, ge=2, le=8)  # The number of made-up cultures, up to 8.
    situations: int = Field(default=3, ge=1, le=4)  # Norms in each culture, up to 4.
    scenarios: int = Field(default=100, ge=10)  # Scenarios for each norm.
    english: bool = False  # Write natural English, for a pretrained model. Up to 2 situations.

    @model_validator(mode="after")
    def _has_its_situations(self) -> Self:
        if self.english and self.situations > 2:
            raise InputError("The English world has two situations. Set planted.situations=2.")
        return self


class MeshConfig(Block, frozen=True):
    """The sizes of the device mesh's axes. `parallel.mesh` checks them against the devices."""

    data: Free[int] = 1  # The data-parallel degree within a slice. More slices multiply it.
    # Shards weights, optimiser state and batches. -1 takes the devices that the other axes leave.
    fsdp: Free[int] = -1
    # Shards each layer's heads and MLP or experts, and the vocabulary. At 0 the plan chooses.
    tensor: Free[int] = 0
    # The tensor-parallel degree for decoding. At 0 the plan chooses.
    sampling_tensor: Free[int] = 0

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The three axes. A tensor degree that nothing has chosen is 1."""
        return self.data, self.fsdp, self.tensor or 1


class RuntimeConfig(Block, frozen=True):
    # The type of the activations. auto is float32 on a CPU, and bfloat16 elsewhere.
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    # The attention kernel. auto is plain on a CPU, splash on a TPU and fused on a GPU.
    attention: Free[Literal["auto", "plain", "splash", "fused"]] = "auto"
    # How much the backward pass recomputes. auto is none on a CPU. Elsewhere the plan chooses.
    remat: Free[Literal["auto", "none", "cheap", "full"]] = "auto"
    logit_chunk: Free[Size] = 512  # The most tokens on a device whose logits exist at once.
    # The most tokens in a device's microbatch, which is one packed row. 0 fits it to the memory.
    row_tokens: Free[Count] = 0
    # The most responses that a replica of the policy decodes at once. 0 fits it to the memory.
    slots: Free[Count] = 0
    compilation_cache: Free[str] = "auto"  # A folder or bucket for compiled programs. "" is none.


class LoggingConfig(Block, frozen=True):
    every: Free[Count] = 1  # Steps between rows of metrics.
    samples: Free[Count] = 4  # Responses that are logged at each of GRPO's validation runs.
    rollouts_every: Free[Count] = 10  # Steps between GRPO's logs of its training rollouts.
    rollout_groups: Free[Size] = 4  # The number of groups in each of those logs.
    wandb_project: Free[str] = ""  # Metrics go to this W&B project too.
    profile_steps: Free[tuple[int, ...]] = ()  # (first, last) steps to trace with JAX's profiler.

    @model_validator(mode="after")
    def _traces_a_range(self) -> Self:
        if len(self.profile_steps) not in (0, 2):
            raise InputError("logging.profile_steps is a first and a last step, such as (5,7).")
        return self


class CheckpointConfig(Block, frozen=True):
    every: Free[Count] = 100  # Steps between checkpoints.
    minutes: Free[Amount] = 10.0  # The most minutes between checkpoints.
    keep: Free[Size] = 2  # How many of the newest checkpoints are kept.
    snapshot_every: Free[Count] = 0  # Steps between model folders kept for evaluation.


def split_init_from(init_from: str) -> tuple[str, int]:
    """Returns the workdir of WORKDIR@STEP and the step, which is 0 if there is none."""
    found = re.fullmatch(r"(.+)@([1-9]\d*)", init_from)
    return (found[1], int(found[2])) if found else (init_from, 0)


class Shared(Block, frozen=True):
    """The top level of the config, without the stages' own blocks."""

    seed: Seed = 0  # Seeds shuffling, sampling and new weights.
    # An earlier workdir, whose models this one starts from and scores with. WORKDIR@STEP goes on
    # from that checkpoint of its GRPO.
    init_from: str = ""
    data: DataConfig = DataConfig()
    planted: PlantedConfig = PlantedConfig()
    mesh: MeshConfig = MeshConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    logging: LoggingConfig = LoggingConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()

    @property
    def runtime_options(self) -> dict[str, Any]:
        """The keyword arguments of `Runtime.create` that the config gives."""
        options = self.runtime.model_dump(exclude={"compilation_cache"})
        return options | {"sampling_tensor": self.mesh.sampling_tensor}

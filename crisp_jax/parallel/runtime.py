"""How a program is laid out and computed: mesh, partition rules, precision and kernels."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from crisp_jax.parallel.mesh import decoding_mesh, make_mesh
from data_gen.errors import InputError, check_choice

T = TypeVar("T")
Axes = Sequence[str | None]

# Arrays name logical axes; this table alone maps them to the mesh.
RULES: dict[str | None, tuple[str, ...]] = {
    None: (),
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),  # The model's width, in a weight.
    "width": ("tensor",),  # The model's width, in an activation.
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}


@dataclasses.dataclass(frozen=True)
class Runtime:
    """A static argument of every compiled step. It changes results by rounding only."""

    mesh: Mesh
    platform: str
    dtype: str
    attention: str
    remat: str
    logit_chunk: int
    sampling_tensor: int

    @classmethod
    def create(
        cls,
        mesh: Mesh | None = None,
        *,
        platform: str = "",
        dtype: str = "auto",
        attention: str = "auto",
        remat: str = "auto",
        logit_chunk: int = 512,
        sampling_tensor: int = 0,
    ) -> "Runtime":
        """Resolves each "auto" from the mesh's devices, which need not be this process's own.

        Args:
            mesh: by default, FSDP over all devices.
            platform: "cpu", "tpu" or "gpu", for a mesh that has only a shape.
            dtype: of activations and frozen weights: "float32" or "bfloat16".
            attention: "plain", "splash" (TPU) or "fused" (GPU).
            remat: what the backward pass recomputes: "none" (no matrix product), "cheap"
                (attention's products) or "full" (every product).
            logit_chunk: the most tokens on one device whose logits exist at once.
            sampling_tensor: the tensor degree while decoding; 0 keeps the mesh's.
        """
        check_choice("runtime.dtype", dtype, ("auto", "float32", "bfloat16"))
        check_choice("runtime.attention", attention, ("auto", "plain", "splash", "fused"))
        check_choice("runtime.remat", remat, ("auto", "none", "cheap", "full"))
        mesh = make_mesh() if mesh is None else mesh
        platform = platform or mesh.devices.flat[0].platform
        defaults = {
            "cpu": ("float32", "plain", "none"),
            "tpu": ("bfloat16", "splash", "full"),
        }.get(platform, ("bfloat16", "fused", "full"))
        dtype, attention, remat = (
            default if given == "auto" else given
            for given, default in zip((dtype, attention, remat), defaults, strict=True)
        )
        sampling_tensor = sampling_tensor or mesh.shape["tensor"]
        if mesh.size % sampling_tensor or sampling_tensor < 0:
            raise InputError(
                f"mesh.sampling_tensor is {sampling_tensor}, which doesn't divide the {mesh.size} "
                "device(s). Try --config.mesh.sampling_tensor="
                f"{math.gcd(sampling_tensor, mesh.size)}"
            )
        return cls(mesh, platform, dtype, attention, remat, logit_chunk, sampling_tensor)

    @property
    def batch_shards(self) -> int:
        """How many ways a batch of prompts is split."""
        return self.mesh.shape["data"] * self.mesh.shape["fsdp"]

    def for_decoding(self) -> "Runtime":
        return dataclasses.replace(self, mesh=decoding_mesh(self.mesh, self.sampling_tensor))

    def sharding(self, shape: Sequence[int] = (), axes: Axes = ()) -> NamedSharding:
        """The layout of an array. A size that its mesh axes don't divide is kept whole."""
        spec = [
            RULES[axis] if size % math.prod(self.mesh.shape[m] for m in RULES[axis]) == 0 else ()
            for size, axis in zip(shape, axes, strict=False)
        ]
        return NamedSharding(self.mesh, PartitionSpec(*(names or None for names in spec)))

    def constrain(self, x: Array, *axes: str | None) -> Array:
        """Lays `x` out by the logical names of its leading axes."""
        if self.mesh.size == 1:
            return x
        return jax.lax.with_sharding_constraint(x, self.sharding(x.shape, axes))

    def replicate(self, tree: T) -> T:
        """Puts host values, which must be the same on every host, on every device."""
        return jax.tree.map(self._replicate_array, tree)

    def _replicate_array(self, value: Any) -> Array:
        host = jax.device_get(jnp.asarray(value))
        return jax.make_array_from_callback(host.shape, self.sharding(), lambda _: host)

    def check_batch(self, key: str, size: int, micro_key: str, micro_size: int) -> None:
        """Refuses a batch that can't be cut into micro-batches that cover the mesh evenly."""
        shards = self.batch_shards
        if size < 1 or size % shards:
            raise InputError(
                f"{key} is {size}, but must be a multiple of mesh.data x mesh.fsdp = {shards}. "
                f"Try --config.{key}={max(1, round(size / shards)) * shards}"
            )
        if 0 < micro_size < size and (size % micro_size or micro_size % shards):
            fits = [n for n in range(shards, size + 1, shards) if size % n == 0]
            raise InputError(
                f"{micro_key} is {micro_size}, but must divide {key} = {size} and be a multiple "
                f"of mesh.data x mesh.fsdp = {shards}. "
                f"Try --config.{micro_key}={min(fits, key=lambda n: abs(n - micro_size))}"
            )

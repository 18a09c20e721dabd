"""How a program is laid out and computed: mesh, partition rules, precision and kernels."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from crisp_jax.parallel.chips import nominal_memory
from crisp_jax.parallel.mesh import decoding_mesh, make_mesh
from data_gen.common.errors import InputError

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
    "expert": ("tensor",),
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
    memory: int
    row_tokens: int
    slots: int
    planning: bool = False  # Then it makes only the shapes of arrays, and needs no device.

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
        memory: int = 0,
        row_tokens: int = 0,
        slots: int = 0,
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
            memory: one device's bytes; by default its kind's nominal size, never what is free.
            row_tokens: the longest packed row; 0 works it out from `memory`.
            slots: the responses that one copy of the model decodes at once; 0 likewise.
        """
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
        sizes = memory or nominal_memory(mesh.devices.flat[0]), row_tokens, slots
        return cls(mesh, platform, dtype, attention, remat, logit_chunk, sampling_tensor, *sizes)

    @property
    def batch_shards(self) -> int:
        """How many ways a batch is split: the rows of a pack, or the copies that decode."""
        return self.mesh.shape["data"] * self.mesh.shape["fsdp"]

    def for_decoding(self) -> "Runtime":
        return dataclasses.replace(self, mesh=decoding_mesh(self.mesh, self.sampling_tensor))

    def sharding(self, shape: Sequence[int] = (), axes: Axes = ()) -> NamedSharding:
        """The layout of an array. A size that its mesh axes don't divide is kept whole."""
        spec = []
        for size, axis in zip(shape, axes, strict=False):
            names = tuple(name for name in RULES[axis] if self.mesh.shape[name] > 1)
            spec.append(() if size % math.prod(self.mesh.shape[n] for n in names) else names)
        # Spelled as JAX spells a program's outputs, or an equal layout would compile again.
        while spec and not spec[-1]:
            spec.pop()
        return NamedSharding(self.mesh, PartitionSpec(*(names or None for names in spec)))

    def spec(self, x: Array, *axes: str | None) -> PartitionSpec:
        return self.sharding(x.shape, axes).spec

    def abstract(self, dtype: Any, shape: Sequence[int] = (), *axes: str | None) -> Any:
        """Stands for an array, to compile with."""
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.sharding(shape, axes))

    def on_each_device(self, fn: Callable, in_specs: Any, out_specs: Any) -> Callable:
        """`fn` of each device's own shards."""
        return jax.shard_map(
            fn, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def constrain(self, x: Array, *axes: str | None) -> Array:
        """Lays `x` out by the logical names of its leading axes."""
        if self.mesh.size == 1:
            return x
        return jax.lax.with_sharding_constraint(x, self.sharding(x.shape, axes))

    def zeros_like(self, tree: Any) -> Any:
        """Arrays with the shapes and layouts of these, which may be abstract."""
        if self.planning:
            return tree
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), tree)

    def frozen_copy(self, weight: Any) -> Array:
        """A new array, in the type of frozen weights."""
        return weight.update(dtype=self.dtype) if self.planning else jnp.array(weight, self.dtype)

    def replicate(self, tree: T) -> T:
        """Puts host values, which must be the same on every host, on every device."""
        return self.place(tree)

    def place(self, tree: T, *axes: str | None) -> T:
        """Lays out host values, which must be the same on every host, by their leading axes."""

        def one(value: Any) -> Array:
            host = np.asarray(value)
            host = host.astype(jax.dtypes.canonicalize_dtype(host.dtype), copy=False)
            if self.planning:
                return self.abstract(host.dtype, host.shape, *axes)
            sharding = self.sharding(host.shape, axes)
            return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])

        return jax.tree.map(one, tree)

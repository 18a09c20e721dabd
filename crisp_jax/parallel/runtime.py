"""How programs run: the mesh, the sharding rules, the precision and the kernels."""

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
_WEIGHTS_SHARE = 1 / 3  # Of a chip's memory, for the sampler's copy. The cache needs room too.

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
    """The mesh, precision and kernels, which are a static argument of every compiled step.

    They change results only by rounding. `create` documents the fields.
    """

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
    planning: bool = False  # If True, it makes abstract arrays and needs no device.
    is_decoding: bool = False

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
        """Returns a runtime in which each "auto" is resolved for the mesh's devices.

        Those need not be this process's own devices, as when a run is only planned.

        Args:
            mesh: by default, FSDP over all devices.
            platform: "cpu", "tpu" or "gpu". It is needed for an abstract mesh.
            dtype: the type of activations and frozen weights: "float32" or "bfloat16".
            attention: the kernel: "plain", "splash" (TPU) or "fused" (GPU).
            remat: what the backward pass recomputes: "none" (no matrix product), "cheap"
                (attention's products) or "full" (every product).
            logit_chunk: the most tokens on one device whose logits exist at once.
            sampling_tensor: the tensor degree while decoding. 0 keeps the mesh's, or on an
                accelerator doubles it until the sampler's copy of the weights fits.
            memory: one device's bytes. By default it is the device's nominal size, not what is free
                at the moment.
            row_tokens: the length of the longest packed row. 0 derives it from `memory`.
            slots: how many responses one replica decodes at once. 0 derives it from `memory`.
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
        if mesh.size % (sampling_tensor or 1) or sampling_tensor < 0:
            raise InputError(
                f"mesh.sampling_tensor is {sampling_tensor}, which doesn't divide the {mesh.size} "
                "device(s). Try --config.mesh.sampling_tensor="
                f"{math.gcd(sampling_tensor, mesh.size)}"
            )
        return cls(
            mesh=mesh,
            platform=platform,
            dtype=dtype,
            attention=attention,
            remat=remat,
            logit_chunk=logit_chunk,
            sampling_tensor=sampling_tensor,
            memory=memory or nominal_memory(mesh.devices.flat[0]),
            row_tokens=row_tokens,
            slots=slots,
        )

    @property
    def batch_shards(self) -> int:
        """The number of ways that a batch is split: a pack's rows, or the replicas that decode."""
        return self.mesh.shape["data"] * self.mesh.shape["fsdp"]

    def for_decoding(self, weight_count: float = 0) -> "Runtime":
        """Returns this runtime on the decoding mesh, which has no FSDP.

        Every tensor shard then holds the whole residual stream, since a few tokens take little
        room. A layer needs two collectives, where a split stream needs six.

        Args:
            weight_count: the model's size, which decides the tensor degree if none is set.
        """
        tensor, size = self.mesh.shape["tensor"], weight_count * jnp.dtype(self.dtype).itemsize
        room = math.inf if self.platform == "cpu" else _WEIGHTS_SHARE * self.memory
        while size / tensor > room and self.mesh.size % (2 * tensor) == 0:
            tensor *= 2
        mesh = decoding_mesh(self.mesh, self.sampling_tensor or tensor)
        return dataclasses.replace(self, mesh=mesh, is_decoding=True)

    def splits(self, size: int, axis: str | None) -> tuple[str, ...]:
        """Returns the mesh's axes that split a logical axis: none, if they don't divide it."""
        names = () if self.is_decoding and axis == "width" else RULES[axis]
        names = tuple(name for name in names if self.mesh.shape[name] > 1)
        return () if size % math.prod(self.mesh.shape[name] for name in names) else names

    def sharding(self, shape: Sequence[int] = (), axes: Axes = ()) -> NamedSharding:
        """Returns the sharding of an array whose leading axes have these logical names."""
        spec = list(map(self.splits, shape, axes))
        # JAX drops trailing Nones from its outputs' specs, and a spec that differs would recompile.
        while spec and not spec[-1]:
            spec.pop()
        return NamedSharding(self.mesh, PartitionSpec(*(names or None for names in spec)))

    def spec(self, x: Array, *axes: str | None) -> PartitionSpec:
        """Returns the partition spec of `x`, given its leading axes' logical names."""
        return self.sharding(x.shape, axes).spec

    def abstract(self, dtype: Any, shape: Sequence[int] = (), *axes: str | None) -> Any:
        """Returns a sharded `jax.ShapeDtypeStruct`, to compile with in place of an array."""
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.sharding(shape, axes))

    def on_each_device(self, fn: Callable, in_specs: Any, out_specs: Any) -> Callable:
        """Returns `fn` under `jax.shard_map`, so that it sees each device's own shards."""
        return jax.shard_map(
            fn, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def constrain(self, x: Array, *axes: str | None) -> Array:
        """Returns `x` with a sharding constraint, given its leading axes' logical names."""
        if self.mesh.size == 1:
            return x
        return jax.lax.with_sharding_constraint(x, self.sharding(x.shape, axes))

    def whole_width(self, x: Array) -> Array:
        """Returns a [B, T, D] activation with its width on every tensor shard.

        The first constraint keeps the gather here. Otherwise XLA moves it up, to an f32 value.
        """
        return self.constrain(self.constrain(x, "batch", None, "width"), "batch")

    def split_width(self, x: Array) -> Array:
        """Returns a [B, T, D] product, summed over the tensor shards and then split among them.

        The first constraint stops XLA from exchanging the product's input between devices instead.
        """
        return self.constrain(self.constrain(x, "batch"), "batch", None, "width")

    def zeros_like(self, tree: Any) -> Any:
        """Returns zeros with the shapes and shardings of these arrays, which may be abstract."""
        if self.planning:
            return tree
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), tree)

    def frozen_copy(self, weight: Any, *, is_exact: bool = False) -> Array:
        """Returns a copy of a weight, in the type of frozen weights, or in f32 if it `is_exact`."""
        dtype = "float32" if is_exact else self.dtype
        return weight.update(dtype=dtype) if self.planning else jnp.array(weight, dtype)

    def replicate(self, tree: T) -> T:
        """Returns host values as replicated arrays. They must be the same on every host."""
        return self.place(tree)

    def place(self, tree: T, *axes: str | None) -> T:
        """Returns host values as arrays that are sharded by their leading axes' logical names.

        The values must be the same on every host.
        """

        def one(value: Any) -> Array:
            host = np.asarray(value)
            host = host.astype(jax.dtypes.canonicalize_dtype(host.dtype), copy=False)
            if self.planning:
                return self.abstract(host.dtype, host.shape, *axes)
            sharding = self.sharding(host.shape, axes)
            return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])

        return jax.tree.map(one, tree)

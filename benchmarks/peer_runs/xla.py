"""What the two JAX systems report about their device."""

from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp

from .job import Job, matmul_peak


def describe(job: Job, package: str) -> dict[str, Any]:
    device = jax.devices()[0]
    memory = (
        {} if job.device == "cpu" else {"peak_bytes": device.memory_stats()["peak_bytes_in_use"]}
    )
    x = jnp.full((job.matmul_size, job.matmul_size), 0.5, job.dtype)
    return memory | {
        "device": device.platform,
        "versions": {name: version(name) for name in (package, "jax")},
        "matmul_flops": matmul_peak(lambda: (x @ x).block_until_ready(), len(x)),
    }

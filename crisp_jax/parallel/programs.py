"""Compiled programs, listed with their arguments so that a run and a plan compile the same ones."""

import math
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from data_gen.common.progress import shown


class Program(NamedTuple):
    """A jitted function at one shape. Its arguments may be abstract."""

    fn: Any
    args: tuple
    static: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.fn.__name__.lstrip("_")

    def lower(self) -> jax.stages.Lowered:
        return self.fn.lower(*self.args, **self.static)


def compile_ahead(programs: Iterable[Program]) -> None:
    """Compiles every shape that a run may meet, so that no later step stalls on a new one."""
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        try:
            jobs = [pool.submit(program.lower().compile) for program in shown(programs, "tracing")]
            for job in shown(jobs, "compiling"):
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)


def bytes_per_chip(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)

"""Runs the judges and characters that a config names as `local:NAME`, on host 0's first device.

They run beside the training, on a thread of their own. One device has no collectives, so the two
can't wait for each other.
"""

import asyncio
import dataclasses
import importlib.util
import json
import threading
from typing import TYPE_CHECKING

import jax.numpy as jnp
from ml_collections import ConfigDict

from crisp_jax.models.flops import layer_weights
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.models.trial import on_one_device
from crisp_jax.parallel.chips import GIB
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.serving.protocol import USUAL_CONTEXT, ChatRequest, Refused
from data_gen.common.errors import InputError
from data_gen.llm import CallFailed, local
from data_gen.records import content_id

if TYPE_CHECKING:
    from crisp_jax.serving.chat import ChatService

_SLOTS = 16
_CACHE_SHARE = 1 / 8  # Of a chip, for one model's cache and temporaries.


class _LocalModels:
    """A model is loaded on its first request, and kept until a config doesn't name it."""

    def __init__(self) -> None:
        self.folders: dict[str, ModelFolder] = {}
        self._services: dict[str, ChatService] = {}
        self._loading = threading.Lock()

    def use(self, names: set[str], runtime: Runtime) -> None:
        self._runtime = dataclasses.replace(on_one_device(runtime), slots=_SLOTS)
        self.folders = {n: ModelFolder(n).require_labels(0, "a local model") for n in names}
        if self._services:  # An identity reads the weights, so none is computed without need.
            for stale in self._services.keys() - set(map(self.identity, names)):
                self._services.pop(stale).close()

    def identity(self, name: str) -> str:
        folder = self._folder(name)
        return content_id(folder.files.fingerprint(), folder.fingerprint)

    def bytes_for(self, name: str) -> int:
        """The weights count twice, since the sampler keeps its own copy."""
        arch, runtime = self._folder(name).arch, self._runtime
        weights = sum(layer_weights(arch, kind, all_experts=True) for kind in arch.kinds)
        weights += arch.vocab_size * (2 * arch.width + arch.layers * arch.per_layer_width)
        return int(2 * weights * jnp.dtype(runtime.dtype).itemsize + _CACHE_SHARE * runtime.memory)

    async def complete(self, name: str, body: bytes) -> bytes:
        service, request = await asyncio.to_thread(self._service, name), ChatRequest.read(body)
        try:
            return json.dumps(await service.complete(request)).encode()
        except Refused as error:
            raise CallFailed(f"{name}: {error}") from None

    def _folder(self, name: str) -> ModelFolder:
        if name not in self.folders:
            raise InputError(f"Give {local.PREFIX}{name} as the model of a role in config.llm.")
        return self.folders[name]

    def _service(self, name: str) -> "ChatService":
        from crisp_jax.serving.chat import ChatService

        with self._loading:
            if (key := self.identity(name)) not in self._services:
                folder = self._folder(name)
                runtime = dataclasses.replace(self._runtime, memory=self.bytes_for(name))
                context = min(folder.chat.context, USUAL_CONTEXT)
                self._services[key] = ChatService(folder, runtime, context=context)
            return self._services[key]


_MODELS = _LocalModels()


def beside_local_models(llm: ConfigDict, runtime: Runtime) -> Runtime:
    """Makes the block's local models available, and returns the runtime less their memory."""
    given = (str(role.model or llm.model) for role in llm.roles.values())
    names = {name.removeprefix(local.PREFIX) for name in given if name.startswith(local.PREFIX)}
    if not names:
        return runtime
    if not importlib.util.find_spec("llguidance"):
        raise InputError(f'A {local.PREFIX} model needs an extra. Run: pip install ".[serve]"')
    local.provide(_MODELS)
    _MODELS.use(names, runtime)
    if runtime.platform == "cpu":
        return runtime
    if (needed := sum(map(_MODELS.bytes_for, names))) > runtime.memory / 2:
        raise InputError(
            f"{', '.join(sorted(names))} would take {needed / GIB:.0f} GiB of one chip, and may "
            "have half of it. Run `crisp serve` on another host, and give the role its base_url."
        )
    return dataclasses.replace(runtime, memory=runtime.memory - needed)

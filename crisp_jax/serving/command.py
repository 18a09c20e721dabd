"""Loads a model on this host's chips, and serves it until a signal comes."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Sequence

import jax

from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.models.trial import with_working_kernels
from crisp_jax.parallel.compilation_cache import use_compilation_cache
from crisp_jax.parallel.runtime import Runtime
from crisp_jax.serving.chat import ChatService
from crisp_jax.serving.cultures import CultureTeller
from crisp_jax.serving.http import Server, is_loopback
from crisp_jax.serving.protocol import USUAL_CONTEXT
from crisp_jax.serving.scoring import ScoreService
from data_gen.common.errors import InputError

KEY_VARIABLE = "CRISP_API_KEY"
_log = logging.getLogger(__name__)


def serve(
    model: str,
    *,
    host: str,
    port: int,
    names: Sequence[str],
    culture: str,
    context: int,
    slots: int,
    queue: int,
) -> None:
    """Runs `crisp serve`, whose flags these are. A `context` or `slots` of 0 is chosen here."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key or is_loopback(host)):
        raise InputError(f"To listen on {host!r}, put a key for the clients in ${KEY_VARIABLE}.")
    if jax.process_count() > 1:
        raise InputError("A server runs on one host's chips. Start it without CRISP_COORDINATOR.")
    with _bound(host, port) as listener:  # First, so that a port in use costs no wait.
        folder = ModelFolder(model)
        if context > folder.chat.context:
            raise InputError(f"--context is {context}, and {model} has {folder.chat.context}.")
        if culture:
            CultureTeller(folder, culture).told("")
        use_compilation_cache()
        slots = slots or (32 if jax.default_backend() == "cpu" else 128)
        runtime = with_working_kernels(Runtime.create(slots=slots))
        context = context or min(folder.chat.context, USUAL_CONTEXT)
        _log.info("Loading %s", model)
        kind = ScoreService if folder.labels else ChatService
        with contextlib.closing(kind(folder, runtime, context=context, culture=culture)) as service:
            running = service.engine.slots if isinstance(service, ChatService) else 1
            server = Server(service, names or [model], most_requests=running + queue, key=key)
            asyncio.run(_until_signalled(server, listener))


def _bound(host: str, port: int) -> socket.socket:
    """The socket doesn't listen yet, so a client is refused until the model is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise InputError(f"Can't listen on {host}:{port} ({error}). Give another --port.") from None
    return listener


async def _until_signalled(server: Server, listener: socket.socket) -> None:
    loop, signalled = asyncio.get_running_loop(), asyncio.Event()
    numbers = signal.SIGTERM, signal.SIGINT
    for number in numbers:
        loop.add_signal_handler(number, signalled.set)
    host, port, *_ = listener.getsockname()
    async with server.listening(listener):
        _log.info("Serving at http://%s:%d", f"[{host}]" if ":" in host else host, port)
        await signalled.wait()
        _log.info("Stopping, once the requests under way have ended. A second signal ends them.")
        for number in numbers:
            loop.add_signal_handler(number, os._exit, 128 + number)

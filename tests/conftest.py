"""Keeps every test off the cloud, and gives this process eight simulated devices."""

import gc
import logging
import os
import signal
import socket
from importlib.metadata import version
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
# Tiny models spend their time compiling, here and in the processes that tests start.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
# Scheduled for concurrency, simulated devices enter independent collectives in different orders,
# as in the gradient of Cohere2's parallel blocks, and then wait for each other until XLA aborts.
XLA_FLAGS = ["--xla_cpu_enable_concurrency_optimized_scheduler=false"]
if version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it doesn't know.
    XLA_FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(XLA_FLAGS))

IS_ISOLATED = [name for _, name in socket.if_nameindex()] == ["lo"]

import jax  # noqa: E402
import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cloud") and not IS_ISOLATED:
        pytest.fail("The cloud's clients run only where loopback is all there is. Use .ci/cloud.")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that neither process is left alone with one at the end."""
    longest = "test_learning.py", "test_two_hosts.py", "test_eval_planted.py", "test_docs_run.py"
    items.sort(key=lambda item: item.path.name not in longest)


def pytest_configure(config):
    """Some clients read their settings as they are imported."""
    if IS_ISOLATED and config.option.markexpr.startswith("cloud"):
        from flaky_bucket import client_settings
        from real_hosts import free_port

        os.environ.update(client_settings(free_port()))


@pytest.fixture(scope="module", autouse=True)
def room_to_compile():
    """A compiled program holds hundreds of memory maps, and Linux allows a process 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def bucket_server():
    from flaky_bucket import Bucket

    server = Bucket(int(os.environ["STORAGE_EMULATOR_HOST"].rpartition(":")[2]))
    yield server
    server.close()


@pytest.fixture
def bucket(bucket_server, tmp_path, monkeypatch):
    """An empty gs://bucket, for tests that are marked `cloud`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    bucket_server.reset()
    return bucket_server


@pytest.fixture
def warnings_logged():
    """The packages' warnings as they come. A command's handlers of earlier tests are let go."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    loggers = [logging.getLogger(name) for name in ("crisp_jax", "data_gen")]
    for logger in loggers:
        logger.handlers = [handler]
    yield messages
    for logger in loggers:
        logger.removeHandler(handler)


@pytest.fixture
def interruptible():
    """Ctrl-C reaches this process and its children, even in a background job, which ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="session")
def runtime():
    """One device, in f32."""
    import tiny

    return tiny.runtime()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models(family, labels=0, **config)` is the folder of a tiny random model, made once."""
    import tiny

    made = {}

    def folder(family="qwen3", labels=0, **config):
        key = repr((family, labels, config))
        if key not in made:
            made[key] = tiny.write_model(tmp_path_factory.mktemp(family), family, labels, **config)
        return made[key]

    return folder

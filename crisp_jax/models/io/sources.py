"""Finds a model's files: in a folder, a bucket, a mirror of the hub, or the hub."""

import functools
import hashlib
import os
from pathlib import Path

import huggingface_hub
from etils import epath
from filelock import FileLock
from huggingface_hub.errors import HfHubHTTPError

from crisp_jax.workdir.files import is_remote
from data_gen.common.errors import InputError
from data_gen.common.files import cache_folder


def fetch_model(name: str, *, weights: bool) -> Path:
    """A local folder with the model's files. Those of its weights are fetched only if asked for."""
    skip = () if weights else (".safetensors",)
    if is_remote(name):
        return local_copy(name, skip=skip)
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return path
    if os.path.exists(path):
        raise InputError(f"The model {name} is a file. Give the folder that holds its config.json.")
    mirror = os.environ.get("CRISP_MODEL_MIRROR")  # Holds copies of hub models, by name.
    if mirror and (staged := epath.Path(f"{mirror}/{name}/config.json")).exists():
        return local_copy(str(staged.parent), skip=skip)
    try:
        # `runs/rm` is a mistyped path, not a hub name, where `runs` is a folder here.
        if name.count("/") > 1 or ("/" in name and os.path.isdir(path.parent)):
            raise FileNotFoundError("no such folder")
        return _download(name, weights)
    except (OSError, ValueError, HfHubHTTPError) as error:
        raise InputError(
            f"The model {name} is neither a folder nor a hub model that can be fetched "
            f"({str(error).splitlines()[0]}). Check the name; a gated model needs HF_TOKEN."
        ) from error


@functools.cache
def _download(name: str, weights: bool) -> Path:
    """Asks the hub once a process, and never for code or pickled weights."""
    patterns = ["*.json", "*.jinja", "*.model", "merges.txt"]
    if weights:
        patterns.append("*.safetensors")
    return Path(
        huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"])
    )


def local_copy(folder: str, *, skip: tuple[str, ...] = ()) -> Path:
    """Copies a remote folder's own files to the local cache, unless they are there already."""
    remote = epath.Path(folder)
    local = cache_folder() / "models" / hashlib.sha256(folder.encode()).hexdigest()[:16]
    local.mkdir(parents=True, exist_ok=True)
    stats = {file.name: file.stat() for file in remote.iterdir()} if remote.exists() else {}
    with FileLock(f"{local}.lock"):
        for stale in {file.name for file in local.iterdir()} - set(stats):
            (local / stale).unlink()
        for name, stat in stats.items():
            copy = local / name
            known = (copy.stat().st_size, int(copy.stat().st_mtime)) if copy.exists() else None
            if stat.is_directory or name.endswith(skip):
                continue
            # Times are whole seconds, so only the large files are trusted to be unchanged.
            if known != (stat.length, stat.mtime) or stat.length < 1 << 24:
                partial = copy.with_name(f".{name}.partial")
                (remote / name).copy(partial, overwrite=True)
                os.utime(partial, (stat.mtime, stat.mtime))
                partial.replace(copy)
    return local

"""Checks a config against its typed blocks, and compares two configs."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

from ml_collections import ConfigDict
from pydantic import BaseModel, ValidationError

from data_gen.common.errors import InputError

T = TypeVar("T", bound=BaseModel)


def checked(kind: type[T], values: Mapping[str, Any], prefix: str) -> T:
    """A config block as a pydantic model. A bad value is reported under its flag's name."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        if isinstance(own := problem.get("ctx", {}).get("error"), InputError):
            raise own from None
        key = ".".join([prefix, *(part for part in problem["loc"] if isinstance(part, str))])
        raise InputError(
            f"--config.{key.strip('.')} can't be {problem['input']!r}: {problem['msg']}."
        ) from error


def settings_of(config: ConfigDict, kind: type[T], *, usual: str) -> T:
    """A whole config's checked settings. `usual` names an installed config that has them all."""
    if any(key not in config for key in [*kind.model_fields, "llm"]):
        raise InputError(f"This command needs --config {usual}, or a file built on it.")
    return checked(kind, config.to_dict(), "")


def differences(
    old: Mapping[str, Any], new: Mapping[str, Any], *, ignore: Collection[str] = ()
) -> list[str]:
    """One `key: old -> new` line for each value that differs between two configs, as plain dicts.

    `ignore` holds runs of whole key parts: "mesh" covers `mesh.fsdp`, and "remat" `rm.remat`.
    Keys that only one side has are skipped, so that a release may add or drop options.
    """
    before, after = dict(flatten(old)), dict(flatten(new))
    return [
        f"{key}: {before[key]!r} -> {value!r}"
        for key, value in after.items()
        if key in before
        and _plain(before[key]) != _plain(value)
        and not any(f".{part}." in f".{key}." for part in ignore)
    ]


def _plain(value: Any) -> Any:
    """Tuples come back from JSON as lists."""
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its dotted key."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value

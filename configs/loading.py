"""Finds a config by name or path, and applies `--config.key=value` overrides to it."""

import ast
import os
import re
import runpy
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from crisp_configs.other_names import meant_key
from crisp_configs.presets import PRESET, order_of_override, use_preset
from crisp_configs.removed import Program, refuse_removed_config, refuse_removed_keys
from crisp_configs.weights import WEIGHT_PREFIX, set_reward_weight
from data_gen.common.errors import InputError
from data_gen.common.settings import flatten

_PREFIX = "--config."
_WHAT_A_FILE_IS = (
    "A config file is Python, in UTF-8, whose get_config() returns an ml_collections.ConfigDict."
)
_BARE_WORDS = re.compile(r"[(\[]?\s*([a-z_]\w*(?:\s*,\s*[a-z_]\w*)*)\s*,?\s*[)\]]?")
_SWEEP_KEY = re.compile(r"sweep\.(seeds|seeds_cover|together|baseline|grid(\.[\w-]+)+)")


def config_names(program: Program) -> list[str]:
    """Returns the names of the configs installed for `crisp` ("train") or `crisp-data` ("data")."""
    return sorted(path.stem for path in (Path(__file__).parent / program).glob("[!_]*.py"))


def config_summary(name: str, program: Program = "train") -> str:
    """Returns the first line of an installed config's docstring, without running it."""
    source = _find(name, program).read_text(encoding="utf-8")
    return (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]


def split_overrides(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Splits a command line into its `--config.key=value` overrides and everything else."""
    overrides, rest = [], []
    words = list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith(_PREFIX):
            rest.append(word)
        elif "=" not in word and words and not words[0].startswith("--"):
            overrides.append(f"{word}={words.pop(0)}")
        else:
            overrides.append(word)
    return overrides, rest


def load_config(
    name_or_file: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    *,
    program: Program = "train",
) -> ConfigDict:
    """Returns a locked config, with the overrides applied.

    Args:
        name_or_file: an installed config's name, or a Python file that defines `get_config()`.
        overrides: flags such as `--config.grpo.group_size=4`. The prefix may be left out. Beside
            the config's own keys there are `preset=NAME`, whose values the other flags replace;
            `grpo.rewards.NAME=WEIGHT`, for one reward term; and `sweep.grid.KEY=A,B`.
        program: "train" for the configs of `crisp`, or "data" for those of `crisp-data`.
    """
    config = _run_config_file(_find(os.fspath(name_or_file), program), program)
    return apply_overrides(config.lock(), overrides, program)


def apply_overrides(
    config: ConfigDict, overrides: Sequence[str], program: Program = "train"
) -> ConfigDict:
    """Applies overrides, written as for `load_config`, to `config` itself, and returns it."""
    given = [overrides] if isinstance(overrides, str) else overrides
    flat = [override.removeprefix(_PREFIX) for override in given]
    refuse_removed_keys((override.partition("=")[0] for override in flat), program)
    for override in sorted(flat, key=lambda each: order_of_override(each.partition("=")[0])):
        key, _, text = override.partition("=")
        if key == PRESET:
            use_preset(config, text)
        elif program == "train" and key.startswith(WEIGHT_PREFIX):
            set_reward_weight(config, key.removeprefix(WEIGHT_PREFIX), text)
        elif program == "train" and _SWEEP_KEY.fullmatch(key):
            _set_in_sweep(config, key, text)
        else:
            _apply(config, override)
    return config


def _find(name_or_file: str, program: Program) -> Path:
    names = config_names(program)
    if name_or_file in names:
        return Path(__file__).parent / program / f"{name_or_file}.py"
    if os.path.isfile(path := os.path.expanduser(name_or_file)):
        return Path(path)
    refuse_removed_config(name_or_file, program)
    raise InputError(
        f"--config {name_or_file} is neither a file nor an installed config. "
        f"The installed ones are: {', '.join(names)}."
    )


def _run_config_file(path: Path, program: Program) -> ConfigDict:
    try:
        config = runpy.run_path(str(path)).get("get_config", lambda: None)()
    except Exception as error:  # The file is the user's own program, and may raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        place = f"{path}{''.join(lines[-1:])}"
        if isinstance(error, InputError):
            raise InputError(f"{place}: {error}") from error
        _refuse_removed_in_file(place, _missing_key(error), program)
        raise InputError(f"{place}: {type(error).__name__}: {error}. {_WHAT_A_FILE_IS}") from error
    if not isinstance(config, ConfigDict) or not config:
        raise InputError(f"{path} gives no config. {_WHAT_A_FILE_IS}")
    _refuse_removed_in_file(str(path), list(dict(flatten(config.to_dict()))), program)
    return config


def _refuse_removed_in_file(place: str, keys: Sequence[str], program: Program) -> None:
    try:
        refuse_removed_keys(keys, program)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _missing_key(error: Exception) -> list[str]:
    """Returns a list of the dotted key that a config refused to read or add, or an empty list.

    ml-collections names only the key's last part, so its block is looked up in the traceback.
    """
    if not isinstance(error, AttributeError | KeyError):
        return []
    scopes = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
    block, name = scopes[-1].get("self"), scopes[-1].get("attribute", scopes[-1].get("key"))
    configs = [each for scope in scopes for each in scope.values() if isinstance(each, ConfigDict)]
    prefixes = [prefix for config in configs for prefix in _prefixes(config, block)]
    return [f"{max(prefixes, key=len)}{name}"] if prefixes else []


def _prefixes(config: ConfigDict, block: object, prefix: str = "") -> Iterator[str]:
    """Yields each dotted prefix, such as "grpo.", under which `config` holds this very block."""
    if config is block:
        yield prefix
    for key, value in config.items():
        if isinstance(value, ConfigDict):
            yield from _prefixes(value, block, f"{prefix}{key}.")


def _set_in_sweep(config: ConfigDict, key: str, text: str) -> None:
    """Adds a `sweep` key, which any config may gain. The sweep itself checks the value."""
    is_text = key in ("sweep.baseline", "sweep.seeds_cover")
    value = text if is_text else _literal(text)
    if not (is_text or key == "sweep.together" or isinstance(value, tuple | list)):
        value = tuple(map(_literal, text.strip("()[] ").split(",")))
    for other, _ in flatten(config.to_dict()):
        if other.startswith(f"{key}.") or key.startswith(f"{other}."):
            raise InputError(f"A sweep can't vary both {key} and {other}. Keep one of them.")
    *blocks, last = key.split(".")
    block = config
    with config.unlocked():
        for name in blocks:
            if not isinstance(block.get(name), ConfigDict):
                with block.ignore_type():
                    block[name] = ConfigDict()
            block = block[name]
        with block.ignore_type():
            block[last] = value


def _literal(text: str) -> Any:
    word = text.strip()
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(word, word))
    except (ValueError, SyntaxError):
        return word


def _apply(config: ConfigDict, override: str) -> None:
    key, _, text = override.partition("=")
    values = dict(flatten(config.to_dict()))
    if key not in values:
        raise InputError(
            f"Unknown config key {key}. Did you mean {_PREFIX}{meant_key(key, values)}?"
        )
    if isinstance(values[key], tuple) and not text.strip():
        override = f"{key}=()"
    elif isinstance(values[key], tuple) and (words := _BARE_WORDS.fullmatch(text)):
        override = f"{key}={tuple(word.strip() for word in words[1].split(','))}"  # Such as rm,ngs
    elif isinstance(values[key], tuple) and re.match(r"[^(\['\"].*[=:]", text):
        items = filter(None, (item.strip() for item in text.split(",")))  # Such as a=b,c=d
        override = f"{key}={tuple(items)}"
    parser = flags.FlagValues()
    argv = ["", _PREFIX + override]
    config_flags.DEFINE_config_dict("config", config, flag_values=parser, sys_argv=argv)
    try:
        parser(argv)
    except (flags.Error, TypeError, ValueError, SyntaxError) as error:
        raise InputError(
            f"{_PREFIX}{key} can't be {text!r}. Give a value of the same type as its "
            f"present one, {values[key]!r}."
        ) from error

"""The real parsers accept every command in the manual, and every link leads somewhere."""

import functools
import importlib.metadata
import json
import os
import re
import runpy

import doc_examples as docs
import gke
import public_api
import pytest
from doc_examples import PAGES, ROOT
from launch_kit import Kit

from crisp_configs import config_names, load_config, split_overrides
from crisp_configs.presets import PRESET
from crisp_jax.cli.main import main as crisp
from crisp_jax.workflows.registry import evaluations
from crisp_jax.workflows.settings import Settings
from data_gen.cli import main as crisp_data

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
PROGRAMS = {"crisp": (crisp, "train"), "crisp-data": (crisp_data, "data")}
OUTSIDE = [["llama-server"], ["pytest"], ["git"], ["docker"], ["kubectl"], ["gcloud"]]
OUTSIDE += [[python, "-m", name] for python in ("python", "python3") for name in ("venv", "spacy")]
commands, config_keys = map(functools.cache, (public_api.commands, public_api.config_keys))


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    return Kit(tmp_path_factory.mktemp("cloud"))


def check(words, cloud):
    """Fails unless the command's own parser takes it."""
    name, *rest = words
    if name in PROGRAMS:
        check_program(name, rest)
    elif name == "launch/local.sh":
        assert rest[0].isdecimal()
        check_program("crisp", rest[1:])
    elif name == "launch/tpu.sh":
        status, output = cloud.launch(rest[0], "--dry-run", *rest[1:])
        assert status == 0, output
        if "--" in rest:
            check_program("crisp", rest[rest.index("--") + 1 :])
    elif name == "launch/gke.py":
        check_program("crisp", gke.make_parser().parse_args(rest).arguments)
    elif name.startswith(".ci/"):
        assert os.access(ROOT / name, os.X_OK) and not rest
    elif words[:2] == ["pip", "install"]:
        check_install(rest[1:])
    elif name in ("python", "python3") and rest[0].endswith(".py"):
        check_script(ROOT / rest[0], rest[1:])
    else:
        assert any(words[: len(start)] == start for start in OUTSIDE), f"unknown command: {words}"


def check_program(name, argv):
    main, program = PROGRAMS[name]
    _, args = docs.parse_only(lambda: main(argv))
    overrides = split_overrides(argv)[0]
    if argv[0] == "check":
        return check_program(name, [*args.words, *overrides])
    if getattr(args, "config", None):
        config = load_config(args.config, overrides, program=program)
        if program == "train":
            Settings(config)
    else:
        assert not overrides
    assert set(getattr(args, "names", ())) <= set(evaluations())
    return None


def check_install(words):
    extras = importlib.metadata.metadata("crisp-jax").get_all("Provides-Extra")
    for word in words:
        assert not re.match(r"crisp.jax(?!.*@)", word), "crisp-jax is not on PyPI: give its path"
        for group in re.findall(r"^\.\[(.*)\]", word):
            assert set(group.split(",")) <= set(extras)


def check_script(script, argv):
    overrides, rest = split_overrides(argv)
    load_config("quickstart", overrides, program="data")
    if "parse_args(" not in script.read_text():
        assert not rest
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(script.parent)
        patch.setattr("sys.argv", [str(script), *argv])
        assert docs.parse_only(lambda: runpy.run_path(str(script), run_name="__main__"))


def check_mention(words, cloud):
    """Running text may name a command or a key alone, and a placeholder is in capitals."""
    for override in split_overrides(words)[0]:
        key = re.sub(r"\b[A-Z]+\b", r"[\\w.]+", override.split("=")[0][len("--config.") :])
        known = PRESET, "grpo.rewards.ngs", *config_keys("train"), *config_keys("data")
        assert any(re.fullmatch(key, k) for k in known), key
    if words[0] in PROGRAMS:
        parser = commands()[words[0] if words[1][0] == "-" else " ".join(words[:2])]
        flags = {word.split("=")[0] for word in split_overrides(words)[1] if word[:2] == "--"}
        assert flags <= set(parser._option_string_actions)
        for name in re.findall(r"--config ([a-z0-9_]+)(?: |$)", " ".join(words)):
            assert name in config_names(PROGRAMS[words[0]][1])
    elif words[0] == "launch/tpu.sh":
        usage = cloud.launch("--help")[1]
        assert all(word in usage for word in words[1:2] if word != "--help")
    elif words[0] == "launch/gke.py":
        assert set(words[1:]) <= set(gke.make_parser()._option_string_actions)
    elif not words[0].startswith("--"):
        check(words, cloud)


@each_page
def test_the_parsers_accept_every_command(page, cloud, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("crisp_jax.workflows.registry._registered", {})
    docs.save_config_files(page)
    (tmp_path / "examples").symlink_to(docs.ROOT / "examples")
    for example in docs.examples(page):
        if isinstance(example, list):
            check(example, cloud)
        else:
            compile(example, page.name, "exec")
    for words in docs.mentions(page):
        check_mention(words, cloud)


@each_page
def test_no_block_escapes_the_checks(page):
    for kind, text in docs.blocks(page):
        assert kind in ("sh", "python", "json", "csv", "mermaid", "text", "")
        if kind == "json":
            json.JSONDecoder().raw_decode(text)
        elif kind not in ("sh", "python"):
            assert not re.search(r"^(crisp|crisp-data|pip|python) ", text, re.MULTILINE), text


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in docs.links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in docs.anchors(target), link


@pytest.mark.parametrize(
    "command",
    [
        "crisp run --config planted --workdir w --fast",
        "crisp run --config plantd --workdir w",
        "crisp-data run --config paper_data --workdir w --config.llm.modle=x",
        "crisp eval best_of_m --config planted --workdir w",
        "launch/tpu.sh status --nmae x",
        "pip install 'crisp-jax[mining]'",
        "pip install '.[minig]'",
        "frobnicate now",
    ],
)
def test_a_wrong_command_is_caught(command, tmp_path, cloud):
    (page := tmp_path / "page.md").write_text(f"```sh\n{command}\n```\n")
    (words,) = docs.examples(page)
    with pytest.raises((AssertionError, SystemExit, ValueError)):
        check(words, cloud)

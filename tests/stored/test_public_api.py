import re

import public_api
import pytest
from doc_examples import ROOT

import crisp_jax


def test_nothing_that_was_released_is_gone_or_changed():
    assert sorted(set(public_api.STORED.read_text().splitlines()) - public_api.lines()) == []


def test_the_manual_lists_every_public_name_command_and_flag():
    page = set(re.findall(r"[\w-]+", (ROOT / "docs" / "api.md").read_text()))
    names = {name.rpartition(".")[2] for name in public_api.public_names()}
    for command, parser in public_api.commands().items():
        names |= {command.split()[-1], *parser._option_string_actions}
    assert names - page == {"-h"}


@pytest.mark.parametrize(
    ("later", "is_kept"),
    [
        (lambda a, b=1, c=2, *, d=3: None, True),
        (lambda a, b=2: None, False),
        (lambda a, c=2, b=1: None, False),
        (lambda a, b=1, *, c: None, False),
        (lambda a, *, b=1: None, False),
        (lambda a: None, False),
    ],
)
def test_only_an_addition_keeps_a_signature(later, is_kept):
    released = set(public_api.describe("f", lambda a, b=1: None))
    assert (released <= set(public_api.describe("f", later))) == is_kept


def test_the_paths_that_the_first_releases_manual_and_configs_import_still_work():
    from crisp_configs.paper import policy_config, scorer_config
    from crisp_jax.config import default_config
    from crisp_jax.parallel.hosts import start_hosts

    assert (default_config, start_hosts) == (crisp_jax.default_config, crisp_jax.start_hosts)
    assert policy_config("m", ngs=False).stages == ("rm", "calibrate", "grpo", "eval")
    assert scorer_config("m", ("ngs",)).ngs.model == "m"

import io

import pytest
import tiny

from crisp_jax import Generator, Scorer
from crisp_jax.cli.main import main
from crisp_jax.sampling.format import Output


def test_a_chat_keeps_its_valid_turns_and_shows_their_scores(models, monkeypatch, capsys):
    def generate(self, prompts, **_):
        asked.append([turn["content"] for turn in prompts[0]])
        answer = f"Bow {len(asked)}\x1b[2J"
        return [[Output(answer, "", answer, len(asked) != 2)]]

    asked = []
    monkeypatch.setattr(Generator, "generate", generate)
    monkeypatch.setattr("crisp_jax.parallel.runtime.make_mesh", lambda: tiny.runtime().mesh)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n\nAnd?\nWhy?\n/new\nAgain\n"))
    assert main(["chat", "--model", str(models()), "--reward-model", str(models(labels=1))]) == 0
    first = "Bow 1\x1b[2J"
    assert asked == [["Hello"], ["Hello", first, "And?"], ["Hello", first, "Why?"], ["Again"]]
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == r"Bow 1\x1b[2J"
    (expected,) = Scorer(models(labels=1)).score([("Hello", [first])])
    assert float(lines[1].strip("[score ]")) == pytest.approx(expected[0], abs=1e-3)
    assert lines[3].startswith("[invalid")

"""Takes the commands, the Python examples and the links out of the manual's pages."""

import argparse
import contextlib
import re
import shlex
import shutil
import subprocess
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
_END = "\x1e"


def blocks(page):
    """Each fenced block's language and text."""
    found = _FENCE.findall(page.read_text())
    return [({"bash": "sh"}.get(kind, kind), textwrap.dedent(text)) for _, kind, text in found]


def prose(page):
    return _FENCE.sub("", page.read_text())


def examples(page):
    """In order, each shell command as a list of words and each Python block as text.

    Bash itself expands variables and loops. It finds no program, and only reports what it calls.
    """
    report = f"printf '%s\\0' \"$@\" $'{_END}' >&3"
    script = ["set -eu", "exec 3>&1 >/dev/null", f"command_not_found_handle() {{ {report}; }}"]
    python = []
    for kind, text in blocks(page):
        if kind == "python":
            script.append(f"python-block {len(python)}")
            python.append(text)
        elif kind == "sh":
            # A name with a slash isn't looked up, so it has to be a function.
            for name in set(re.findall(r"(?:^|&&)\s*([\w.-]+/[\w./-]+)", text, re.MULTILINE)):
                script.append(f'{name}() {{ command_not_found_handle {name} "$@"; }}')
            script.append(re.sub(r"(?<!&)&$", "", text, flags=re.MULTILINE))
    with tempfile.TemporaryDirectory() as empty:
        argv = [shutil.which("bash"), "-c", "\n".join(script)]
        done = subprocess.run(
            argv, cwd=empty, env={"PATH": empty, "HOME": empty}, capture_output=True, text=True
        )
    assert not done.returncode, f"{page.name}: {done.stderr}"
    commands = [line.split("\0") for line in done.stdout.split(f"\0{_END}\0")[:-1]]
    return [
        python[int(rest[0])] if name == "python-block" else [name.removeprefix(".venv/bin/"), *rest]
        for name, *rest in commands
    ]


def save_config_files(page):
    """Saves the config file that the page shows here, under the names that its commands use."""
    for kind, text in blocks(page):
        if kind == "python" and "def get_config(" in text:
            for name in re.findall(r"--config (\w+\.py)", page.read_text()):
                Path(name).write_text(text)


def mentions(page):
    """The commands and overrides that the running text names, as lists of words."""
    starts = r"crisp |crisp-data |pip |python3? |launch/\S+ |--config\."
    spans = re.findall(r"`([^`]+)`", prose(page))
    return [shlex.split(span) for span in spans if re.match(starts, span)]


def links(page):
    found = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]+`", "", prose(page)))
    return [link for link in found if "://" not in link]


def anchors(page):
    """The page's headings, as GitHub spells them in a link."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


class _Parsed(BaseException):
    pass


def parse_only(start):
    """Calls a program until it has parsed its arguments. Returns its parser and the arguments."""
    real, seen = argparse.ArgumentParser.parse_known_args, []

    def parse(parser, *args):
        with mock.patch("argparse.ArgumentParser.parse_known_args", real):  # For its subparsers.
            parsed, unknown = real(parser, *args)
        assert not unknown, f"{parser.prog} has no {unknown}"
        seen.extend([parser, parsed])
        raise _Parsed

    with (
        mock.patch("argparse.ArgumentParser.parse_known_args", parse),
        contextlib.suppress(_Parsed),
    ):
        start()
    return seen

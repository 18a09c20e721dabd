"""Runs the manual's commands and Python examples, page by page, on a tiny model.

Those that need a pod, a large model or a judge are left to test_docs_are_valid.py. `crisp-data run`
gets a scripted endpoint. An example that reads a new kind of file needs it added to `samples`.
"""

import json
import re
import shutil
import socket
from pathlib import Path

import doc_examples as docs
import openpyxl
import pytest
from scripted_agents import build_dataset, made_up_norms, play_agents
from scripted_server import ScriptedServer

import crisp_jax
import data_gen
from crisp_configs import load_config, split_overrides
from crisp_jax.cli.main import main as crisp
from data_gen import make_dataset
from data_gen.cli import main as crisp_data
from data_gen.records.spreadsheet import write_csv

pytestmark = pytest.mark.slow
SMALL_CONFIGS = ("first_run", "quickstart", "planted")
# What must really have run, so that a page can't pass by being skipped.
MUST_RUN = {
    "README.md": {"run"},
    "training.md": {"train-rm", "calibrate", "score", "export", "generate", "python"},
    "evaluation.md": {"eval", "report"},
    "data.md": {"crisp-data"},
    "pods.md": {"plan"},
    "ablations.md": {"sweep"},
    "library.md": {"python"},
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module", autouse=True)
def small_machine(runtime):
    """One device, and no host but this one."""
    real = socket.getaddrinfo

    def lookup(host, *args, **options):
        assert host in ("127.0.0.1", "localhost"), f"an example asked for {host}"
        return real(host, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("socket.getaddrinfo", lookup)
        patch.setattr("crisp_jax.workflows.runs.make_runtime", lambda shared: runtime)
        yield


@pytest.fixture(scope="module")
def shrink(models):
    """Overrides that give every small config the same shapes, and so the same compiled programs."""
    sizes = "batch_size=4", "steps=2", "eval_every=0", "eval_prompts=4", "train_layers=0"
    settings = [f"{name}.{size}" for name in ("rm", "ngs", "sft", "dpo", "grpo") for size in sizes]
    settings += [f"{name}.model={models()}" for name in ("rm", "ngs", "policy")]
    settings += ["data.path=planted", "planted.scenarios=10", "planted.cultures=2"]
    settings += ["rm.max_response_length=48", "sft.warmup_share=0.05"]
    settings += ["policy.max_response_length=18", "policy.rationale_budget=4"]
    settings += ["grpo.group_size=2", "grpo.temperature=1", "grpo.kl_weight=0"]
    settings += ["policy.format=auto", "policy.constrain=False"]  # JSON needs more tokens.
    settings += ["grpo.stop_after=0"]  # Most of a random policy's outputs are invalid.
    settings += ["eval.limit=2", "eval.resamples=100", "eval.names=pairs"]
    return [f"--config.{setting}" for setting in settings]


@pytest.fixture(scope="module")
def samples(tmp_path_factory, shrink):
    """The files that the manual takes the reader to have."""
    folder = tmp_path_factory.mktemp("samples")
    pairs = [{"prompt": f"Guest {i}?", "chosen": "Bow.", "rejected": "Wait."} for i in range(12)]
    write_rows(folder / "pairs.jsonl", pairs)
    asked = {"culture": "Varn", "prompt": "What now?"}
    rows = [asked | {"response": text} for text in ("Bow.", "Thank the host.")]
    write_rows(folder / "rows.jsonl", rows)
    write_rows(folder / "prompts.jsonl", [{"prompt": "What now?"}])
    norms = [{"culture": norm.culture, "text": norm.text} for norm in made_up_norms(12)]
    write_csv(folder / "my_norms.csv", norms)
    asked = {"culture": "Varn", "norm": "Bow.", "question": "What now?"}
    write_csv(folder / "scenarios.csv", [asked | {"scenario": f"Guest {i}."} for i in range(2)])
    book = openpyxl.Workbook()
    for row in [norms[0].keys(), *map(dict.values, norms)]:
        book.active.append(list(row))
    book.save(folder / "norms.xlsx")
    build_dataset(folder / "runs" / "data", norms=6, overrides=["output.tfds=True"])
    crisp_jax.run_pipeline(load_config("quickstart", shrink), folder / "W")
    return folder


class Reader:
    """Follows one page in the current folder."""

    def __init__(self, shrink):
        self.shrink, self.ran, self.unmade = shrink, set(), []
        self.names = {"config": load_config("planted").unlock()}

    def follow(self, example):
        if isinstance(example, str):
            exec(example, self.names)
            if "get_config" in self.names:
                assert self.names.pop("get_config")().to_dict()
            self.ran.add("python")
        elif example[0] in ("crisp", "crisp-data"):
            name, *argv = example
            main = crisp if name == "crisp" else crisp_data
            _, args = docs.parse_only(lambda: main(argv))
            if self.can_run(name, argv, args):
                assert main(self.shrunk(argv) if name == "crisp" else argv) == 0, example
                self.ran.add(argv[0] if name == "crisp" else name)
            elif getattr(args, "workdir", None) and not Path(args.workdir).exists():
                self.unmade.append(args.workdir)

    def can_run(self, name, argv, args):
        values = [word.rpartition("=")[2] for word in argv]
        if any(
            f"{value}/".startswith(f"{lacking}/") for value in values for lacking in self.unmade
        ):
            return False
        if any("gs://" in word or "api:" in word for word in argv):
            return False
        if argv[0] == "serve":  # It never returns, and has tests of its own.
            return False
        if name == "crisp-data":
            return argv[0] == "run" and args.config in ("default", "quickstart")
        needs_endpoint = any(word.startswith("--config.llm.") for word in argv)
        config = getattr(args, "config", None)
        is_the_pages_own = config is not None and re.fullmatch(r"\w+\.py", config)
        is_small = config in (None, *SMALL_CONFIGS) or is_the_pages_own
        return argv[0] == "plan" or (is_small and not needs_endpoint)

    def shrunk(self, argv):
        overrides, rest = split_overrides(argv)
        if argv[0] == "plan":
            return [*argv, "--estimate"]
        if "--config" not in rest:
            return argv
        last = {"sweep": "sweep.seeds=(0,)", "eval": "eval.names=()", "run": "data.seed=0"}
        final = [f"--config.{last[argv[0]]}"] if argv[0] in last else []
        return rest + self.shrink + overrides + final


def make_scripted_dataset(config, workdir, **options):
    """Starts afresh, since a page may show several ways to make one folder."""
    shutil.rmtree(workdir, ignore_errors=True)
    with ScriptedServer(play_agents) as server:
        config.llm.update(base_url=server.url, api_key_env="")
        config.data.limit, config.output.tfds = 6, False
        return make_dataset(config, workdir, **options)


@pytest.mark.parametrize("page", docs.PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, samples, shrink, tmp_path, monkeypatch):
    def load_small(name, overrides=(), **options):
        return load_config(name, [*shrink * (name in SMALL_CONFIGS), *overrides], **options)

    monkeypatch.chdir(shutil.copytree(samples, tmp_path / "reader"))
    monkeypatch.setitem(vars(crisp_jax), "load_config", load_small)
    monkeypatch.setitem(vars(data_gen), "make_dataset", make_scripted_dataset)
    monkeypatch.setattr("crisp_jax.workflows.registry._registered", {})
    docs.save_config_files(page)
    reader = Reader(shrink)
    for example in docs.examples(page):
        reader.follow(example)
    assert reader.ran >= MUST_RUN.get(page.name, set())
    if page.name == "training.md":
        check_training_page(reader.names)


def check_training_page(names):
    rows = list(map(json.loads, Path("scored.jsonl").read_text().splitlines()))
    assert abs(rows[0]["score"] - rows[1]["score"]) > 1e-3
    for row in rows:
        in_transformers = names["score_and_reward"](row["culture"], row["prompt"], row["response"])
        assert in_transformers == pytest.approx((row["score"], row["reward"]), abs=1e-4)
    assert all("reward/extra" in row for row in crisp_jax.read_metrics("runs/brief/policy"))

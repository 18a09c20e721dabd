from pathlib import Path

import pytest

from benchmarks.peer_runs import run_llama
from benchmarks.peer_runs.job import Job, Record
from benchmarks.peer_runs.weights import write_models
from benchmarks.peer_runs.work import END_ID, TINY, WORKS

SERVER = Path.home() / ".cache" / "crisp-jax" / "llama.cpp" / "bin" / "llama-server"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SERVER.exists(), reason="run .ci/llama")]


@pytest.fixture
def job(tmp_path):
    work = WORKS["sampling_uneven"].shortened()
    job = Job(work, TINY, str(tmp_path), 1, "cpu", True, llama_server=str(SERVER))
    write_models(job)
    return job


def test_the_gguf_file_is_the_model_that_transformers_reads(job):
    import torch
    import transformers

    prompt, _ = job.work.sequences(TINY.vocab_size)[0]
    with run_llama.serving(job, slots=1) as server:
        drawn = server.complete(prompt, 20, temperature=0, return_tokens=True)["tokens"]
    model = transformers.LlamaForCausalLM.from_pretrained(job.model("policy"))
    logits = model(torch.tensor([prompt + drawn])).logits[0, len(prompt) - 1 : -1].detach()
    logits[:, END_ID] = -torch.inf
    assert logits.argmax(-1).tolist() == drawn


def test_a_response_rereads_only_its_prompts_last_token(job):
    record = Record()
    run_llama.sampling(job, record)
    assert record.values["sampled"] == [sum(sum(lengths) for _, lengths in job.work.lengths)]
    assert record.values["reread"] == [job.work.B * job.work.G]

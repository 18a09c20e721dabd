"""The server, through OpenAI's own client and through bare sockets."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pytest
import tiny
import torch
from launch_kit import wait_for
from pydantic import BaseModel, Field
from sampling_kit import compilations
from served import client_of, post, requests_at, served

from crisp_jax.cli.main import main
from crisp_jax.models.io.folder import ModelFolder
from crisp_jax.serving import http
from crisp_jax.serving.chat import ChatService

pytestmark = pytest.mark.slow
QUESTION = [{"role": "user", "content": "What now?"}]
ENDLESS = {"model": "m", "messages": QUESTION, "max_tokens": 2000, "temperature": 0}


class Verdict(BaseModel):
    reason: str = Field(max_length=8)
    action: Literal["bow", "wait"]
    score: int = Field(ge=1, le=5)


@pytest.fixture(scope="module")
def service(models):
    runtime = tiny.runtime(1, 2, 2, slots=4)
    with contextlib.closing(ChatService(ModelFolder(models()), runtime, context=2048)) as service:
        yield service


@pytest.fixture(scope="module")
def address(service):
    with served(service) as address:
        yield address


def ask(address, messages=QUESTION, **options):
    options = {"max_tokens": 24, "seed": 0} | options
    return client_of(address).chat.completions.create(model="m", messages=messages, **options)


def test_greedy_text_log_probabilities_and_usage_are_those_of_transformers(address, models):
    tokenizer, model = tiny.tokenizer(), tiny.torch_model(models())
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    options = {"max_new_tokens": 24, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**prompt, do_sample=False, **options)
    ids = expected.sequences[0, prompt["input_ids"].shape[1] :]
    found = ask(address, temperature=0, logprobs=True, top_logprobs=3)
    (choice,), usage = found.choices, found.usage
    text = tokenizer.decode(ids, skip_special_tokens=True).strip()
    assert choice.message.content.rstrip("\ufffd") == text.rstrip("\ufffd")
    assert (choice.finish_reason, usage.completion_tokens) == ("length", 24)
    assert usage.prompt_tokens == prompt["input_ids"].shape[1]
    top = torch.cat(expected.logits).log_softmax(-1).topk(3).values
    ours = [[t.logprob for t in token.top_logprobs] for token in choice.logprobs.content]
    np.testing.assert_allclose(ours, top, atol=1e-4)
    assert [model.id for model in client_of(address).models.list()] == ["m"]


def test_each_of_32_clients_gets_the_text_that_it_would_get_alone(address):
    def answer(i):
        options = [{}, {"top_p": 0.8}, {"n": 3}, {"response_format": {"type": "json_object"}}][
            i % 4
        ]
        messages = [{"role": "user", "content": "Bow to the host. " * (1 + i)}]
        found = ask(address, messages, seed=i, max_tokens=8 + i, **options)
        return [choice.message.content for choice in found.choices]

    with compilations() as compiled, ThreadPoolExecutor(32) as pool:
        together = list(pool.map(answer, range(32)))
    assert not compiled
    assert together == list(map(answer, range(32)))
    assert len(set(together[2])) == 3
    assert ask(address, seed=None).choices != ask(address, seed=None).choices


def test_a_stream_adds_up_to_the_whole_reply_and_stops_at_a_string(address):
    stop = re.findall("[a-z]", ask(address, n=2).choices[0].message.content)[2]
    whole = ask(address, n=2, stop=[stop])
    *chunks, last = ask(
        address, n=2, stop=stop, stream=True, stream_options={"include_usage": True}
    )
    for choice in whole.choices:
        own = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in own) == choice.message.content
        assert own[-1].finish_reason == choice.finish_reason and stop not in choice.message.content
    assert last.usage == whole.usage and whole.usage.completion_tokens < 48


def test_a_random_model_writes_json_that_fits_a_schema(address):
    completions = client_of(address).chat.completions
    found = completions.parse(model="m", messages=QUESTION, response_format=Verdict, n=4, seed=0)
    assert all(isinstance(choice.message.parsed, Verdict) for choice in found.choices)


def test_thinking_comes_apart_and_a_schema_binds_only_the_answer(tmp_path, runtime):
    folder = tiny.write_model(tmp_path, eos_token_id=tiny.tokenizer().eos_token_id)
    (folder / "chat_template.jinja").write_text(tiny.real_template("qwen3"))
    service = ChatService(ModelFolder(folder), tiny.runtime(slots=8), context=2048)
    schema = {"type": "json_schema", "json_schema": {"schema": Verdict.model_json_schema()}}
    with contextlib.closing(service), served(service) as address:
        found = ask(address, n=8, max_tokens=1900, response_format=schema, temperature=5)
        thought = [c.message for c in found.choices if c.message.content]
        assert thought and all(Verdict.model_validate_json(m.content) for m in thought)
        assert any(len(m.reasoning_content) > 9 for m in thought)
        plain = ask(address, reasoning_effort="none").choices[0].message
        assert plain.content and not hasattr(plain, "reasoning")


def test_gemma_4_thinks_only_when_it_is_asked_to(tmp_path):
    folder = tiny.write_model(tmp_path)
    tiny.tokenizer(tiny.real_template("gemma4"), tiny.GEMMA4_CONTROLS).save_pretrained(folder)
    service = ChatService(ModelFolder(folder), tiny.runtime(slots=8), context=2048)
    with contextlib.closing(service), served(service) as address:
        plain = ask(address).choices[0].message
        asked = {"chat_template_kwargs": {"enable_thinking": True}}
        found = ask(address, n=8, max_tokens=1900, temperature=5, extra_body=asked)
    assert plain.content and not hasattr(plain, "reasoning")
    assert any(c.message.content and c.message.reasoning_content for c in found.choices)


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"model": "other"}, 404, "This server has m"),
        ({"tools": [{}]}, 400, "tools: This server doesn't support it"),
        ({"presence_penalty": 1}, 400, "presence_penalty"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, 400, "no thinking to turn on"),
        ({"n": 9}, 400, "8 slots"),
        ({"max_tokens": 2048}, 400, "the context is 2048"),
        ({"max_tokens": 2048, "stream": True}, 400, "the context is 2048"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "assistant", "content": "Bow"}]}, 400, "the user's"),
        ({"messages": [{"role": "user", "content": "a " * 2**20}]}, 413, "bytes"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            400,
            "can't be enforced",
        ),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(address, fields, status, message):
    reply = post(f"{address}/v1/chat/completions", {"messages": QUESTION} | fields)
    assert reply.status_code == status and message in reply.json()["error"]["message"]


def test_a_key_is_checked_and_without_one_only_loopbacks_names_are_answered(service, address):
    assert post(f"{address}/v1/models", {}, headers={"Host": "a.example"}).status_code == 403
    with served(service, key="secret") as locked:
        with pytest.raises(openai.AuthenticationError):
            ask(locked)
        assert client_of(locked, "secret").models.list().data and requests_at(locked) == 0


def sent(address, data):
    connection = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), 20)
    connection.sendall(data)
    return connection


def request_bytes(body):
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    return f"{head}\r\nContent-Length: {len(text := json.dumps(body))}\r\n\r\n{text}".encode()


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_429_and_clients_that_leave_free_it(service, monkeypatch, stream):
    def slowly(self=service.engine, step=service.engine._step):
        time.sleep(0.3)
        self._most_tokens = 1
        step()

    monkeypatch.setattr(service.engine, "_step", slowly)
    with served(service, most_requests=3) as address:
        body = ENDLESS | {"n": 8, "stream": stream}
        connections = [sent(address, request_bytes(body)) for _ in range(3)]
        wait_for(lambda: requests_at(address) == 3 and service.engine.running)
        with pytest.raises(openai.RateLimitError):
            ask(address)
        for connection in connections:
            connection.close()
        wait_for(lambda: not (requests_at(address) or service.engine.running))
        assert ask(address, max_tokens=1).choices


def test_slow_cut_and_garbled_requests_are_dropped_and_hold_up_no_other(service, monkeypatch):
    monkeypatch.setattr(http, "CLIENT_SECONDS", 2.0)
    whole = request_bytes(ENDLESS)
    with served(service, most_requests=2) as address:
        slow = [sent(address, whole[:cut]) for cut in (0, 30, -9) for _ in range(30)]
        for data in (whole[:30], whole[:-9], b"\x00" * 999, whole[:-9] + b"\xff" * 9) * 10:
            sent(address, data).close()
        assert ask(address).choices
        assert {own.recv(12) for own in slow} == {b"", b"HTTP/1.1 408"}
        for connection in slow:
            connection.close()


def test_a_fault_in_sampling_fails_its_requests_and_no_later_one(service, address, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
        patch.setattr(service.engine._sampler._runner, "decode", None)
        ask(address)
    assert ask(address).choices


def test_the_command_refuses_another_address_without_a_key(models, monkeypatch, capsys):
    monkeypatch.delenv("CRISP_API_KEY", raising=False)
    monkeypatch.setattr("crisp_jax.serving.command._bound", pytest.fail)
    assert main(["serve", f"--model={models()}", "--host=0.0.0.0"]) == 2
    assert "CRISP_API_KEY" in capsys.readouterr().err


def test_sigterm_lets_a_request_end(models):
    numbers = {"type": "array", "items": {"enum": [1]}, "minItems": 3000}
    endless = {"type": "json_schema", "json_schema": {"schema": numbers}}
    command = [sys.executable, "-m", "crisp_jax", "serve", f"--model={models()}", "--port=0"]
    command += ["--name=m", "--slots=1", "--context=2048"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr if "Serving at" in line).split()[-1]
            completions = client_of(address).chat.completions
            chunks = completions.create(**ENDLESS, stream=True, response_format=endless)
            assert not next(chunks).choices[0].finish_reason
            server.send_signal(signal.SIGTERM)
            assert list(chunks)[-1].choices[0].finish_reason == "length"
            assert server.wait(30) == 0
        finally:
            server.kill()

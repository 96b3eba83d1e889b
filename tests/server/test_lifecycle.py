"""Starting, guarding, draining and dying. Each test has a process of its own."""

import json
import shutil
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPSConnection
from urllib.parse import urlsplit

import grpc
import openai
import pytest
import trustme
from smg_grpc_proto import vllm_engine_pb2

from hybridlm.engine import DEMO_FOLDER
from serving.cli import main
from serving.client import Client
from serving.proto import hybridlm_pb2 as pb
from tests.demo import EXAMPLE, MARKER
from tests.server.support import GREEDY, LISTING, PATIENCE, QUESTIONS, encode, long_request, status, until

HEALTH_CHECK = vllm_engine_pb2.HealthCheckRequest()


def test_sigterm_drains_and_the_cache_survives_until_the_engine_dies(launch, tmp_path):
    folder = tmp_path / "cache"
    first = launch(
        f"--prefix-cache-dir={folder}", "--http-port=0", "--host=127.0.0.2", "--shutdown-timeout=100", hold_start=True
    ).connect()
    assert (first.health(), first.vllm.HealthCheck(HEALTH_CHECK).healthy) == ("NOT_SERVING", False)
    with status("UNAVAILABLE", "starting"):
        first.client.generate("a")
    for method, path in [("GET", "/health"), ("GET", "/v1/models"), ("POST", "/v1/completions"), ("POST", "/tokenize")]:
        assert "starting" in first.http(method, path, {"prompt": "a"}).error(503)
    first.switch("hold start", False)
    first.ready().client.generate(LISTING + MARKER + QUESTIONS[0], GREEDY)
    assert [host for host, _ in first.listeners()] == ["127.0.0.2"] * 3
    assert first.http("GET", "/health").status == 200
    complete = partial(first.openai().completions.create, model="demo", prompt=LISTING + QUESTIONS[2], temperature=0)
    with ThreadPoolExecutor() as threads, first.holding("step"):
        call = first.engine.Generate(long_request(max_tokens=20))
        whole, chunks = threads.submit(complete), complete(stream=True)
        scores = threads.submit(first.client.score, "a", ["b"])
        until(lambda: first.open_requests() == 4)
        first.terminate()
        until(lambda: first.health() == "NOT_SERVING")
        with status("UNAVAILABLE", "shutting down"):
            first.client.generate("a")
        with status("UNAVAILABLE", "shutting down"):
            first.client.score("a", ["b"])
        for method, path in [("GET", "/health"), ("POST", "/v1/completions")]:
            assert "shutting down" in first.http(method, path, {"prompt": "a"}).error(503)
    assert scores.result()[0].logprob < 0
    assert list(call)[-1].outputs[0].finish_reason == pb.FINISH_REASON_LENGTH
    assert whole.result().choices[0].text.strip() == "".join(each.choices[0].text for each in chunks).strip() == "white"
    assert first.wait() == 0
    saved = (folder / "manifest.json").read_bytes()

    second = launch(f"--prefix-cache-dir={folder}", "--http-port=0").ready()
    [result] = second.client.generate(LISTING + QUESTIONS[3], GREEDY)
    assert (result.outputs[0].text.strip(), result.num_cached_tokens > 100) == ("oak", True)
    complete = partial(second.openai().completions.create, model="demo", prompt=LISTING + QUESTIONS[2], temperature=0)
    chunks = complete(stream=True, max_tokens=3000, extra_body={"ignore_eos": True})
    next(chunks)
    with ThreadPoolExecutor() as threads, second.holding("step"):
        whole = threads.submit(complete)
        calls = [second.engine.Generate(long_request()) for _ in range(12)]
        calls.append(second.vllm.Generate(vllm_engine_pb2.GenerateRequest(text="a")))
        second.switch("hold tokenizing")
        calls.append(second.engine.Generate(pb.GenerateRequest(text="HOLD")))
        scoring = second.engine.Score.future(pb.ScoreRequest(text="a", candidates=[{"text": "b"}]))
        until(lambda: second.open_requests() == len(calls) + 3)
        second.switch("die")
    with status("INTERNAL", "engine died"):
        scoring.result()
    with pytest.raises(openai.InternalServerError, match="engine died"):
        whole.result()
    with pytest.raises(openai.APIError, match="engine died"):
        list(chunks)
    for call in calls:
        with status("INTERNAL", "engine died"):
            list(call)
    assert second.wait() == 1
    assert "fell off the bus" in second.log
    assert (folder / "manifest.json").read_bytes() == saved


def test_a_damaged_cache_is_named_and_a_stalled_engine_does_not_hold_up_the_exit(launch, tmp_path):
    damaged = '{"format": "hybridlm prefix cache", "ver'
    (tmp_path / "manifest.json").write_text(damaged)
    server = launch(
        f"--prefix-cache-dir={tmp_path}", "--shutdown-timeout=0.2", "--stall-timeout=1", "--http-port=0"
    ).ready()
    assert "truncated or corrupt" in server.log
    with server.holding("step") as reached:
        call = server.engine.Generate(long_request())
        chunks = server.openai().completions.create(model="demo", prompt="a", stream=True)
        reached()
        server.terminate()
        with pytest.raises(openai.APIError, match="shut down before"):
            list(chunks)
        with status("UNAVAILABLE", "shut down before"):
            list(call)
        assert server.wait() == 1
    assert "was not saved" in server.log
    assert (tmp_path / "manifest.json").read_text() == damaged


def test_tls_and_the_key_cover_both_services_and_http(launch, tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    flags = [f"--ssl-certfile={tmp_path}/cert.pem", f"--ssl-keyfile={tmp_path}/key.pem", "--http-port=0"]
    server = launch(*flags, api_key="s3cret", credentials=credentials).ready()  # health needs no key
    prompt, key = LISTING + QUESTIONS[2], [("authorization", "Bearer s3cret")]

    assert server.client.generate(prompt, GREEDY)[0].outputs[0].text.strip() == "white"
    assert server.vllm.HealthCheck(HEALTH_CHECK, metadata=key).healthy
    for metadata in ([], [("authorization", "Bearer wrong")]):
        with status("UNAUTHENTICATED"):
            list(server.engine.Generate(long_request(), metadata=metadata))
        with status("UNAUTHENTICATED"):
            server.engine.ResetPrefixCache(pb.ResetPrefixCacheRequest(), metadata=metadata)
        with status("UNAUTHENTICATED"):
            list(server.vllm.Generate(vllm_engine_pb2.GenerateRequest(text="a"), metadata=metadata))
    with Client(server.target, api_key="s3cret") as plain, status("UNAVAILABLE"):
        plain.stats()

    trust = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())

    def complete(url, api_key):
        http = openai.DefaultHttpxClient(verify=trust)
        client = openai.OpenAI(base_url=url, api_key=api_key, max_retries=0, http_client=http)
        return client.completions.create(model="demo", prompt=prompt, temperature=0).choices[0].text.strip()

    assert complete(server.base_url, "s3cret") == "white"
    with pytest.raises(openai.AuthenticationError):
        complete(server.base_url, "wrong")
    with pytest.raises(openai.APIConnectionError):
        complete(server.base_url.replace("https", "http"), "s3cret")

    def status_without_key(method, path):
        with closing(HTTPSConnection(urlsplit(server.base_url).netloc, context=trust)) as connection:
            connection.request(method, path)
            return connection.getresponse().status

    for path in ("/health", "/metrics", "/v1/models", "/v1/models/demo"):
        assert (status_without_key("GET", path), status_without_key("POST", path)) == (200, 401)
    answering = ("/v1/chat/completions", "/v1/responses", "/v1/decisions", "/v1/messages")
    for path in (*answering, "/tokenize", "/detokenize", "/nonesuch"):
        assert status_without_key("POST", path) == 401
    with closing(HTTPSConnection(urlsplit(server.base_url).netloc, context=trust)) as connection:
        fields = {"model": "demo", "text": prompt, "sampling_params": {"temperature": 0}}
        connection.request("POST", "/generate", encode(fields), dict(key))  # SMG answers this one
        assert json.load(connection.getresponse())[0]["text"].strip() == "white"
    assert "s3cret" not in server.log


def test_vllms_parser_flags_work(launch):
    flags = "--http-port 0 --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser passthrough"
    chat = partial(launch(*flags.split()).ready().openai().chat.completions.create, model="demo", temperature=0)
    [choice] = chat(messages=[{"role": "user", "content": EXAMPLE["tool_question"]}], tools=[EXAMPLE["tool"]]).choices
    assert [call.function.name for call in choice.message.tool_calls] == ["check_stock"]
    assert "</think>" in choice.message.content


def test_a_start_that_fails_or_is_stopped_exits(launch, tmp_path):
    empty, stopped = launch(model=str(tmp_path)), launch(hold_start=True)
    stopped.connect().terminate()
    assert [server.wait() for server in (empty, stopped)] == [2, 0]
    assert "has no config.json" in empty.log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--port={taken}", "Cannot listen on 127.0.0.1:"),
        ("--http-port={taken}", "for --http-port"),
        ("--metrics-port=70000", "--metrics-port must"),
        ("--tool-call-parser=nonesuch", "--tool-call-parser cannot be 'nonesuch'"),
        ("--reasoning-parser=nonesuch", "--reasoning-parser cannot be 'nonesuch'"),
        ("--api-key=", "API key"),
        ("--ssl-certfile={file}", "needs both"),
        ("--ssl-certfile={file} --ssl-keyfile={file}", "not a PEM"),
        ("--prefix-cache-dir={file}", "is a file"),
        ("--max-num-queued-seqs=-1", "--max-num-queued-seqs must"),
        ("--max-num-seqs=0", "max_num_seqs must"),
    ],
)
def test_a_bad_flag_is_named_before_the_model_loads(flags, cause, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.format(taken=taken.getsockname()[1], file=__file__) for flag in flags.split()]
        assert main(["serve", "demo", "--port=0", *flags]) == 2
    assert cause in capsys.readouterr().err


def test_the_http_port_asks_for_a_tokenizer_before_any_weight_is_read(launch, tmp_path):
    (folder := tmp_path / "config alone").mkdir()
    shutil.copy(DEMO_FOLDER / "config.json", folder)
    server = launch("--http-port=0", model=str(folder))
    assert server.process.wait(PATIENCE) == 2
    assert "--http-port needs a tokenizer" in server.log

"""llama.cpp's server in float32, with one slot and a checkpoint every 128 tokens. It forks no sequence."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from benchmarks.common import Answer
from benchmarks.peers.gguf_file import write_gguf
from benchmarks.peers.peer import Group, Peer

_HOST = "127.0.0.1"
_FLAGS = (
    "--parallel 1 --checkpoint-every-n-tokens 128 --batch-size 128 --cache-ram 0 --gpu-layers 0 "
    "--cache-type-k f32 --cache-type-v f32 --flash-attn off --no-webui"
)


@contextmanager
def open_llama_cpp(program: str, folder: Path, max_tokens: int) -> Iterator[Peer]:
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+") as log:
        model, port = Path(scratch, "model.gguf"), _free_port()
        write_gguf(folder, model)
        settings = {"model": model, "host": _HOST, "port": port, "ctx-size": max_tokens + 1, "threads": os.cpu_count()}
        flags = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
        with subprocess.Popen([program, *flags, *_FLAGS.split()], stdout=log, stderr=log) as server:
            try:
                while not _ready(port):
                    if server.poll() is not None:
                        log.seek(0)
                        raise SystemExit(f"{program} ended with status {server.returncode}:\n{log.read()[-2000:]}")
                    time.sleep(0.2)
                versions = {"llama.cpp": _call(port, "/props")["build_info"]}
                yield Peer(versions, {"llama.cpp": partial(_run, port)}, slow=("llama.cpp",))
            finally:
                server.kill()


def _run(port: int, groups: list[Group], new_tokens: int) -> list[Answer]:
    answers: list[Answer] = []
    for listing, questions in groups:
        for question in questions:
            request = {"prompt": listing + question, "n_predict": new_tokens, "cache_prompt": bool(answers)}
            reply = _call(port, "/completion", request | {"temperature": 0, "ignore_eos": True, "n_probs": 1})
            answers.append([(token["id"], token["logprob"]) for token in reply["completion_probabilities"]])
    return answers


def _call(port: int, route: str, body: dict[str, Any] | None = None) -> Any:
    connection = HTTPConnection(_HOST, port)
    try:
        connection.request("POST" if body else "GET", route, json.dumps(body) if body else None)
        response = connection.getresponse()
        if response.status != HTTPStatus.OK:
            raise ConnectionError(f"llama.cpp answered {route} with {response.status}: {response.read().decode()}")
        return json.loads(response.read())
    finally:
        connection.close()


def _ready(port: int) -> bool:
    with suppress(ConnectionError):
        return bool(_call(port, "/health"))
    return False


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as listener:
        return int(listener.getsockname()[1])

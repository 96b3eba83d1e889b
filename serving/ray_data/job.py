"""What `hybridlm ask --ray` calls. This file imports without Ray."""

import os
import socket
import sys
from collections.abc import Generator, Iterable
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from hybridlm.engine import Options, describe
from serving.table.answering import Answered
from serving.table.questionnaire import Questionnaire, RowInput

_CONNECT_SECONDS = 10


def check_ray(address: str) -> None:
    """Raises ValueError for what can be told without starting Ray or joining it."""
    if not all(map(find_spec, ("ray", "pandas", "pyarrow"))):
        raise ValueError("--ray needs Ray Data. Install hybridlm with its `ray` extra.")
    if (address := _resolved(address)) in ("local", "auto"):
        return
    try:
        socket.create_connection(_host_and_port(address), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ValueError(f"Cannot reach Ray at {address}: {error.strerror or error}.") from None


def answer_on_ray(
    address: str, options: Options, questionnaire: Questionnaire, rows: Iterable[tuple[int, RowInput]]
) -> Generator[Answered]:
    """As `Answerer.run`. Ray is up when it returns. Closing the generator frees the workers, and stops a local Ray."""
    from serving.ray_data.cluster import joined, local_ray, place_engines
    from serving.ray_data.pipeline import answer

    address = _resolved(address)

    def run() -> Generator[Any]:
        with local_ray() if address == "local" else joined(address):
            yield (placement := place_engines(options.tensor_parallel_size))
            yield from answer(placement, options, questionnaire, rows)

    answers = run()
    print(next(answers), file=sys.stderr)
    return answers


def _resolved(address: str) -> str:
    """Ray would do the same, but unchecked, and for RAY_ADDRESS=local it would start a Ray with its defaults."""
    return (os.environ.get("RAY_ADDRESS") or address) if address == "auto" else address


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    client = " Ray Data does not run through Ray Client." if address.startswith("ray://") else ""
    raise ValueError(
        f"--ray takes local, auto, or the HOST:PORT that `ray start --head` printed, not {describe(address)}.{client}"
    )

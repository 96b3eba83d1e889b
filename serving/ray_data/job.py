"""What `hybridlm ask --ray` calls. This file imports without Ray."""

import socket
from collections.abc import Generator, Iterable
from importlib.util import find_spec
from urllib.parse import urlsplit

from hybridlm.engine import Options, describe
from serving.table.answering import Answered
from serving.table.questionnaire import Questionnaire, RowInput

_CONNECT_SECONDS = 10


def check_ray(address: str) -> None:
    """Raises ValueError for what can be told without starting Ray or joining it."""
    if not all(map(find_spec, ("ray", "pandas", "pyarrow"))):
        raise ValueError("--ray needs Ray Data. Install hybridlm with its `ray` extra.")
    if address in ("local", "auto"):
        return
    try:
        socket.create_connection(_host_and_port(address), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ValueError(f"Cannot reach Ray at {address}: {error.strerror or error}.") from None


def answer_on_ray(
    address: str, options: Options, questionnaire: Questionnaire, rows: Iterable[tuple[int, RowInput]]
) -> Generator[Answered]:
    """As `Answerer.run`. Closing the generator frees the workers, and stops a local Ray."""
    check_ray(address)
    from serving.ray_data.cluster import joined, local_ray
    from serving.ray_data.pipeline import answer

    with local_ray() if address == "local" else joined(address):
        yield from answer(options, questionnaire, rows)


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

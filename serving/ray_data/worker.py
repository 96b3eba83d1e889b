"""One engine of `hybridlm ask --ray`, as an actor of Ray Data."""

import pickle
import socket
from typing import Any

import pyarrow as pa
import ray

from hybridlm.engine import Options, start, summarize
from serving.ray_data.batches import Row, split_off_failed
from serving.table.answering import Answered, Answerer
from serving.table.questionnaire import Questionnaire

MAX_DEATHS = 3
"""Of workers on one batch. Ray itself would try for ever."""


class Worker:
    """Loads the model at its first batch, so that a death while loading is counted as well."""

    def __init__(self, desk: Any, options: Options, questionnaire: Questionnaire) -> None:
        self._desk, self._options, self._questionnaire = desk, options, questionnaire
        self._answerer: Answerer | None = None

    def __call__(self, tickets: pa.Table) -> pa.Table:
        """One row for the whole batch, so that all of it arrives or none. It holds the answers, or why the job ends."""
        (ticket,) = tickets["ticket"].to_pylist()
        batch, deaths = ray.get(self._desk.take.remote(ticket))
        outcome: list[Answered] | str
        try:
            outcome = self._answer(ray.get(batch[0]), deaths) if batch else []
        except ValueError as error:
            outcome = str(error)
        except Exception as error:
            outcome = f"The engine on {socket.gethostname()} failed. {summarize(error)}"
        return tickets.append_column("outcome", pa.array([pickle.dumps(outcome)], pa.large_binary()))

    def _answer(self, rows: list[Row | Answered], deaths: int) -> list[Answered]:
        if deaths >= MAX_DEATHS:
            raise ValueError(
                f"{deaths} workers in turn died while they loaded the model or answered the batch that has row "
                f"{rows[0][0]:,}. The usual cause is too little memory. Ray's logs have each worker's last words."
            )
        if self._answerer is None:
            try:
                engine = start(self._options, allow_image_paths=False)
            except ValueError as error:
                raise ValueError(f"The model does not load on {socket.gethostname()}. {error}") from None
            self._answerer = Answerer(engine, self._questionnaire)
        unanswered, failed = split_off_failed(rows)
        return [*failed, *self._answerer.run(unanswered)]

"""A job from start to end. All that can be refused without the model is checked before it loads."""

import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from hybridlm import SamplingParams
from hybridlm.engine import Engine, Options, Request, integer, start
from serving.batch.input import BadLine, InputFile, open_input, read_entry
from serving.batch.order import prefix_key
from serving.batch.output import OutputFile, Stamp, answer_row, error_row, request_id
from serving.batch.survey import Place, duplicate, survey
from serving.jobs.feeder import Feeder
from serving.jobs.journal import open_journal
from serving.jobs.ledger import Ledger, temporary_database
from serving.jobs.progress import Work, progress_bar
from serving.jobs.settings import deciding_settings
from serving.openai.body import Body, Reading
from serving.openai.decisions import DecisionBody, decision_reply
from serving.openai.errors import ApiError
from serving.openai.requests import RequestBuilder
from serving.openai.writer import ReplyWriter

MAX_PROMPT_ENTRIES = 8_000_000
"""In one row. The log-probabilities of a prompt of 262,144 tokens fit, with 20 alternatives to each."""
_FIRST_DEFAULTS = (
    "The job began in format version 1, so it keeps that version's defaults: generation_config.json is ignored, "
    "and a seed of -1 is a fixed seed."
)


@dataclass(frozen=True)
class Summary:
    """The rows are the whole job's. The work is this run's."""

    path: Path
    num_rows: int
    num_failed: int
    num_earlier: int
    work: Work

    def __str__(self) -> str:
        earlier = f" Earlier runs wrote {self.num_earlier:,} of the rows." if self.num_earlier else ""
        num_answered = self.num_rows - self.num_failed
        return f"{self.path}: {num_answered:,} answered, {self.num_failed:,} failed.{earlier}\n{self.work}"


class _Task(NamedTuple):
    """A line in the engine."""

    number: int
    custom_id: str
    reading: Reading | None
    """None for a decision."""
    requests: list[Request]


def run_batch(options: Options, input_path: Path, output_path: Path, window: int) -> Summary:
    """Raises ValueError if the job cannot start or go on. A fault in one line only makes an error row."""
    integer("window", window, 1, 10**9)
    with open_input(input_path) as source, temporary_database() as database:
        if os.path.exists(output_path) and output_path.samefile(input_path):
            raise ValueError(f"The output {output_path} is the input. Choose another file.")
        found = survey(source, database, os.fspath(options.model))
        with open_journal(output_path) as journal:
            output = OutputFile(journal)
            stamp = output.resume(Stamp(found.digest, deciding_settings(options)), found.ledger.cross_off)
            if output.num_rows == found.num_lines:
                return Summary(
                    output_path, output.num_rows, output.num_failed, num_earlier=output.num_rows, work=Work()
                )
            resuming = [f"Resuming: {_state(output, found.num_lines)}"] if output.num_rows else []
            if stamp.has_first_defaults:
                options = replace(options, generation_config="vllm")
                resuming.append(_FIRST_DEFAULTS)
            for note in (*found.notes, *resuming):
                print(note, file=sys.stderr)
            engine = start(options)  # before any row, or a mistyped model would claim the output
            try:
                return _Run(options, engine, source, stamp, output).complete(found.ledger, window, found.num_lines)
            except BaseException:
                print(f"Stopped: {_state(output, found.num_lines)} The same command resumes.", file=sys.stderr)
                raise


def _state(output: OutputFile, num_lines: int) -> str:
    return f"{output.path} has {output.num_rows:,} of {num_lines:,} rows."


@dataclass
class _Run:
    options: Options
    engine: Engine
    source: InputFile
    stamp: Stamp
    output: OutputFile

    def complete(self, ledger: Ledger[Place], window: int, num_lines: int) -> Summary:
        output, engine = self.output, self.engine
        num_earlier, before, started = output.num_rows, engine.stats(), time.monotonic()
        saved_within_lines = 0  # by the questions of a decision, which share its input. The engine counts only hits
        with progress_bar(num_earlier, num_lines) as progress:

            def write(row: dict[str, Any]) -> None:
                output.write(row)
                progress.update()

            # One stream through all windows, so the batch does not drain where one ends.
            tasks = self._tasks(ledger.unanswered(window, self._key), write)
            with closing(Feeder[_Task](engine).run(tasks)) as finished:
                for task in finished:
                    write(self._row(task))
                    if task.reading is None:
                        (request,) = task.requests
                        saved = max(request.num_separate_tokens - request.num_prefill_tokens, 0)
                        saved_within_lines += saved - request.num_cached_tokens
        output.sync()
        work = Work.between(before, engine.stats(), time.monotonic() - started)
        work = replace(work, saved_tokens=work.saved_tokens + saved_within_lines)
        return Summary(output.path, output.num_rows, output.num_failed, num_earlier, work)

    def _key(self, place: Place) -> bytes:
        body = read_entry(self.source.read(place.number, place.position)).content
        try:
            return b"" if isinstance(body, Exception) else prefix_key(body, self.options.checkpoint_marker)
        except RecursionError:  # the engine will refuse it
            return b""

    def _tasks(self, places: Iterator[tuple[int, Place]], write: Callable[[dict[str, Any]], None]) -> Iterator[_Task]:
        """Of the good lines. A bad one gets its row here."""
        for number, (_, position, duplicate_of) in places:
            entry = read_entry(self.source.read(number, position))
            body, custom_id = entry.content, entry.custom_id
            if duplicate_of:  # without the id, so that a reader who looks rows up by it finds the answer
                write(error_row(self.stamp, number, None, duplicate(custom_id, duplicate_of)))
            elif isinstance(body, Exception):
                write(error_row(self.stamp, number, custom_id, body))
            else:
                assert custom_id is not None
                try:
                    requests = self._requests(body, custom_id)
                except Exception as error:  # of any kind, or one line could stop the job at every resume
                    write(error_row(self.stamp, number, custom_id, error))
                else:
                    yield _Task(number, custom_id, body.reading if isinstance(body, Body) else None, requests)

    def _requests(self, body: Body | DecisionBody, custom_id: str) -> list[Request]:
        model, factory = self.engine.model, self.engine.factory
        if isinstance(body, DecisionBody):
            return [factory.decide(body.messages, body.questions, custom_id, cache_salt=body.cache_salt)]
        if self.stamp.has_first_defaults and body.settings.get("seed") == -1:
            body = body._replace(settings=body.settings | {"seed": 2**64 - 1})
        limit = {} if body.reading.is_chat else {"max_tokens": SamplingParams.max_tokens}
        builder = RequestBuilder(body, model, {**limit, **model.sampling_defaults}, MAX_PROMPT_ENTRIES)

        def seed(place: int) -> int | None:
            """The engine would seed requests in their order of arrival, which a resume changes."""
            digest = hashlib.sha256(f"{self.options.seed} {place} {custom_id}".encode()).digest()
            return int.from_bytes(digest[:8]) if builder.params.seed is None else None

        return [builder.build(place, factory, custom_id, seed(place)) for place in range(len(body.prompts))]

    def _row(self, task: _Task) -> dict[str, Any]:
        try:
            return answer_row(self.stamp, task.number, task.custom_id, self._reply(task))
        except BadLine as error:
            return error_row(self.stamp, task.number, task.custom_id, error)

    def _reply(self, task: _Task) -> dict[str, Any]:
        name = os.fspath(self.options.model)
        if task.reading is None:
            try:
                return decision_reply(task.requests[0].decision(), name)
            except RuntimeError as error:
                raise BadLine("server_error", str(error)) from None
        writer = ReplyWriter(task.reading, task.requests, self.engine.model, name, request_id(self.stamp, task.number))
        try:
            return writer.whole([request.output().outputs for request in task.requests])
        except ApiError as error:
            raise BadLine("server_error", str(error)) from None

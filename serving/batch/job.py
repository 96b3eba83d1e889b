"""A job from start to end. All that can be refused without the model is checked before it loads."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from hybridlm.engine import EngineParts, Options, integer, start
from serving.batch.body import Reading
from serving.batch.entry import read_entry
from serving.batch.envelope import BadLine
from serving.batch.feeder import Feeder, Task
from serving.batch.ledger import Ledger, Place, open_ledger
from serving.batch.lines import InputFile, open_input
from serving.batch.order import prefix_key
from serving.batch.output import OutputFile, open_output
from serving.batch.report import Summary, progress_bar
from serving.batch.requests import RequestBuilder
from serving.batch.responses import ResponseWriter
from serving.batch.rows import answer_row, error_row, request_id
from serving.batch.stamp import Stamp
from serving.batch.survey import duplicate, survey

_FIRST_DEFAULTS = (
    "The job began in format version 1, so it keeps that version's defaults: generation_config.json is ignored, "
    "and a seed of -1 is a fixed seed."
)


def run_batch(options: Options, input_path: Path, output_path: Path, window: int) -> Summary:
    """Raises ValueError if the job cannot start or go on. A fault in one line only makes an error row."""
    integer("window", window, 1, 10**9)
    with open_input(input_path) as source, open_ledger() as ledger:
        if os.path.exists(output_path) and output_path.samefile(input_path):
            raise ValueError(f"The output {output_path} is the input. Choose another file.")
        found = survey(source, ledger, os.fspath(options.model))
        with open_output(output_path) as output:
            stamp = output.resume(Stamp.of(found.digest, options), ledger.cross_off)
            if output.num_rows == found.num_lines:
                return Summary(output_path, output.num_rows, output.num_failed, num_earlier=output.num_rows)
            resuming = [f"Resuming: {_state(output, found.num_lines)}"] if output.num_rows else []
            if stamp.has_first_defaults:
                options = replace(options, generation_config="vllm")
                resuming.append(_FIRST_DEFAULTS)
            for note in (*found.notes, *resuming):
                print(note, file=sys.stderr)
            parts = start(options)  # before any row, or a mistyped model would claim the output
            try:
                return _Run(options, parts, source, stamp, output).complete(ledger, window, found.num_lines)
            except BaseException:
                print(f"Stopped: {_state(output, found.num_lines)} The same command resumes.", file=sys.stderr)
                raise


def _state(output: OutputFile, num_lines: int) -> str:
    return f"{output.path} has {output.num_rows:,} of {num_lines:,} rows."


class _Run:
    def __init__(
        self, options: Options, parts: EngineParts, source: InputFile, stamp: Stamp, output: OutputFile
    ) -> None:
        self._options = options
        self._parts = parts
        self._source = source
        self._stamp = stamp
        self._output = output
        self._requests = RequestBuilder(
            parts.factory, parts.rules.sampling_defaults, options.seed, minus_one_is_a_seed=stamp.has_first_defaults
        )
        self._responses = ResponseWriter(os.fspath(options.model), parts.rules.tokenizer)

    def complete(self, ledger: Ledger, window: int, num_lines: int) -> Summary:
        output, loop = self._output, self._parts.loop
        num_earlier, before, started = output.num_rows, loop.stats(), time.monotonic()
        with progress_bar(num_earlier, num_lines) as progress:

            def write(row: dict[str, Any]) -> None:
                output.write(row)
                progress.update()

            # One stream through all windows, so the batch does not drain where one ends.
            tasks = self._tasks(ledger.unanswered(window, self._key), write)
            with closing(Feeder(loop).run(tasks)) as finished:
                for task in finished:
                    write(self._row(task))
        output.sync()
        after = loop.stats()
        return Summary(
            output.path,
            output.num_rows,
            output.num_failed,
            num_earlier,
            computed_tokens=after.prefill_tokens - before.prefill_tokens,
            saved_tokens=after.cached_tokens - before.cached_tokens,
            generated_tokens=after.generated_tokens - before.generated_tokens,
            seconds=time.monotonic() - started,
        )

    def _key(self, place: Place) -> bytes:
        body = read_entry(self._source.read(place.number, place.position)).content
        marker = self._options.mamba_checkpoint_token if self._options.enable_mamba_checkpoint else None
        try:
            return b"" if isinstance(body, Exception) else prefix_key(body, marker)
        except RecursionError:  # the engine will refuse it
            return b""

    def _tasks(self, places: Iterator[Place], write: Callable[[dict[str, Any]], None]) -> Iterator[Task]:
        """Of the good lines. A bad one gets its row here."""
        for number, position, duplicate_of in places:
            entry = read_entry(self._source.read(number, position))
            body, custom_id = entry.content, entry.custom_id
            if duplicate_of:  # without the id, so that a reader who looks rows up by it finds the answer
                write(error_row(self._stamp, number, None, duplicate(custom_id, duplicate_of)))
            elif isinstance(body, Exception):
                write(error_row(self._stamp, number, custom_id, body))
            else:
                assert custom_id is not None
                try:
                    requests = self._requests.build(body, custom_id)
                except Exception as error:  # of any kind, or one line could stop the job at every resume
                    write(error_row(self._stamp, number, custom_id, error))
                else:
                    yield Task(number, custom_id, Reading.of(body), requests)

    def _row(self, task: Task) -> dict[str, Any]:
        results = [request.output() for request in task.requests]
        if any(output.finish_reason == "error" for result in results for output in result.outputs):
            error = BadLine("server_error", "The engine could not finish the answer. Its log has the cause.")
            return error_row(self._stamp, task.number, task.custom_id, error)
        body = self._responses.body(request_id(self._stamp, task.number), task.reading, results)
        return answer_row(self._stamp, task.number, task.custom_id, body)

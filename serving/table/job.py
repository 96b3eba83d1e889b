"""A job from start to end. All that can be refused without the model is checked before it loads."""

import os
import sys
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path

from hybridlm.engine import Options, start
from serving.jobs.ledger import temporary_database
from serving.jobs.progress import Work, progress_bar
from serving.table.answering import Answered, Answerer
from serving.table.questionnaire import Questionnaire, load_questions
from serving.table.reading import Table, open_table
from serving.table.record import Identity, Record, open_record
from serving.table.sheet import Sheet
from serving.table.summary import Summary, printable
from serving.table.writing import check_output, write_table


@dataclass(frozen=True)
class Outcome:
    """All but `work` is the whole job's."""

    path: Path
    summary: Summary
    work: Work
    computed_tokens: int
    saved_tokens: int

    def __str__(self) -> str:
        failed = self.summary.num_failed
        lines = [*self.summary.lines(), f"{self.path}: {self.summary.num_rows - failed:,} answered, {failed:,} failed."]
        if self.computed_tokens > self.work.computed_tokens:
            lines.append(f"All runs: {self.computed_tokens:,} prompt tokens computed, {self.saved_tokens:,} saved.")
        return "\n".join([*lines, str(self.work)])


@dataclass(frozen=True)
class Job:
    options: Options
    input_path: Path
    output_path: Path
    questions_path: Path
    _: KW_ONLY
    input_template: str | None = None
    image_column: str | None = None
    ray: str | None = None

    def run(self) -> Outcome:
        """Raises ValueError if the job cannot start or go on. A fault in one row only gives that row an error."""
        self._check_arguments()
        questions = load_questions(self.questions_path)
        with open_table(self.input_path) as table, temporary_database() as database:
            questionnaire = Questionnaire.read(
                questions,
                table.columns,
                input_template=self.input_template,
                image_column=self.image_column,
                image_folder=self.input_path.parent,
            )
            check_output(table, self.output_path)
            sheet = Sheet(database, table, questionnaire)
            identity = Identity.of(sheet.digest, questions, questionnaire, self.options)
            with open_record(self.output_path, identity, questionnaire.columns) as record:
                work = self._complete(table, questionnaire, sheet, record)
            summary = Summary(questionnaire)
            for row in sheet.answers():
                summary.add(*row)
            return Outcome(self.output_path, summary, work, sheet.computed_tokens, sheet.saved_tokens)

    def _check_arguments(self) -> None:
        for path, role in ((self.input_path, "the input"), (self.questions_path, "the questions file")):
            if os.path.exists(path) and os.path.exists(self.output_path) and self.output_path.samefile(path):
                raise ValueError(f"The output {self.output_path} is {role}. Choose another file.")
        if self.ray is not None:
            from serving.ray_data.job import check_ray

            check_ray(self.ray)

    def _complete(self, table: Table, questionnaire: Questionnaire, sheet: Sheet, record: Record) -> Work:
        num_unreadable = sheet.num_done
        record.resume(sheet.take_over)
        is_current, work = record.check_output(), Work()
        try:
            if has_rows_left := sheet.num_done < sheet.num_rows:
                resuming = [f"Resuming: {_state(sheet)}"] if sheet.num_done > num_unreadable else []
                for note in (*table.notes, *sheet.notes, *resuming):
                    print(printable(note), file=sys.stderr)
                work = _take_in(self._answers(questionnaire, sheet), sheet, record)
            if has_rows_left or not is_current:
                answers = (values for _, _, values in sheet.answers())
                record.publish(partial(write_table, table, questionnaire.columns, answers, like=self.output_path))
        except BaseException:
            if sheet.num_done > num_unreadable:
                print(f"Stopped: {_state(sheet)} The same command resumes.", file=sys.stderr)
            raise
        return work

    def _answers(self, questionnaire: Questionnaire, sheet: Sheet) -> Generator[Answered]:
        if self.ray is None:
            return Answerer(start(self.options), questionnaire).run(sheet.unanswered())
        from serving.ray_data.job import answer_on_ray

        return answer_on_ray(self.ray, self.options, questionnaire, sheet.unanswered())


def _take_in(answers: Generator[Answered], sheet: Sheet, record: Record) -> Work:
    computed, saved, generated, started = sheet.computed_tokens, sheet.saved_tokens, 0, time.monotonic()
    with progress_bar(sheet.num_done, sheet.num_rows) as progress, closing(answers):
        for answered in answers:
            record.add(answered)
            sheet.add(answered)
            generated += answered.generated_tokens
            progress.set_postfix_str(f"{sheet.saved_tokens:,} tokens saved", refresh=False)
            progress.update()
    if sheet.num_done != sheet.num_rows:  # or later answers would stand beside the wrong rows
        raise RuntimeError(f"The engines ended without the answers to {sheet.num_rows - sheet.num_done:,} rows.")
    return Work(sheet.computed_tokens - computed, sheet.saved_tokens - saved, generated, time.monotonic() - started)


def _state(sheet: Sheet) -> str:
    return f"{sheet.num_done:,} of {sheet.num_rows:,} rows are done."

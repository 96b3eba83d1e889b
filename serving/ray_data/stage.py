"""The questions of `hybridlm ask`, as a stage of a user's own Ray Data pipeline."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data.block import BlockAccessor

from hybridlm.engine import Engine, Options, start
from serving.ray_data.batches import Row, as_data_url, split_off_failed
from serving.table.answering import Answered, Answerer
from serving.table.questionnaire import Questionnaire
from serving.table.reading import cell_text


class AskStage:
    """Give the class to `Dataset.map_batches`, and these arguments as its `fn_constructor_kwargs`.

    Each of Ray's actors holds one engine. It loads the model at its first batch, once the columns have been checked.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        questions: list[dict[str, Any]],
        *,
        input_template: str | None = None,
        image_column: str | None = None,
        **options: Any,
    ) -> None:
        """`questions` is the list of a questions file, and `options` are `LLM`'s."""
        self._options = Options.from_keywords({"model": model, "enforce_eager": True, **options})
        self._questions, self._input_template, self._image_column = questions, input_template, image_column
        self._engine: Engine | None = None
        self._columns: list[str] | None = None

    def __call__(self, batch: Any) -> pa.Table:
        """The batch's rows in their order, with the answers' columns and `error` added. Those never change type."""
        table = BlockAccessor.for_block(BlockAccessor.batch_to_block(batch)).to_arrow()
        if table.column_names != self._columns:
            self._prepare(table.column_names)
        rows, answers = split_off_failed(self._rows(table))
        answers += self._answerer.run(sorted(rows, key=lambda row: row[1].prefix_key))
        answers.sort(key=lambda answer: answer.number)
        types = {str: pa.string(), bool: pa.bool_(), float: pa.float64()}
        for index, (name, kind) in enumerate(self._questionnaire.columns.items()):
            table = table.append_column(name, pa.array([answer.values[index] for answer in answers], types[kind]))
        return table

    def _prepare(self, columns: list[str]) -> None:
        self._questionnaire = Questionnaire.read(
            self._questions, columns, input_template=self._input_template, image_column=self._image_column
        )
        self._engine = self._engine or start(self._options)
        self._answerer = Answerer(self._engine, self._questionnaire)
        self._columns = columns

    def _rows(self, table: pa.Table) -> Iterator[Row | Answered]:
        image_column = self._questionnaire.reader.image_column
        for number in range(table.num_rows):
            try:
                (values,) = table.slice(number, 1).to_pylist()
                if image_column is not None and isinstance(values[image_column], bytes | np.ndarray):
                    values[image_column] = as_data_url(values[image_column])
                yield number, self._questionnaire.input_of({name: cell_text(value) for name, value in values.items()})
            except (ValueError, OverflowError) as error:  # Arrow holds dates, for one, that Python cannot
                yield Answered.failed(number, self._questionnaire, str(error))

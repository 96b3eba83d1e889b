"""Asks one engine every question about each row. A row's requests are submitted together, so they share its input."""

import json
import re
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from hybridlm import ChoiceAnswer, PredicateAnswer, SamplingParams, ScoreAnswer, StructuredOutputsParams
from hybridlm.engine import BRIEFLY, Engine, Request, describe, summarize, with_question
from serving.jobs.feeder import Feeder
from serving.table.questionnaire import ERROR_COLUMN, Extract, Questionnaire, RowInput, confidence_column

MAX_ANSWER_TOKENS = 512
_DECIMALS = 4
"""Further digits depend on what else was in the batch."""
_PLACE = re.compile(r"^questions\[\d+\] \((.*?)\): ")
"""How the engine names a question. It is not given the extracts, so its count is not the file's."""


class Answered(NamedTuple):
    number: int
    values: list[Any]
    """One for each of the questionnaire's columns, or None. The last is the error."""
    computed_tokens: int = 0
    saved_tokens: int = 0
    """How many more one prompt for each question would have computed."""
    generated_tokens: int = 0

    @classmethod
    def failed(cls, number: int, questionnaire: Questionnaire, error: str) -> Self:
        return cls(number, [None] * (len(questionnaire.columns) - 1) + [_error_cell(error)])


@dataclass
class _Task:
    number: int
    requests: list[Request]
    """The decision, if there is one, and then one for each extract. None at all if there is an `error`."""
    error: str = ""


class Answerer:
    def __init__(self, engine: Engine, questionnaire: Questionnaire) -> None:
        """Raises ValueError for what would fail in every row."""
        self._engine, self._questionnaire = engine, questionnaire
        questions = questionnaire.questions.values()
        self._decided = [question for question in questions if not isinstance(question, Extract)]
        self._extracts = [(question, _params(question)) for question in questions if isinstance(question, Extract)]
        if (column := questionnaire.reader.image_column) is not None and not engine.model.max_images:
            raise ValueError(
                f"--image-column names {describe(column)}, but the model takes no images: it has no vision tower, "
                "or limit_mm_per_prompt turns that off."
            )
        self._try_questions()

    def run(self, rows: Iterable[tuple[int, RowInput]]) -> Generator[Answered]:
        """In the order in which they finish. A bad row gets its error, and the others go on."""
        with closing(Feeder[_Task](self._engine).run(self._task(*row) for row in rows)) as finished:
            for task in finished:
                yield Answered.failed(task.number, self._questionnaire, task.error) if task.error else self._read(task)

    def _try_questions(self) -> None:
        """On the shortest input that there is."""
        messages, params = _messages(RowInput(".", None)), dict(self._extracts)
        for name, question in self._questionnaire.questions.items():
            try:
                if isinstance(question, Extract):
                    self._extraction(messages, question, params[question])
                else:
                    self._engine.factory.decide(messages, [question])
            except ValueError as error:
                cause = _PLACE.sub("", str(error))
                raise ValueError(f"The question {describe(name)} cannot be asked of any row. {cause}") from None

    def _task(self, number: int, row: RowInput) -> _Task:
        if not row.text.strip() and row.image is None:
            return _Task(number, [], "The row has nothing to ask about: the cells of its input are empty.")
        messages = _messages(row)
        try:
            decision = [self._engine.factory.decide(messages, self._decided)] if self._decided else []
            return _Task(number, decision + [self._extraction(messages, *extract) for extract in self._extracts])
        except ValueError as error:
            return _Task(number, [], _PLACE.sub(r"Question \1: ", str(error)))
        except Exception as error:  # of any kind, or one row could stop the job at every resume
            return _Task(number, [], summarize(error))

    def _extraction(self, messages: list[dict[str, Any]], question: Extract, params: SamplingParams) -> Request:
        chat = with_question(messages, BRIEFLY + question.instructions.strip())
        return self._engine.factory.from_chat(chat, params, chat_template_kwargs={"enable_thinking": False})

    def _read(self, task: _Task) -> Answered:
        cells: dict[str, object] = {}
        errors: list[str] = []
        computed = sum(request.num_prefill_tokens for request in task.requests)
        separate = generated = 0
        requests = iter(task.requests)
        if self._decided:
            request = next(requests)
            try:
                decision = request.decision()
            except RuntimeError as error:
                errors.append(str(error))
            else:
                separate += request.num_separate_tokens
                for answer in decision.answers:
                    cells |= self._cells(answer)
        for (question, _), request in zip(self._extracts, requests, strict=True):
            separate += len(request.prompt.token_ids)
            generated += len(request.output().outputs[0].token_ids)
            try:
                cells[question.name] = _extracted(question, request)
            except ValueError as error:
                errors.append(f"The answer to {describe(question.name)} {error}.")
        cells[ERROR_COLUMN] = _error_cell(" ".join(errors)) or None
        values = [cells.get(column) for column in self._questionnaire.columns]
        return Answered(task.number, values, computed, max(separate - computed, 0), generated)

    def _cells(self, answer: PredicateAnswer | ChoiceAnswer | ScoreAnswer) -> dict[str, object]:
        name = answer.name
        assert name is not None
        value: object
        if isinstance(answer, PredicateAnswer):
            value, confidence = answer.probability > 0.5, max(answer.probability, 1 - answer.probability)
        elif isinstance(answer, ScoreAnswer):
            value, confidence = round(answer.score, _DECIMALS), answer.confidence
        else:  # A column has one type, so a boolean among strings is spelled out.
            fits = isinstance(answer.choice, self._questionnaire.columns[name])
            value, confidence = answer.choice if fits else json.dumps(answer.choice), answer.confidence
        return {name: value, confidence_column(name): round(confidence, _DECIMALS)}


def _params(question: Extract) -> SamplingParams:
    form = None if question.schema is None else StructuredOutputsParams(json=question.schema)
    return SamplingParams(temperature=0, max_tokens=MAX_ANSWER_TOKENS, structured_outputs=form)


def _messages(row: RowInput) -> list[dict[str, Any]]:
    if row.image is None:
        return [{"role": "user", "content": row.text}]
    text = [{"type": "text", "text": row.text}] if row.text else []
    return [{"role": "user", "content": [{"type": "image", "image": row.image}, *text]}]


def _extracted(question: Extract, request: Request) -> str:
    """A ValueError completes "The answer ..."."""
    (completion,) = request.output().outputs
    if completion.finish_reason == "length":
        count = len(completion.token_ids)
        limit = "the limit for an answer" if count == MAX_ANSWER_TOKENS else "all that max_model_len leaves"
        raise ValueError(f"was cut off after {count} tokens, which is {limit}")
    if completion.finish_reason != "stop":
        raise ValueError("failed: the model's logits are not finite, or its schema cannot be followed")
    assert request.reply is not None
    text = request.reply.parser().parse(completion.text).content.strip()  # some models think though told not to
    return json.loads(text) if question.schema is not None and text.startswith('"') else text


def _error_cell(message: str) -> str:
    """A message may quote a lone surrogate, which no table can hold."""
    return message.encode(errors="backslashreplace").decode()

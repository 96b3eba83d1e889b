"""What a decision returns, with the fields of `openai.types.decision`, and how it follows from log-probabilities."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hybridlm.decisions.questions import Question


@dataclass(frozen=True, slots=True)
class PredicateAnswer:
    name: str | None
    probability: float
    """That the statement is true, or that the answer is yes."""
    type: Literal["predicate"] = "predicate"


@dataclass(frozen=True, slots=True)
class ChoiceProbability:
    value: str | bool
    probability: float


@dataclass(frozen=True, slots=True)
class ChoiceAnswer:
    name: str | None
    choice: str | bool
    confidence: float
    """The probability of `choice`."""
    probabilities: list[ChoiceProbability]
    type: Literal["choice"] = "choice"


@dataclass(frozen=True, slots=True)
class LevelProbability:
    value: int
    """The level's place, from 0."""
    label: str
    probability: float


@dataclass(frozen=True, slots=True)
class ScoreAnswer:
    name: str | None
    score: float
    """The mean of the levels' values, weighted by their probabilities."""
    confidence: float
    """The probability of the likeliest level."""
    probabilities: list[LevelProbability]
    type: Literal["score"] = "score"


type Answer = PredicateAnswer | ChoiceAnswer | ScoreAnswer


@dataclass(frozen=True, slots=True)
class InputTokensDetails:
    cached_tokens: int
    """Those of the input that were not computed for this decision."""
    cache_write_tokens: int = 0


@dataclass(frozen=True, slots=True)
class OutputTokensDetails:
    reasoning_tokens: int = 0


@dataclass(frozen=True, slots=True)
class DecisionUsage:
    input_tokens: int
    """The distinct tokens of the input, its questions and their options."""
    input_tokens_details: InputTokensDetails
    total_tokens: int
    output_tokens: int = 0
    output_tokens_details: OutputTokensDetails = OutputTokensDetails()


@dataclass(frozen=True, slots=True)
class Decision:
    answers: list[Answer]
    """In the order of the questions."""
    model: str
    usage: DecisionUsage


def answer(question: Question, logprobs: Sequence[float]) -> Answer:
    """`logprobs` are those of the options as whole replies, which exclude one another. The first of equals wins."""
    highest = max(logprobs)
    weights = [math.exp(logprob - highest) for logprob in logprobs]
    total = math.fsum(weights)
    shares = [weight / total for weight in weights]
    values, best = [option.value for option in question.options], weights.index(1.0)
    if question.type == "predicate":
        return PredicateAnswer(question.name, shares[0])
    if question.type == "choice":
        return ChoiceAnswer(question.name, values[best], shares[best], list(map(ChoiceProbability, values, shares)))
    levels = list(map(LevelProbability, range(len(values)), map(str, values), shares))
    score = math.fsum(level.value * level.probability for level in levels)
    return ScoreAnswer(question.name, min(score, len(levels) - 1.0), shares[best], levels)

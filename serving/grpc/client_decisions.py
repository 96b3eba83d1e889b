"""The client's side of `Decide`: from the arguments of `LLM.decide` to a message, and back to its results."""

from collections.abc import Sequence
from typing import Any

from hybridlm import (
    ChoiceAnswer,
    ChoiceProbability,
    Decision,
    DecisionUsage,
    LevelProbability,
    PredicateAnswer,
    ScoreAnswer,
)
from hybridlm.engine import InputTokensDetails, Question, build_each, check_cache_salt, read_input
from serving.grpc.client_messages import SharedImages, chat_message
from serving.proto import hybridlm_pb2 as pb


def decide_request(inputs: list[Any], questions: Sequence[Question], cache_salt: str | None) -> pb.DecideRequest:
    check_cache_salt(cache_salt)
    shared = SharedImages()

    def input_message(given: object, _: None) -> pb.DecisionInput:
        return pb.DecisionInput(messages=[chat_message(shared, each, at) for at, each in enumerate(read_input(given))])

    messages = build_each(inputs, None, input_message, "Input")
    asked = [_question(shared, question) for question in questions]
    return pb.DecideRequest(inputs=messages, questions=asked, cache_salt=cache_salt, shared_images=list(shared.files))


def read_decision(response: pb.DecideResponse, questions: Sequence[Question]) -> Decision:
    answers = [_answer(*pair) for pair in zip(questions, response.answers, strict=True)]
    usage = DecisionUsage(response.input_tokens, InputTokensDetails(response.cached_tokens), response.input_tokens)
    return Decision(answers, response.model, usage)


def _question(shared: SharedImages, question: Question) -> pb.Question:
    message = pb.Question(name=question.name)
    for part in question.instructions:
        message.parts.append(
            pb.ContentPart(text=part) if isinstance(part, str) else pb.ContentPart(image=shared.add(part["image"]))
        )
    if question.type == "predicate":
        message.predicate.SetInParent()
    elif question.type == "choice":
        for value, description in question.options:
            message.choice.choices.add(
                description=description, **{"text" if isinstance(value, str) else "boolean": value}
            )
    else:
        for label, description in question.options:
            message.score.levels.add(label=str(label), description=description)
    return message


def _answer(question: Question, message: pb.Answer) -> PredicateAnswer | ChoiceAnswer | ScoreAnswer:
    if question.type == "predicate":
        return PredicateAnswer(question.name, message.predicate.probability)
    values = [option.value for option in question.options]
    if question.type == "choice":
        shares = list(map(ChoiceProbability, values, message.choice.probabilities))
        return ChoiceAnswer(question.name, values[message.choice.choice_index], message.choice.confidence, shares)
    levels = list(map(LevelProbability, range(len(values)), map(str, values), message.score.probabilities))
    return ScoreAnswer(question.name, message.score.score, message.score.confidence, levels)

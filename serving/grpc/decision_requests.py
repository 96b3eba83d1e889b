"""The server's side of `Decide`: from its message to inputs and questions, and from a decision to its response."""

from typing import Any

from hybridlm import ChoiceAnswer, PredicateAnswer, ScoreAnswer
from hybridlm.engine import MAX_OPTIONS, MAX_QUESTIONS, Question, read_input, read_questions
from serving.grpc.engine_requests import chat_message, image_file
from serving.grpc.messages import set_fields
from serving.proto import hybridlm_pb2 as pb
from serving.server.deciding import Decided, DecisionInput
from serving.server.refusal import invalid


def read_decide_request(message: pb.DecideRequest) -> tuple[list[DecisionInput], list[Question]]:
    """Too slow for the event loop. Python's readers make the checks, so a fault has the same words everywhere."""
    images = list(message.shared_images)
    try:
        if "inputs" not in set_fields(message):
            raise ValueError("The call has no inputs. It needs at least one.")
        if (count := len(message.questions)) > MAX_QUESTIONS:
            raise ValueError(f"questions must have 1 to {MAX_QUESTIONS} items, but it has {count}.")
        questions = read_questions([_question(each, index, images) for index, each in enumerate(message.questions)])
    except ValueError as error:
        raise invalid(str(error)) from None
    inputs = []
    for index, each in enumerate(message.inputs):
        try:
            inputs.append(DecisionInput(each.request_id, read_input(_input(each, images))))
        except ValueError as error:
            raise invalid(f"Input {index}: {error}" if len(message.inputs) > 1 else str(error)) from None
    return inputs, questions


def decide_response(decided: Decided, model_name: str) -> pb.DecideResponse:
    usage = decided.decision.usage
    return pb.DecideResponse(
        request_id=decided.request_id,
        input_index=decided.place,
        answers=map(_answer, decided.decision.answers),
        model=model_name,
        input_tokens=usage.input_tokens,
        cached_tokens=usage.input_tokens_details.cached_tokens,
    )


def _input(message: pb.DecisionInput, images: list[bytes]) -> object:
    if ("text" in (fields := set_fields(message))) == ("messages" in fields):
        raise ValueError("An input needs either text or messages.")
    return fields["text"] if "text" in fields else [chat_message(each, images) for each in message.messages]


def _question(message: pb.Question, index: int, images: list[bytes]) -> dict[str, Any]:
    fields, kind = set_fields(message), message.WhichOneof("type")
    if message.instructions and message.parts:
        raise ValueError(f"questions[{index}] has both instructions and parts. Give one of them.")
    instructions = [_part(part, index, images) for part in message.parts] or message.instructions
    question = {"type": kind, "name": fields.get("name"), "instructions": instructions}
    for key, options in set_fields(fields[kind]).items() if kind else ():  # its choices or its levels
        if len(options) > MAX_OPTIONS:
            raise ValueError(f"questions[{index}].{key} must have 2 to {MAX_OPTIONS} items, but it has {len(options)}.")
        question[key] = list(map(_option, options))
    return question


def _part(message: pb.ContentPart, index: int, images: list[bytes]) -> dict[str, Any]:
    if "checkpoint" in (fields := set_fields(message)):
        raise ValueError(f"A part of questions[{index}] is a checkpoint, which only a part of an input can be.")
    if "image" in fields:
        return {"type": "input_image", "image_url": image_file(images, message.image)}
    return {"type": "input_text", "text": message.text}


def _option(message: pb.ChoiceOption | pb.ScoreLevel) -> dict[str, Any]:
    return {"value" if key in ("text", "boolean") else key: value for key, value in set_fields(message).items()}


def _answer(answer: PredicateAnswer | ChoiceAnswer | ScoreAnswer) -> pb.Answer:
    if isinstance(answer, PredicateAnswer):
        return pb.Answer(predicate=pb.PredicateAnswer(probability=answer.probability))
    shares = [each.probability for each in answer.probabilities]
    if isinstance(answer, ScoreAnswer):
        return pb.Answer(score=pb.ScoreAnswer(score=answer.score, confidence=answer.confidence, probabilities=shares))
    index = [each.value for each in answer.probabilities].index(answer.choice)
    return pb.Answer(choice=pb.ChoiceAnswer(choice_index=index, confidence=answer.confidence, probabilities=shares))

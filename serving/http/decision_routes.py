"""`/v1/decisions`."""

import re
from contextlib import aclosing
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from serving.http.backend import Backend
from serving.http.bodies import off_the_loop, read_json
from serving.http.errors import explain
from serving.http.replies import large_json
from serving.openai.decisions import decision_reply, read_decision_body
from serving.openai.errors import ApiError
from serving.server.deciding import DecisionInput, decide
from serving.server.refusal import Refusal

_QUESTION = re.compile(r"questions\[\d+\]")
_MESSAGE = re.compile(r"\bmessages\[\d+\]")


def routes(backend: Backend) -> list[Route]:
    return [Route("/v1/decisions", partial(_decide, backend), methods=["POST"])]


async def _decide(backend: Backend, request: Request) -> Response:
    backend.dispatcher.check_room()  # before the work of parsing
    size = len(await request.body())
    body = await off_the_loop(size, partial(read_decision_body, await read_json(request)))
    backend.check_model(body.model)
    inputs, origin = [DecisionInput(request.state.request_id, body.messages)], request.state.origin
    try:
        async with aclosing(decide(backend.dispatcher, inputs, body.questions, body.cache_salt, size, origin)) as reads:
            (decided,) = [each async for each in reads]
    except Refusal as refusal:
        raise _with_param(explain(refusal)) from None
    reply = await off_the_loop(size, lambda: decision_reply(decided.decision, backend.settings.served_model_name))
    return Response(await large_json(reply), media_type="application/json")


def _with_param(error: ApiError) -> ApiError:
    """The engine names a question that it refuses. It knows the input as a chat, whose messages are not its items."""
    if error.status != 400:
        return error
    if question := _QUESTION.match(str(error)):
        return ApiError(str(error), param=question[0], code=error.code)
    param = "questions" if "max_num_queued_seqs" in str(error) else "input"
    return ApiError(_MESSAGE.sub("a message of input", str(error)), param=param, code=error.code)

"""Turns a body into the engine's requests."""

import hashlib
from dataclasses import replace

from hybridlm import SamplingParams
from hybridlm.request import Request
from hybridlm.request_factory import RequestFactory
from serving.batch.body import Body, Chat


def build_requests(factory: RequestFactory, body: Body, custom_id: str, seed: int) -> list[Request]:
    if isinstance(body, Chat):
        params = _seeded(body.params, seed, custom_id, 0)
        return [factory.from_chat(body.messages, params, custom_id, tools=body.tools or None, **body.options)]
    return [
        factory.from_prompt(prompt, _seeded(body.params, seed, custom_id, index), custom_id)
        for index, prompt in enumerate(body.prompts)
    ]


def _seeded(params: SamplingParams, seed: int, custom_id: str, index: int) -> SamplingParams:
    """The engine would seed requests in their order of arrival, which a resume changes."""
    if params.seed is not None:
        return params
    digest = hashlib.sha256(f"{seed} {index} {custom_id}".encode()).digest()
    return replace(params, seed=int.from_bytes(digest[:8]))

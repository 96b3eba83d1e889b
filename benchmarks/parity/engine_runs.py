"""Runs a case through the engine's public interface: cold, and again from a cached prefix."""

from typing import Any, NamedTuple

from benchmarks.parity.cases import Case
from hybridlm import LLM, RequestOutput, SamplingParams

_NEW_TOKENS = 8
_ALTERNATIVES = 5
_TOKENS_AFTER_HIT = 20
"""Fewer than follow the image in its case, so that the hit holds the whole image."""


class Run(NamedTuple):
    token_ids: list[int]
    """The prompt and then the answer."""
    places: list[tuple[int, int]]
    """Each is a position, and a token that could stand there."""
    logprobs: list[float]
    """One for each place."""
    cached_tokens: int
    expected_cached_tokens: int


class Observation(NamedTuple):
    case: Case
    prompt_ids: list[int]
    runs: dict[str, Run]


def observe(llm: LLM, case: Case, *, max_logprobs: int, caching: bool) -> Observation:
    def params(start: int) -> SamplingParams:
        count = min(_ALTERNATIVES, max_logprobs)
        return SamplingParams(
            temperature=0,
            max_tokens=_NEW_TOKENS,
            ignore_eos=True,
            logprobs=count,
            prompt_logprobs=count,
            prompt_logprob_start=start,
        )

    llm.reset_prefix_cache()
    cold = _ask(llm, case, params(0))
    ids, runs = cold.prompt_token_ids, {"cold": _as_run(cold, 0)}
    if caching:
        llm.reset_prefix_cache()
        shared = len(ids) - min(_TOKENS_AFTER_HIT, len(ids) // 2)
        # The earlier prompt goes on differently, so a state that was saved too late would show.
        other_ending = [int(ids[shared] == 0)] * 3
        earlier = {"prompt_token_ids": ids[:shared] + other_ending, "checkpoint_positions": [shared]}
        llm.generate(earlier | _media(case), SamplingParams(max_tokens=1), use_tqdm=False)
        # A token's log-probability comes from the token before it, which must be computed.
        runs["from a hit"] = _as_run(_ask(llm, case, params(shared + 1)), shared)
    return Observation(case, ids, runs)


def _ask(llm: LLM, case: Case, params: SamplingParams) -> RequestOutput:
    prompt: Any = case.prompt
    if isinstance(prompt, str):
        return llm.generate({"prompt": prompt} | _media(case), params, use_tqdm=False)[0]
    if isinstance(prompt[0], int):
        return llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)[0]
    if case.image:
        (message,) = prompt
        parts = [part | {"image": case.image} if part["type"] == "image" else part for part in message["content"]]
        prompt = [message | {"content": parts}]
    return llm.chat(prompt, params, use_tqdm=False)[0]


def _media(case: Case) -> dict[str, Any]:
    return {"multi_modal_data": {"image": case.image}} if case.image else {}


def _as_run(result: RequestOutput, expected_cached_tokens: int) -> Run:
    (answer,) = result.outputs
    assert result.prompt_logprobs is not None and answer.logprobs is not None
    logprobs = {
        (position, token): value.logprob
        for position, entry in enumerate([*result.prompt_logprobs, *answer.logprobs])
        for token, value in (entry or {}).items()
    }
    token_ids = result.prompt_token_ids + answer.token_ids
    return Run(token_ids, list(logprobs), list(logprobs.values()), result.num_cached_tokens, expected_cached_tokens)

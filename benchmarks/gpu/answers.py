"""Whether engines give the right answers: the Pallas kernels against XLA, and decode against prefill."""

from collections.abc import Iterator, Sequence

from benchmarks.common import random_tokens
from benchmarks.gpu.agreement import Disagreement
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.engines import Engines
from benchmarks.gpu.rows import Row
from hybridlm import LLM, Logprob, RequestOutput, SamplingParams
from hybridlm.inputs import Prompt
from hybridlm.inputs.images import ImageSettings

TOLERANCE = 0.25
"""Of a log-probability in bfloat16."""


def measure(bench: Bench, engines: Engines) -> Iterator[Row]:
    shared, _, own = bench.fan_out
    lists = [*(random_tokens(shared) + random_tokens(own + seed, seed) for seed in (1, 2)), random_tokens(1, 3)]
    prompts: list[Prompt] = [{"prompt_token_ids": ids} for ids in lists]
    difference = largest_difference(
        "The Pallas kernels and XLA", *(answer(llm, prompts) for llm in (engines.short, engines.short_xla))
    )
    note = "two prompts on one prefix and one of a single token, through the model's first layers"
    yield difference_row(f"Pallas against XLA, {engines.shape}", difference, note, {})


def answer(llm: LLM, prompts: Sequence[Prompt], tokens: int = 4) -> list[RequestOutput]:
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=20)
    return llm.generate(prompts, params, use_tqdm=False)


def difference_row(name: str, difference: float, note: str, details: dict[str, float]) -> Row:
    return Row(f"{name}, log-probabilities apart", difference, "", TOLERANCE, None, note, details, lower_is_better=True)


def largest_difference(what: str, first: list[RequestOutput], second: list[RequestOutput]) -> float:
    """Of two results of `answer`, up to the first token that differs. Raises Disagreement beyond the tolerance.

    Any two random models give their best tokens about the same value, so values are compared token by token.
    """
    differences = []
    for one, other in zip(first, second, strict=True):
        (left,), (right,) = one.outputs, other.outputs
        if "error" in (left.finish_reason, right.finish_reason):
            raise Disagreement(f"{what} cannot be compared, as a request ended with an error.")
        for step, (ours, theirs) in enumerate(zip(left.logprobs or [], right.logprobs or [], strict=True)):
            chosen = {left.token_ids[step], right.token_ids[step]}
            if not chosen <= (common := ours.keys() & theirs.keys()):
                raise Disagreement(f"{what} disagree: the best token of one is not among the other's likeliest.")
            differences += [abs(ours[token].logprob - theirs[token].logprob) for token in common]
            if len(chosen) > 1:
                break
    if beyond := [difference for difference in differences if not difference < TOLERANCE]:
        raise Disagreement(f"{what} differ by {max(beyond):.3g} in a log-probability, and {TOLERANCE} is allowed.")
    return max(differences)


def require_greedy(llm: LLM, result: RequestOutput) -> None:
    """The last token that a row decoded must be the best, or nearly, after a cold prefill of all before it."""
    *before, last = result.prompt_token_ids + result.outputs[0].token_ids
    if isinstance(images := llm.model_info.images, ImageSettings):
        for placeholder in (images.token_id, images.video_token_id):
            if placeholder in before:  # random weights may draw one, and a prompt of text cannot hold it
                before, last = before[: before.index(placeholder)], placeholder
    llm.reset_prefix_cache()
    (prefilled,) = answer(llm, [{"prompt_token_ids": before}], 1)
    entries: list[dict[int, Logprob]] = prefilled.outputs[0].logprobs or [{}]
    values = {token: each.logprob for token, each in entries[0].items()}
    if last not in values or not max(values.values()) - values[last] < TOLERANCE:
        raise Disagreement(f"Decode and prefill disagree on the token after {len(before)} others.")

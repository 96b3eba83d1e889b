"""Holds the engine's figures against transformers', and words the table and the verdict."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from benchmarks.parity.engine_runs import Observation, Run
from benchmarks.parity.reference import Reference

LOGPROB_LIMIT = 1e-3
STAGE_LIMIT = 1e-4
"""Of a stage's error over the size of its output. Both limits are float32's."""
NARROW_FACTOR = 2
"""In bfloat16, our error may be this many times transformers' own."""
NARROW_QUANTILE = 0.75
"""Of the log-probabilities' errors. The largest is chance in bfloat16, where rounding can pick another expert."""
IDS, STAGES = "prompt ids", "each layer alone"


class Finding(NamedTuple):
    case: str
    check: str
    result: Literal["agrees", "DIFFERS", "left out"]
    note: str = ""
    tokens: int | None = None
    cached: int | None = None
    error: float | None = None
    limit: float | None = None


def compare_case(observation: Observation, reference: Reference, dtype: str) -> Iterator[Finding]:
    name = observation.case.name
    if f"ids/{name}" in reference:
        yield _compare_ids(name, observation.prompt_ids, reference)
    quantile = 1 if dtype == "float32" else NARROW_QUANTILE
    # transformers' own error is taken over all of a case's runs, as a hit alone has few values.
    own_errors = [
        error
        for run in observation.runs
        if f"float32/{name}/{run}" in reference
        for error in np.abs(reference[f"{dtype}/{name}/{run}"] - reference[f"float32/{name}/{run}"])
    ]
    limit = max(LOGPROB_LIMIT, NARROW_FACTOR * float(np.quantile(own_errors or [0], quantile)))
    for run_name, run in observation.runs.items():
        exact = reference.get(f"float32/{name}/{run_name}")
        yield _compare_run(name, f"log-probabilities, {run_name}", run, exact, quantile, limit)


def compare_stages(
    case: str, names: list[str], outputs: list[np.ndarray], reference: Reference, dtype: str
) -> tuple[Finding, str | None]:
    """Also the name of the first stage that differs. The finding has its figures, or those nearest to their limit."""
    exact, narrow = ([*reference[f"{each}/streams"], reference[f"{each}/logits"]] for each in ("float32", dtype))
    errors = np.array([_relative_error(*pair) for pair in zip(outputs, exact, strict=True)])
    own_errors = np.array([_relative_error(*pair) for pair in zip(narrow, exact, strict=True)])
    limits = np.maximum(STAGE_LIMIT, NARROW_FACTOR * own_errors)
    differing = np.flatnonzero(~(errors <= limits))  # NaN differs too
    shown = differing[0] if len(differing) else np.argmax(errors / limits)
    finding = Finding(case, STAGES, "agrees", "", len(exact[0]), None, float(errors[shown]), float(limits[shown]))
    if not len(differing):
        return finding, None
    note = f"{len(differing)} of {len(names)} stages, starting at {names[shown]}"
    return finding._replace(result="DIFFERS", note=note), names[shown]


def table(findings: list[Finding]) -> str:
    rows = [["Prompt", "Check", "Tokens", "Cached", "Error", "Limit", "Result"]]
    for case, check, result, note, tokens, cached, error, limit in findings:
        counts = ("" if count is None else str(count) for count in (tokens, cached))
        figures = ("" if figure is None else f"{figure:.1e}" for figure in (error, limit))
        rows.append([case, check, *counts, *figures, f"{result}: {note}" if note else result])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def verdict(findings: list[Finding], first_stage: str | None) -> str:
    failed = [finding for finding in findings if finding.result == "DIFFERS"]
    if not failed:
        return "PASS: the engine agrees with transformers."
    sentences = [f"FAIL: {len(failed)} of {sum(finding.result != 'left out' for finding in findings)} checks differ."]
    numeric = [finding for finding in failed if finding.check != IDS]
    if len(numeric) < len(failed):
        sentences.append("The prompt ids differ, so look at the tokenizer, the chat template or the image's size.")
    if first_stage:
        sentences.append(f"The first layer that differs is {first_stage}.")
    elif numeric:
        if all(finding.check.endswith("hit") for finding in numeric):
            suspect = "the prefix cache"
        elif all(finding.case == "image" for finding in numeric):
            suspect = "the image's pixels, the vision tower or the image's positions"
        else:
            suspect = "decode, later positions, or small errors that add up"
        sentences.append(f"No layer differs by itself on text, so look at {suspect}.")
    return " ".join(sentences)


def _compare_ids(case: str, ours: list[int], reference: Reference) -> Finding:
    written, auto = (reference[f"{key}/{case}"].tolist() for key in ("ids", "auto_ids"))
    if ours != written:
        same = next((index for index, (a, b) in enumerate(zip(ours, written, strict=False)) if a != b), None)
        at = min(len(ours), len(written)) if same is None else same
        note = f"from token {at}, ours are {ours[at : at + 4]} and theirs {written[at : at + 4]}"
        return Finding(case, IDS, "DIFFERS", note, len(ours))
    note = (
        "" if auto == written else f"with tokenizer.json; AutoTokenizer departs from it, and gives {len(auto)} tokens"
    )
    return Finding(case, IDS, "agrees", note, len(ours))


def _compare_run(case: str, check: str, run: Run, exact: np.ndarray | None, quantile: float, limit: float) -> Finding:
    if exact is None:
        return Finding(case, check, "DIFFERS", "the image has another number of tokens in transformers")
    errors = np.abs(np.array(run.logprobs) - exact)
    error, positions = float(np.quantile(errors, quantile)), {position for position, _ in run.places}
    finding = Finding(case, check, "agrees", "", len(positions), run.cached_tokens, error, limit)
    if run.cached_tokens != run.expected_cached_tokens:
        return finding._replace(result="DIFFERS", note=f"{run.expected_cached_tokens} tokens should be cached")
    if not error <= limit:
        position, _ = run.places[np.flatnonzero(~(errors <= limit))[0]]
        return finding._replace(result="DIFFERS", note=f"first at token {position}")
    return finding


def _relative_error(output: np.ndarray, exact: np.ndarray) -> float:
    """The mean over tokens. Each has its own scale, as a trained model's first token can be a thousand times larger."""
    sizes = np.maximum(np.linalg.norm(exact, axis=-1), np.finfo(np.float32).tiny)  # a padding token's may be 0
    return float(np.mean(np.linalg.norm(output - exact, axis=-1) / sizes))

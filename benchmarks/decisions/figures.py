"""Accuracy, calibration and the effect of the options' order."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from benchmarks.decisions.cases import Case

_BINS = 5

type Shares = dict[str | bool, float]
"""Each option's probability, in the order in which they were listed."""


class Result(NamedTuple):
    case: Case
    orders: list[Shares]
    """As given and reversed. A predicate has one order."""


def summarize(results: Sequence[Result]) -> dict[str, float]:
    """Of questions of one type. Each order counts as an answer."""
    answers = [(case, shares) for case, orders in results for shares in orders]
    right = [_likeliest(shares) == case.truth for case, shares in answers]
    figures = {"chance": fmean(1 / len(shares) for _, shares in answers), "accuracy": fmean(right)}
    if len(kinds := dict.fromkeys(case.kind for case, _ in answers)) > 1:
        for kind in kinds:
            figures[kind] = fmean(hit for hit, (case, _) in zip(right, answers, strict=True) if case.kind == kind)
    figures["ECE"] = _calibration_error([max(shares.values()) for _, shares in answers], right)
    figures["Brier"] = fmean(
        sum((share - (value == case.truth)) ** 2 for value, share in shares.items()) for case, shares in answers
    )
    if results[0].case.question.type == "predicate":
        figures["yes"] = fmean(_likeliest(shares) is True for _, shares in answers)
        true, false = ([shares[True] for case, shares in answers if case.truth is truth] for truth in (True, False))
        return figures | {"AUC": fmean((one > other) + (one == other) / 2 for one in true for other in false)}
    pairs = [orders for _, orders in results]
    figures["changed"] = fmean(_likeliest(one) != _likeliest(other) for one, other in pairs)
    figures["shift"] = fmean(sum(abs(one[value] - other[value]) for value in one) / 2 for one, other in pairs)
    figures["first"] = fmean(_likeliest(shares) == next(iter(shares)) for _, shares in answers)
    return figures


def _likeliest(shares: Shares) -> str | bool:
    return max(shares, key=shares.__getitem__)


def _calibration_error(confidences: Sequence[float], right: Sequence[bool]) -> float:
    """The gap between confidence and accuracy in equally wide bins of confidence, weighted by their answers."""
    gaps = defaultdict[int, float](float)
    for confidence, hit in zip(confidences, right, strict=True):
        gaps[min(int(confidence * _BINS), _BINS - 1)] += confidence - hit
    return sum(map(abs, gaps.values())) / len(right)

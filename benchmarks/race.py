"""Times engines in turns on one workload, and checks every answer that it times against ours."""

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from benchmarks import common
from benchmarks.common import Answer
from benchmarks.peers.peer import Contender, Group
from hybridlm import LLM


@dataclass
class Result:
    runs: list[float] = field(default_factory=list)
    """The seconds of each."""
    difference: float = 0
    """The most that a log-probability differed from ours."""

    @property
    def seconds(self) -> float:
        return statistics.median(self.runs)


class Referee:
    """`rounded` has the tolerance of each contender that keeps its weights or its keys narrower than we do."""

    def __init__(self, llm: LLM, tolerance: float, rounded: Mapping[str, float]) -> None:
        self._llm, self._tolerance, self._rounded = llm, tolerance, rounded
        self._scores: dict[tuple[tuple[int, ...], tuple[int, ...]], list[float]] = {}

    def race(
        self, contenders: Mapping[str, Contender], repeats: Mapping[str, int], groups: list[Group], new_tokens: int
    ) -> dict[str, Result]:
        """The first contender is ours. Each is checked and warmed before any is timed.

        A program's first run is slow even if it is compiled, so the warm-up is the whole workload. Contenders with
        fewer repeats than ours are slow anyway, and get two questions.
        """
        ours, *others = contenders
        expected = contenders[ours](groups, new_tokens)
        results = {name: Result() for name in contenders}

        def run(name: str, workload: list[Group]) -> float:
            start = time.perf_counter()
            answers = contenders[name](workload, new_tokens)
            elapsed = time.perf_counter() - start
            wanted, tolerance = expected[: sum(len(group.questions) for group in workload)], self._tolerance
            if name in self._rounded:
                wanted = self._rescore(workload, answers, new_tokens)
                tolerance = max(tolerance, self._rounded[name])
            difference = common.check_answers(wanted, answers, tolerance, f'"{ours}" and "{name}"')
            results[name].difference = max(results[name].difference, difference)
            return elapsed

        for name in others:
            run(name, groups if repeats[name] >= repeats[ours] else [Group(groups[0].listing, groups[0].questions[:2])])
        for turn in range(max(repeats.values())):
            for name in contenders:
                if turn < repeats[name]:
                    results[name].runs.append(run(name, groups))
        return results

    def _rescore(self, groups: list[Group], answers: list[Answer], new_tokens: int) -> list[Answer]:
        """Those answers, with our log-probabilities of their tokens.

        Rounding soon leads a greedy run to other tokens than ours. And on random weights the best log-probability is
        much the same after any prompt, so comparing only that, loosely, would pass a wrong answer.
        """
        prompts = [(listing, question) for listing, questions in groups for question in questions]
        rescored = []
        for (listing, question), answer in zip(prompts, answers, strict=True):
            if len(answer) != new_tokens:
                raise SystemExit(f"An answer has {len(answer)} tokens, where {new_tokens} were asked for.")
            tokens = [token for token, _ in answer]
            if (key := (tuple(listing + question), tuple(tokens))) not in self._scores:
                prompt = {"prompt_token_ids": listing + question, "checkpoint_positions": [len(listing)]}
                self._scores[key] = self._llm.score(prompt, [tokens])[0].token_logprobs
            rescored.append(list(zip(tokens, self._scores[key], strict=True)))
        return rescored

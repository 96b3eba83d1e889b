"""Rows that decode on one long prefix, against the same rows on the same pages when each reads them for itself."""

from collections.abc import Iterator
from unittest.mock import patch

import numpy as np

from benchmarks.common import TOKEN_IDS, random_tokens
from benchmarks.gpu import inputs, operations
from benchmarks.gpu.agreement import require_close
from benchmarks.gpu.answers import require_greedy
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.decoding import Decoded, answer_tokens, few_programs, time_decode
from benchmarks.gpu.engines import Engines
from benchmarks.gpu.operations import Variant
from benchmarks.gpu.rows import Row
from benchmarks.gpu.workload import Workload, checked_seconds
from hybridlm.inputs import Prompt
from hybridlm.scheduler.plan import Group, Plan


def measure_steps(bench: Bench, engines: Engines) -> Iterator[Row]:
    (rows, shared, own), llm = bench.shared_prefix, engines.plain
    prefix, tails = random_tokens(shared), np.random.default_rng(1).integers(*TOKEN_IDS, (rows, own))
    tails[:, 0] = TOKEN_IDS[0] + np.arange(rows)  # they part at once
    prompts: list[Prompt] = [{"prompt_token_ids": prefix + tail} for tail in tails.tolist()]
    grouper, max_tokens = llm._core.scheduler.grouper, answer_tokens(bench, engines.step_tokens, rows, own)
    find_groups, saved_reads = grouper.groups, [0]

    def run(*, grouped: bool) -> Decoded:
        def groups(plan: Plan) -> list[Group]:
            found = find_groups(plan)
            if len(plan.decodes) == rows:
                saved_reads[0] = sum((len(group.queries) - 1) * (group.stop - group.first) for group in found)
            return found if grouped else []

        # The engine has no option for this. Both runs use the same programs.
        with patch.object(grouper, "groups", groups):
            decoded = time_decode(bench, llm, prompts, max_tokens, temperature=0)
        if saved_reads[0] != (rows - 1) * shared:
            raise RuntimeError(f"The {rows} rows did not all share the pages of their {shared} tokens.")
        require_greedy(llm, decoded.results[-1])
        return decoded

    with few_programs(llm, rows):
        together, apart = (1000 * run(grouped=grouped).seconds for grouped in (True, False))
    yield _row(f"{rows} rows on {shared} shared tokens, {engines.shape}, whole steps", together, apart, must_reach=3)


def measure_attention(bench: Bench) -> Iterator[Row]:
    rows, shared, own = bench.shared_prefix
    grouped, variant = inputs.attention_shared(bench, rows, shared, own), Variant(bench.backend)
    ungrouped = Workload(operations.attend_decode, grouped.dtype, (), [each[:-1] for each in grouped.operand_sets])
    require_close("Attention with groups and without", grouped.expected, ungrouped.expected, grouped.dtype)
    together, apart = (1000 * seconds for seconds in checked_seconds(bench, variant, grouped, ungrouped))
    yield _row(f"{rows} rows on {shared} shared tokens, one layer's attention", together, apart, must_reach=None)


def _row(name: str, together: float, apart: float, must_reach: float | None) -> Row:
    note = f"{together:.3f} ms against {apart:.3f} ms for the same pages ungrouped"
    return Row(name, apart / together, "x", must_reach, None, note, {"grouped_ms": together, "ungrouped_ms": apart})

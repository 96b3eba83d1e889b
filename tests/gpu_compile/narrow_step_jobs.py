"""Compiles the programs of an engine with narrow weights."""

from benchmarks.compiled.fit import compile_one, measure_fit
from benchmarks.compiled.planned import plan
from hybridlm.runner.definition import ProgramId
from hybridlm.runner.sizing import widening_bytes, workspace_bytes


def compile_programs(gpu, shape, weights, options, programs):
    """Each (kind, size), with one layer of each kind, and the temporaries that the sizing allows it."""
    planned = plan(gpu, shape, weights, each_kind=1, **options)
    config, limits, devices = planned.model.config, planned.programs.limits, planned.programs.group.size
    widening = widening_bytes([planned.model, planned.draft], devices)
    step = workspace_bytes(config, limits.max_num_batched_tokens, 0, devices)
    reports = [compile_one(planned, ProgramId(*program))._asdict() for program in programs]
    for report in reports:
        is_pass = report["kind"] in ("prefill", "decode", "verify")
        report["allowed_bytes"] = widening + (step if is_pass else workspace_bytes(config, 0, limits.max_num_seqs))
    return reports


def fit(gpu, shape, weights):
    found = measure_fit(plan(gpu, shape, weights))
    return found._asdict() | {"peak_bytes": found.peak_bytes, "programs": [each._asdict() for each in found.programs]}

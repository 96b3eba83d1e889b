"""Checks a model against transformers: prompt ids, log-probabilities cold and from a cache hit, and each layer.

The exit status is 0 if all agree, 1 if any differs, and 2 if the comparison could not be made.
"""

import gc
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from benchmarks import common
from benchmarks.parity import stages
from benchmarks.parity.cases import PLAIN_TEXT, choose_cases
from benchmarks.parity.engine_runs import Observation, observe
from benchmarks.parity.findings import Finding, compare_case, compare_stages, table, verdict
from benchmarks.parity.reference import ask_transformers, require_torch
from hybridlm import LLM
from hybridlm.loading.model_files import ModelFiles
from hybridlm.loading.vision import Vision, find_vision
from hybridlm.options import Options
from hybridlm.runner.device import find_device
from serving.cli.flags import add_engine_flags, engine_options


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(prog="python -m benchmarks.parity", description=__doc__)
    parser.add_argument("model", help="a hub id, a folder or demo")
    parser.add_argument("--transformers", metavar="PYTHON", help="the Python that has torch; default: this one")
    parser.add_argument("--text", metavar="FILE", help="use this file's text as the first prompt")
    parser.add_argument("--json", type=Path, help="also write the findings to this file")
    add_engine_flags(parser)
    parser.set_defaults(enforce_eager=True)  # a few prompts need few of the programs
    arguments = parser.parse_args(argv)
    try:
        return _compare(arguments)
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def _compare(arguments: Namespace) -> int:
    python = arguments.transformers or sys.executable
    require_torch(python)
    options = Options.from_keywords(engine_options(arguments))
    files = ModelFiles(options.model, options.revision, options.download_dir, options.hf_overrides)
    if options.load_format in ("dummy", "orbax") or files.is_converted:
        raise ValueError("transformers must load the same weights. Give the model in its original safetensors files.")
    dtype = find_device(None, options.tensor_parallel_size).dtype(options.dtype)

    # The engine, transformers and the stages each load the weights, one after another, so that only one copy is held.
    observations, left_out = _run_engine(arguments, options, files, dtype)
    gc.collect()
    stage_case, stage_ids = observations[0].case.name, observations[0].prompt_ids[: stages.MAX_TOKENS]
    _progress("transformers")
    reference = ask_transformers(python, files, options, dtype, observations, stage_ids)
    _progress("each layer alone")
    outputs = stages.run_stages(files, options, stage_ids, reference["float32/streams"])

    findings = [finding for each in observations for finding in compare_case(each, reference, dtype)]
    by_stage, first_stage = compare_stages(stage_case, stages.stage_names(files.config), outputs, reference, dtype)
    findings += [by_stage, *left_out]
    conclusion = verdict(findings, first_stage)
    print(f"{arguments.model} in {dtype} on {common.hardware()}, against {reference['versions']}\n")
    print(f"{table(findings)}\n\n{conclusion}")
    figures = {"findings": [each._asdict() for each in findings], "first_layer": first_stage, "verdict": conclusion}
    common.write_report(arguments, figures, {"reference": str(reference["versions"])})
    return int(any(finding.result == "DIFFERS" for finding in findings))


def _run_engine(
    arguments: Namespace, options: Options, files: ModelFiles, dtype: str
) -> tuple[list[Observation], list[Finding]]:
    """Also says which checks this model or these options leave out."""
    text = Path(arguments.text).read_text(encoding="utf-8") if arguments.text else PLAIN_TEXT
    vision = find_vision(files, options, dtype)
    image_token_id = vision.settings.token_id if isinstance(vision, Vision) else None
    llm = LLM(**engine_options(arguments))
    try:
        tokenizer = llm.get_tokenizer()
    except ValueError:
        if arguments.text:
            raise
        tokenizer = None
    cases, reasons = choose_cases(tokenizer, files.config.vocab_size, image_token_id, text)
    left_out = [Finding(case, "all", "left out", reason) for case, reason in reasons.items()]
    if not options.enable_prefix_caching:
        left_out.append(Finding("all", "log-probabilities, from a hit", "left out", "prefix caching is off"))
    observations = []
    for case in cases:
        _progress(f"the engine on {case.name!r}")
        observations.append(
            observe(llm, case, max_logprobs=options.max_logprobs, caching=options.enable_prefix_caching)
        )
    return observations, left_out


def _progress(what: str) -> None:
    print(f"Running {what}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())

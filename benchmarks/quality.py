"""Measures what narrow weights, keys and values cost in perplexity, and what they save in memory.

The text is the start of the Python Language Reference's chapters on the data and execution models, which the Python
Software Foundation wrote and which ships with Python. Attention reads every key and value from the pages, also in a
prompt's first step, so scoring a prompt shows their rounding.
"""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks.common import hardware, write_report
from hybridlm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS: dict[str, dict[str, Any]] = {
    "int8": {"quantization": "int8"},
    "fp8": {"quantization": "fp8"},
    "fp8-kv": {"kv_cache_dtype": "fp8"},
    "int8+fp8-kv": {"quantization": "int8", "kv_cache_dtype": "fp8"},
}


class Measurement(NamedTuple):
    perplexity: float
    weight_bytes: int


def main(argv: Sequence[str] | None = None) -> dict[str, dict[str, float]]:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a wide model")
    parser.add_argument("--settings", nargs="*", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--quantized", nargs="+", default=[], metavar="MODEL", help="quantized copies of the model")
    parser.add_argument("--text", help="a UTF-8 file to score in place of the Python Language Reference")
    parser.add_argument("--windows", type=int, default=4, help="pieces of the text, each scored without the others")
    parser.add_argument("--window-tokens", type=int, default=512)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args(argv)
    if arguments.windows < 1 or arguments.window_tokens < 2:
        parser.error("It takes at least one window of two tokens.")
    text = Path(arguments.text).read_text(encoding="utf-8") if arguments.text else language_reference()
    cases: dict[str, dict[str, Any]] = {"float32": {}}
    cases |= {name: SETTINGS[name] for name in arguments.settings}
    cases |= {model: {"model": model} for model in arguments.quantized}

    print(f"{arguments.model}, {arguments.windows} windows of {arguments.window_tokens} tokens, {hardware()}")
    width = max(map(len, cases))
    print(f"{'':{width}}  perplexity     rise  weight bytes over float32's")
    measured, figures = {}, {}
    for name, options in cases.items():
        measured[name] = own = measure(text, arguments, {"model": arguments.model} | options)
        rise = own.perplexity / measured["float32"].perplexity - 1
        share = own.weight_bytes / measured["float32"].weight_bytes
        figures[name] = own._asdict() | {"rise": rise, "share_of_bytes": share}
        print(f"{name:{width}}  {own.perplexity:10.3f}  {rise:+7.2%}  {share:.3f}", flush=True)
    write_report(arguments, figures)
    return figures


def language_reference() -> str:
    """With each paragraph on one line, as a model sees most prose."""
    paragraphs = "\n\n".join(topics[name] for name in ("objects", "execmodel", "types")).split("\n\n")
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs if paragraph.strip())


def measure(text: str, arguments: Namespace, options: dict[str, Any]) -> Measurement:
    length, needed = arguments.window_tokens, arguments.windows * arguments.window_tokens
    limits = {"max_model_len": length + 1, "max_num_batched_tokens": length, "kv_cache_tokens": 2 * length}
    llm = LLM(**options, **limits, dtype="float32", max_num_seqs=1, enable_prefix_caching=False, enforce_eager=True)
    tokens = llm.get_tokenizer().encode(text, add_special_tokens=False, verbose=False)
    if len(tokens) < needed:
        raise SystemExit(f"The text has {len(tokens)} tokens, and the windows need {needed}.")
    prompts = [{"prompt_token_ids": tokens[start : start + length]} for start in range(0, needed, length)]
    logprobs = [
        entry[token].logprob
        for result in llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
        for token, entry in zip(result.prompt_token_ids, result.prompt_logprobs or [], strict=True)
        if entry is not None
    ]
    return Measurement(math.exp(-fmean(logprobs)), llm.stats().weight_bytes)


if __name__ == "__main__":
    main()

"""Twenty questions on one listing, with sharing and without."""

import json
import time
from collections.abc import Sequence
from typing import NamedTuple

from hybridlm import LLM, RequestOutput, SamplingParams
from hybridlm.engine import DEMO_FOLDER, Prompt


class Measurement(NamedTuple):
    results: list[RequestOutput]
    prefill_tokens: int
    seconds: float


def measure_cold(llm: LLM, prompts: Sequence[Prompt], params: SamplingParams) -> Measurement:
    """One `generate` call that starts from an empty prefix cache."""
    llm.reset_prefix_cache()
    before, start = llm.stats().prefill_tokens, time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    return Measurement(results, llm.stats().prefill_tokens - before, time.perf_counter() - start)


def run_demo(llm: LLM) -> None:
    example = json.loads((DEMO_FOLDER / "example.json").read_text(encoding="utf-8"))
    print("The embedded model is a small one, for trying the engine. For real work use Qwen/Qwen3.5-0.8B.\n")
    print(example["listing"], flush=True)

    shared = [example["listing"] + question for question in example["questions"]]
    apart = [{"prompt": prompt, "cache_salt": str(index)} for index, prompt in enumerate(shared)]
    params = SamplingParams(temperature=0, max_tokens=16)
    runs = {}
    for name, prompts in (("with sharing", shared), ("without sharing", apart)):
        measure_cold(llm, prompts, params)  # compiles what this run needs
        runs[name] = measure_cold(llm, prompts, params)

    for question, result in zip(example["questions"], runs["with sharing"].results, strict=True):
        asked = question.removeprefix("Question:").removesuffix("Answer:").strip()
        print(f"{asked:<48}{result.outputs[0].text.strip()}")
    print(f"\n{'':<18}{'prompt tokens computed':>22}{'seconds':>10}")
    for name, run in runs.items():
        print(f"{name:<18}{run.prefill_tokens:>22}{run.seconds:>10.3f}")

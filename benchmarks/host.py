"""The host's work in a decode step: the processor time of the thread that drives the engine.

It plans, packs and starts a step, takes in the one before, and turns its tokens into text. Waiting does not count.
On a CPU the forward pass runs on the same cores and drives the host's data out of their caches, which a GPU's does not.
So the steps are timed again with a forward pass that takes the same arrays and computes nothing.
"""

import time
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import common
from benchmarks.timing import in_turns
from hybridlm import LLM, RequestOutput, SamplingParams
from hybridlm.inputs import Prompt
from hybridlm.runner.definition import ProgramId

type Door = Callable[[LLM, list[Prompt], SamplingParams], list[RequestOutput]]


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--steps", type=int, default=64)
    common.add_common_flags(parser)
    parser.set_defaults(model="thin", repeats=3)
    arguments = parser.parse_args(argv)
    count, steps = arguments.requests, arguments.steps
    sizes = {"max_num_seqs": count, "max_num_batched_tokens": 2 * count, "kv_cache_tokens": count * (steps + 32)}
    llm = common.open_engine(arguments, **sizes, enforce_eager=True)
    prompts: list[Prompt] = [{"prompt_token_ids": [20 + index % 200, 20 + index // 200]} for index in range(count)]
    doors: dict[str, Door] = {"generate": _generate, "engine.step": _step_by_step}
    first, second = (door(llm, prompts, common.greedy(4)) for door in doors.values())
    common.check_agreement(first, second, arguments)

    def per_step(door: Door) -> float:
        """Two lengths, so that admission and prefill cancel."""
        spent = []
        for new_tokens in (2, 2 + steps):
            llm.reset_prefix_cache()
            start = time.thread_time()
            door(llm, prompts, SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True))
            spent.append(time.thread_time() - start)
        return 1000 * (spent[1] - spent[0]) / steps

    runs = {name: partial(per_step, door) for name, door in doors.items()}
    real = in_turns(runs, arguments.repeats)
    _empty_the_forward_pass(llm, count)
    emptied = in_turns(runs, 3 * arguments.repeats)
    print(f"{arguments.model} on {common.hardware()}, {count} requests, medians, ms a step")
    print(f"{'through':<14}{'real pass':>11}{'empty pass':>12}")
    for name in doors:
        print(f"{name:<14}{real[name]:>11.2f}{emptied[name]:>12.2f}")
    common.write_report(arguments, {name: {"real_ms": real[name], "empty_ms": emptied[name]} for name in doors})


def _empty_the_forward_pass(llm: LLM, rows: int) -> None:
    """What it hands the sampler still differs from row to row and step to step, and so do the tokens."""
    programs, decode = llm._loop.runner.programs, ProgramId("decode", rows)
    function, arguments, donated = programs.define(decode)
    _, residual = jax.eval_shape(function, *arguments)

    def empty(memory: Any, _weights: Any, last_tokens: jax.Array, *_: Any) -> tuple[Any, jax.Array]:
        return memory, jnp.sin((last_tokens + jnp.arange(rows))[:, None] * jnp.arange(residual.shape[1]))

    shardings = programs[decode].output_shardings
    stand_in = jax.jit(empty, donate_argnums=donated, keep_unused=True, out_shardings=shardings)
    programs._compiled[decode] = stand_in.lower(*arguments).compile()


def _generate(llm: LLM, prompts: list[Prompt], params: SamplingParams) -> list[RequestOutput]:
    return llm.generate(prompts, params, use_tqdm=False)


def _step_by_step(llm: LLM, prompts: list[Prompt], params: SamplingParams) -> list[RequestOutput]:
    for index, prompt in enumerate(prompts):
        llm.engine.add_request(str(index), prompt, params)
    outputs: list[RequestOutput] = []
    while llm.engine.has_unfinished_requests():
        outputs = llm.engine.step()
    return sorted(outputs, key=lambda output: int(output.request_id))


if __name__ == "__main__":
    main()

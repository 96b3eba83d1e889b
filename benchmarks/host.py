"""The host's work in a decode step: the processor time of the thread that drives the engine.

It plans, packs and starts a step, and takes in the one before. Waiting does not count. That work overlaps the device's,
so it limits the rate of steps only when the device keeps up. The steps are therefore timed twice: as they are, and with
programs that take the same arrays and compute next to nothing. In the first, the thread sleeps for most of each step,
and wakes to find its data driven out of the processor's caches.
"""

import asyncio
import time
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import common
from benchmarks.timing import in_turns
from hybridlm import LLM, AsyncLLM, RequestOutput, SamplingParams
from hybridlm.inputs import Prompt
from hybridlm.runner.definition import ProgramId
from hybridlm.runner.sampler import SamplerState

type Caller = Callable[[LLM, list[Prompt], SamplingParams], tuple[list[RequestOutput], float]]
"""Returns the outputs, and the processor seconds of the thread that took the steps."""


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
    callers: dict[str, Caller] = {"generate": _generate, "AsyncLLM": _from_tasks, "engine.step": _step_by_step}
    first, *others = (caller(llm, prompts, common.greedy(4))[0] for caller in callers.values())
    for other in others:
        common.check_agreement(first, other, arguments)

    def per_step(caller: Caller) -> float:
        """Two lengths, so that admission and prefill cancel."""
        spent = []
        for new_tokens in (2, 2 + steps):
            llm.reset_prefix_cache()
            spent.append(caller(llm, prompts, SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True))[1])
        return 1000 * (spent[1] - spent[0]) / steps

    runs = {name: partial(per_step, caller) for name, caller in callers.items()}
    real = in_turns(runs, arguments.repeats)
    _idle_the_device(llm, count)
    idle = in_turns(runs, 10 * arguments.repeats)
    print(f"{arguments.model} on {common.hardware()}, {count} requests, medians, ms a step")
    print(f"{'through':<14}{'real steps':>11}{'idle device':>13}")
    for name in callers:
        print(f"{name:<14}{real[name]:>11.2f}{idle[name]:>13.2f}")
    common.write_report(arguments, {name: {"real_ms": real[name], "idle_ms": idle[name]} for name in callers})


def _idle_the_device(llm: LLM, rows: int) -> None:
    """The tokens still differ from row to row and from step to step."""
    programs, compiler = llm._core.runner.programs, llm._core.runner.compiler
    wire = programs.samples_wire(rows)

    def forward(memory: Any, _weights: Any, last_tokens: jax.Array, *_: Any) -> tuple[Any, jax.Array]:
        return memory, jnp.zeros((len(last_tokens), memory.residual.shape[1]))

    def sample(state: SamplerState, *_: Any) -> tuple[jax.Array, SamplerState]:
        tokens = (31 * state.last_tokens + jnp.arange(rows)) % state.biases.shape[1]
        samples = wire.unpack(jnp.zeros_like(wire.words))._replace(tokens=tokens, finite=jnp.ones(rows, bool))
        return wire.pack(samples), state._replace(last_tokens=tokens)

    # Prefill too: its seconds would cancel only on average, and leave their scatter in a difference of milliseconds.
    stand_ins: dict[ProgramId, Callable[..., Any]] = {ProgramId("sample", rows): sample}
    stand_ins |= {program: forward for program in compiler._compiled if program.kind in ("prefill", "decode")}
    for program, stand_in in stand_ins.items():
        _, arguments, donated = programs.define(program)
        options = {"donate_argnums": donated, "out_shardings": compiler[program].output_shardings}
        compiler._compiled[program] = jax.jit(stand_in, keep_unused=True, **options).lower(*arguments).compile()


def _generate(llm: LLM, prompts: list[Prompt], params: SamplingParams) -> tuple[list[RequestOutput], float]:
    start = time.thread_time()
    return llm.generate(prompts, params, use_tqdm=False), time.thread_time() - start


def _from_tasks(llm: LLM, prompts: list[Prompt], params: SamplingParams) -> tuple[list[RequestOutput], float]:
    """A task for each prompt reads every output, so the engine's thread wakes the event loop after each step."""
    threaded = AsyncLLM.around(llm._core)

    async def read(prompt: Prompt) -> RequestOutput:
        async for output in threaded.generate(prompt, params):
            last = output
        return last

    async def read_all() -> list[RequestOutput]:
        return await asyncio.gather(*map(read, prompts))

    outputs = asyncio.run(read_all())
    seconds = threaded.thread.between_steps(lambda _: time.thread_time()).result()
    threaded.shutdown()
    return outputs, seconds


def _step_by_step(llm: LLM, prompts: list[Prompt], params: SamplingParams) -> tuple[list[RequestOutput], float]:
    start = time.thread_time()
    for index, prompt in enumerate(prompts):
        llm.engine.add_request(str(index), prompt, params)
    outputs: list[RequestOutput] = []
    while llm.engine.has_unfinished_requests():
        outputs = llm.engine.step()
    return sorted(outputs, key=lambda output: int(output.request_id)), time.thread_time() - start


if __name__ == "__main__":
    main()

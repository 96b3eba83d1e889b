"""A cold prefill against XLA's own matrix rate, and decode at batch 1 against the memory's bandwidth, in one run."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp

from benchmarks import common
from benchmarks.timing import cold_prefill_seconds, decode_steps, in_turns, seconds
from benchmarks.work import decode_bytes, open_dense, prefill_operations
from hybridlm.inputs import Prompt
from hybridlm.loading.weights import parameters, size_in_bytes
from hybridlm.models.decoder import Decoder

_LAYOUTS = ("ti,oi->to", "ti,io->to")


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--decode-steps", type=int, default=16)
    parser.add_argument("--probe-size", type=int, default=2048, help="of a square product. 64 such matrices are read")
    common.add_common_flags(parser)
    parser.set_defaults(repeats=7)
    arguments = parser.parse_args(argv)
    llm, model = open_dense(arguments)
    if llm.stats().weight_bytes < size_in_bytes(model):
        parser.error("The peaks are those of wide weights, and this model's are narrow.")
    prompt = common.random_tokens(arguments.prompt_tokens)
    common.check_decode(llm, prompt[:-3], arguments)

    operations, step_bytes = prefill_operations(model, len(prompt)), decode_bytes(model)
    short: Prompt = {"prompt_token_ids": prompt[:2]}
    rates = {
        ("prefill", ""): lambda: operations / cold_prefill_seconds(llm, {"prompt_token_ids": prompt}),
        ("decode", ""): lambda: step_bytes / decode_steps(llm, [short], arguments.decode_steps)[1],
    }
    measured = in_turns(rates | _probes(model, arguments), arguments.repeats)
    print(f"{arguments.model} on {common.hardware()}, median of {arguments.repeats}")
    print(f"{'':<9}{'ms':>9}{'ours':>9}{'best probe':>12}{'':<9}{'share':>7}")
    figures = {}
    for kind, work, unit in (("prefill", operations, "GFLOP/s"), ("decode", step_bytes, "GB/s")):
        probes = {name: rate / 1e9 for (of, name), rate in measured.items() if of == kind and name}
        rate, peak, ms = measured[kind, ""] / 1e9, max(probes.values()), 1000 * work / measured[kind, ""]
        print(f"{kind:<9}{ms:>9.1f}{rate:>9.1f}{peak:>12.1f} {unit:<8}{rate / peak:>7.0%}")
        figures[kind] = {"ms": ms, "unit": unit, "rate": rate, "probes": probes, "share": rate / peak}
    common.write_report(arguments, figures)


def _probes(model: Decoder, arguments: Namespace) -> dict[tuple[str, str], Callable[[], float]]:
    """Each returns a rate. The best of them stands for the machine."""
    size, hidden, dtype = arguments.probe_size, model.config.hidden_size, model.dtype
    width = max(param.shape[0] for param in parameters(model.layers).values())
    probes = {}
    for layout in _LAYOUTS:
        product = jax.jit(partial(jnp.einsum, layout, precision="highest" if dtype == "float32" else None))
        for rows, inputs, outputs in ((size, size, size), (arguments.prompt_tokens, hidden, width)):
            shape = (outputs, inputs) if layout == _LAYOUTS[0] else (inputs, outputs)
            operands = jnp.ones((rows, inputs), dtype), jnp.ones(shape, dtype)
            name = f"{rows} x {inputs} x {outputs}, {layout}"
            probes["prefill", name] = _probe(2 * rows * inputs * outputs, product, *operands)
    # Together they are far larger than any cache.
    row, matrices = jnp.ones((1, size), dtype), [jnp.full((size, size), index, dtype) for index in range(64)]
    readers = {layout: partial(jnp.einsum, layout, row) for layout in _LAYOUTS} | {"sum": partial(jnp.sum, axis=1)}
    for name, read in readers.items():
        probes["decode", name] = _probe(size_in_bytes(matrices), jax.jit(partial(jax.tree.map, read)), matrices)
    return probes


def _probe(work: int, function: Callable[..., object], *operands: object) -> Callable[[], float]:
    def call() -> None:
        jax.block_until_ready([function(*operands) for _ in range(4)])

    call()
    return lambda: 4 * work / seconds(call)


if __name__ == "__main__":
    main()

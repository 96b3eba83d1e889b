"""Launches, bytes, tensor-core instructions, spills and copies in the engine's steps, as compiled for a GPU.

    python -m benchmarks.compiled
    python -m benchmarks.compiled --fit --model 35B-A3B --weights block-fp8

It needs no GPU and times nothing.
"""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.common import write_report
from benchmarks.compiled import absent_gpu
from benchmarks.compiled.fit import measure_fit
from benchmarks.compiled.kernel_bytes import Traffic, attention_traffic, recurrent_traffic, verification_traffic
from benchmarks.compiled.planned import plan
from benchmarks.compiled.steps import compile_program, cost, layer_costs, step_launches
from benchmarks.gpu.models import NARROW_WEIGHTS, SPARSE
from benchmarks.shapes import SHAPES
from hybridlm.layers.attention import AttentionConfig
from hybridlm.layers.recurrent import RecurrentConfig
from hybridlm.models.decoder import DecoderConfig
from hybridlm.runner.definition import ProgramId
from hybridlm.runner.programs import Programs
from pallas_kernels.paged_attention import pallas_spans
from pallas_kernels.tiles import AttentionDecodeTiles, choose


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=(*SHAPES, SPARSE), default="4B")
    parser.add_argument("--weights", choices=NARROW_WEIGHTS, help="default: bfloat16")
    parser.add_argument("--fit", action="store_true", help="compile the whole model, and report only its memory")
    parser.add_argument("--gpu", choices=absent_gpu.CARDS, default="h100")
    parser.add_argument("--context", type=int, default=1024, help="tokens in each decoding row, for attention's bytes")
    parser.add_argument("--launches", action="store_true", help="also list every launch")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    if arguments.context < 1:
        parser.error("--context must be at least 1")
    if fault := absent_gpu.toolchain_fault():
        raise SystemExit(fault)
    os.environ["PATH"] = absent_gpu.search_path()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)

    try:
        figures = {"ptxas": absent_gpu.ptxas_version()} | (_report_fit if arguments.fit else _report_steps)(arguments)
    except ValueError as refusal:  # the model is too large for the card
        raise SystemExit(str(refusal)) from None
    print(f"\nCompiled for {arguments.gpu} with jax {jax.__version__} and ptxas {figures['ptxas']}. Nothing was run.")
    write_report(arguments, figures)


def _report_steps(arguments: Namespace) -> dict[str, Any]:
    """Two layers of each kind, within the limits that the whole model gets on that GPU without images."""
    planned = plan(arguments.gpu, arguments.model, arguments.weights, each_kind=2, limit_mm_per_prompt={"image": 0})
    config, programs, limits = planned.model.config, planned.programs, planned.programs.limits
    decodes = [ProgramId("decode", rows) for rows in (limits.max_num_seqs, 1)]
    figures: dict[str, Any] = {"steps": []}
    for step in (ProgramId("prefill", limits.max_num_batched_tokens), *decodes):
        figures["steps"].append(_measure(arguments.gpu, config, programs, step, arguments.context))
        _print_step(figures["steps"][-1], with_launches=arguments.launches)
    figures["verification"] = _verification(config)
    print("\n## Verification of drafts that are all accepted, in one request's recurrent kernel")
    _print_table(
        ("Drafts", "Ring length", "Bytes per step", "Plain decode of one token", "Ratio"),
        (row.values() for row in figures["verification"]),
    )
    return figures


def _report_fit(arguments: Namespace) -> dict[str, Any]:
    fit = measure_fit(plan(arguments.gpu, arguments.model, arguments.weights))
    print(f"The default options allow {fit.sequences} sequences, and pages for {fit.cache_tokens:,} tokens.")
    sizes = {"Weights": fit.weight_bytes, "Pools and tables": fit.pool_bytes}
    sizes |= {f"Added by {each.kind} of {each.size}": each.added_bytes for each in fit.programs}
    sizes |= {"The tower's workspace": fit.tower_workspace_bytes, "All": fit.peak_bytes, "Usable": fit.usable_bytes}
    _print_table(("Memory", "GB"), ((name, f"{size / 1e9:.2f}") for name, size in sizes.items()))
    print(f"\nSpilled bytes: {sum(each.spill_bytes for each in fit.programs)}")
    print(f"Launches that widen a weight: {[name for each in fit.programs for name in each.widened] or 'none'}")
    return {
        "fit": fit._asdict() | {"programs": [each._asdict() for each in fit.programs], "peak_bytes": fit.peak_bytes}
    }


def _measure(gpu: str, config: DecoderConfig, programs: Programs, step: ProgramId, context: int) -> dict[str, Any]:
    compiled, kernels = compile_program(gpu, programs, step)
    launches = step_launches(compiled, programs, step)
    outside = [launch for launch in launches if not launch.layer]
    costs = layer_costs(launches) | {"once per step": cost(outside), "step of 4 blocks": cost(launches)}
    return {
        "kind": step.kind,
        "tokens": step.size,
        "layers": {name: {"launches": each.launches} | each._asdict() for name, each in costs.items()},
        "kernels": [kernel._asdict() for kernel in sorted(set(kernels))],
        "kernel_bytes": [each._asdict() for each in _traffic(gpu, config, step, context)],
        "copies": [shape for launch in launches for shape in launch.copies],
        "launches": [launch._asdict() for launch in launches],
    }


def _traffic(gpu: str, config: DecoderConfig, step: ProgramId, context: int) -> list[Traffic]:
    (recurrent,) = {mixer for mixer in config.mixers if isinstance(mixer, RecurrentConfig)}
    (attention,) = {mixer for mixer in config.mixers if isinstance(mixer, AttentionConfig)}
    # The mesh decides whose tiles are chosen.
    with jax.sharding.use_abstract_mesh(jax.sharding.Mesh(absent_gpu.absent_gpus(gpu, 1), "device").abstract_mesh):
        traffic = recurrent_traffic(recurrent, config.hidden_size, step.size, prefill=step.kind == "prefill")
        tiles = choose(AttentionDecodeTiles, "paged_attention_decode", jnp.dtype("bfloat16"))
    if step.kind == "prefill":
        return traffic + attention_traffic(attention, step.size, context=None)
    spans = _spans_in_use(tiles, attention, step.size, context)
    return traffic + attention_traffic(attention, step.size, context=context, spans=spans)


def _verification(config: DecoderConfig) -> list[dict[str, Any]]:
    (layer,) = {mixer for mixer in config.mixers if isinstance(mixer, RecurrentConfig)}
    sizes = layer.key_heads, layer.value_heads, layer.key_size, layer.value_size
    rows = []
    for drafts, ring_length in ((4, 16), (4, 32), (2, 16), (7, 16), (7, 32)):
        traffic = verification_traffic(sizes, drafts, ring_length)
        counts = {"moved": round(traffic.moved), "plain_decode": traffic.plain_decode, "ratio": round(traffic.ratio, 2)}
        rows.append({"drafts": drafts, "ring_length": ring_length} | counts)
    return rows


def _spans_in_use(tiles: AttentionDecodeTiles, attention: AttentionConfig, rows: int, context: int) -> int:
    """For rows that share nothing. The decode kernel has room for more spans, which it leaves unwritten."""
    target = -(-tiles.programs // attention.kv_heads)
    return int(pallas_spans.cut(jnp.zeros(rows, jnp.int32), jnp.full(rows, context), target)[1].sum())


def _print_step(step: dict[str, Any], *, with_launches: bool) -> None:
    tokens = step["tokens"]
    print(f"\n## {step['kind']}, {tokens} token{'s' * (tokens > 1)}")
    _print_table(
        ("Layer", "Launches", "Our kernels", "Products", "Others", "Others' bytes per token"),
        (
            (
                name,
                *(layer[key] for key in ("launches", "kernels", "products", "others")),
                layer["other_bytes"] // tokens,
            )
            for name, layer in step["layers"].items()
        ),
    )
    _print_table(("Kernel", "Registers", "Spilled bytes", "mma", "wgmma"), (row.values() for row in step["kernels"]))
    _print_table(
        ("Kernels", "Bytes per token", "Least", "Ratio"),
        (
            (" + ".join(names), moved // tokens, least // tokens, f"{moved / least:.2f}")
            for names, moved, least in (row.values() for row in step["kernel_bytes"])
        ),
    )
    if with_launches:
        _print_table(("Launch", "Kind", "Layer", "Bytes", "Copies"), (row.values() for row in step["launches"]))
    print(f"\nCopies of weights or pools: {step['copies'] or 'none'}")


def _print_table(header: tuple[str, ...], rows: Iterable[Iterable[Any]]) -> None:
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(f'{cell:,}' if isinstance(cell, int) else str(cell) for cell in row)} |")


if __name__ == "__main__":
    main()

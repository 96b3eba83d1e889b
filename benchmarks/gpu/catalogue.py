"""Every part of the check, the most telling first, with the stage whose process runs it."""

import platform
from argparse import Namespace
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import version

import jax

from benchmarks.common import hardware
from benchmarks.gpu import (
    answers,
    bandwidth,
    checkpoints,
    defaults,
    experts,
    host_tier,
    narrow,
    numeric_tests,
    replay,
    sampling,
    scan,
    shared_prefix,
    sharing,
    speculation,
    steps,
    tree,
    vision,
)
from benchmarks.gpu.bench import Bench, open_bench
from benchmarks.gpu.engines import Engines
from benchmarks.gpu.parts import FIRST_STAGE, Machine, Part, Stage
from benchmarks.gpu.rows import Row
from hybridlm.runner.device import enable_compilation_cache

# The stages beside the first. What one stage opens fits on a card of 80 GB together.
_WHOLE, _REPLAY, _SMALL = "whole model", "two whole models", "short models and kernels"
_SIZED, _EXPERTS, _TESTS = "default sizes", "default sizes with experts", "tests"
_NARROW = "narrow models"


def open_stage(arguments: Namespace, stage: str) -> Stage:
    bench = open_bench(toy=arguments.toy, for_default_engine=stage in (FIRST_STAGE, _SIZED, _EXPERTS))
    enable_compilation_cache()  # a part that is cut off keeps what it has compiled
    versions = {name: version(name) for name in ("jax", "jaxlib", "flax")}
    versions |= {"python": platform.python_version(), "platform": jax.devices()[0].client.platform_version}
    engines = Engines(bench, arguments.model, arguments.step_tokens)
    return Stage(Machine(hardware(), versions), list_parts(bench, engines, arguments))


def list_parts(bench: Bench, engines: Engines, arguments: Namespace) -> dict[Part, Callable[[], Iterable[Row]]]:
    parts: dict[Part, Callable[[], Iterable[Row]]] = {}

    def add(part: Part, measure: Callable[..., Iterable[Row]], *operands: object) -> None:
        parts[part] = partial(measure, bench, *operands)

    add(Part("start", "", FIRST_STAGE), defaults.measure_start, engines)
    add(Part("background", "", FIRST_STAGE), defaults.measure_background, engines)
    add(Part("agreement", "", _SMALL), answers.measure, engines)
    add(Part("parity", "", _SMALL), numeric_tests.measure_parity)
    add(Part("sizing", "", _SIZED), defaults.measure_sizing, engines)
    for batch in bench.step_batches:
        add(Part("steps", f"at batch {batch}", _WHOLE), steps.measure, engines, batch)
    for weights in narrow.DECODE_GOALS:
        add(Part("narrow", f"decode in {weights}", _NARROW), narrow.measure_decode, engines, weights)
    for weights in ("block-fp8", "int4"):
        add(Part("narrow", f"prefill in {weights}", _NARROW), narrow.measure_prefill, engines, weights)
    for form in narrow.EXPERT_FORMS:
        add(Part("narrow", f"experts in {form}", _NARROW), narrow.measure_experts, form)
    add(Part("narrow", "pages", _NARROW), narrow.measure_pages)
    add(Part("shared-prefix", "steps", _WHOLE), shared_prefix.measure_steps, engines)
    add(Part("shared-prefix", "attention", _WHOLE), shared_prefix.measure_attention)
    for setting in sampling.SETTINGS:
        add(Part("sampling", setting, _WHOLE), sampling.measure, engines, setting)
    for batch in bench.drafted_batches:
        add(Part("speculation", f"at batch {batch}", _WHOLE), speculation.measure, engines, batch)
    for count, length in bench.scans:
        add(Part("scan", f"{count} x {length}", _SMALL), scan.measure, arguments.peer_python, count, length)
    add(Part("bandwidth", "of GDN decode", _SMALL), bandwidth.measure_decode)
    add(Part("bandwidth", "of attention", _SMALL), bandwidth.measure_attention)
    add(Part("experts", "in decode", _SMALL), experts.measure_decode)
    add(Part("experts", "in prefill", _SMALL), experts.measure_prefill)
    for height, width in bench.photos:
        add(Part("vision", f"{width} x {height}", _SMALL), vision.measure, engines, height, width)
    add(Part("host-tier", "copies", _SMALL), host_tier.measure_copies)
    add(Part("host-tier", "answers", _SMALL), host_tier.measure_load, engines)
    add(Part("checkpoints", "", _SMALL), checkpoints.measure)
    add(Part("tree", "", _SMALL), tree.measure)
    add(Part("sharing", "", _WHOLE), sharing.measure, engines)
    add(Part("replay", "", _REPLAY), replay.measure, engines)
    add(Part("sizing-experts", "", _EXPERTS, long=True), defaults.measure_experts)
    for name, target in numeric_tests.split(arguments.tests).items():
        add(Part("tests", name, _TESTS, long=True), numeric_tests.measure, name, target)
    return parts

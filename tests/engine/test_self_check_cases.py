"""The start-up check has a case for every kernel that an engine launches, and each case tells right from wrong."""

from dataclasses import replace
from functools import partial
from typing import get_args

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import subjaxprs

from benchmarks.gpu.models import SPARSE, model_folder, narrow_options
from hybridlm.loading.draft import find_draft_layer
from hybridlm.loading.formats import narrow_as_planned
from hybridlm.loading.model_files import ModelFiles
from hybridlm.loading.narrow_format import NarrowFormat
from hybridlm.models.decoder import Decoder
from hybridlm.options import Options
from hybridlm.parallel.group import DeviceGroup
from hybridlm.runner import definition
from hybridlm.runner.device import Device
from hybridlm.runner.programs import Programs
from hybridlm.runner.sizing import fit_limits
from hybridlm.runner.tower_programs import TowerPrograms
from hybridlm.self_check.case import TOLERANCE, Draws
from hybridlm.self_check.cases import all_cases
from hybridlm.self_check.check import measure
from hybridlm.self_check.product_cases import product_cases
from hybridlm.self_check.shapes import Shapes
from pallas_kernels import narrow_matmul, triton
from pallas_kernels.grouped_matmul.pallas_matmul import choose_tiling
from pallas_kernels.narrow_matmul import pallas_widen
from pallas_kernels.narrow_matmul.examples import FORMS
from tests.engine.support import decoder_shapes, released_shapes
from tests.families import family_config
from tests.grid import grid

KERNEL = "pallas" if jax.default_backend() == "gpu" else "interpret"
MOE = "Qwen/Qwen3.5-35B-A3B"
REPLAY = {"enable_linear_replayssm": True}
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 4}}
MTP = {"speculative_config": {"method": "mtp"}}
WIDE_DRAFT = MTP | {"hf_overrides": {"quantization_config": {"quant_method": "fp8", "modules_to_not_convert": ["mtp"]}}}
KINDS = [
    kind
    for kinds in (definition.StepStage, definition.RunStage, definition.PoolMove, definition.TowerStage)
    for kind in get_args(kinds.__value__)
]


def launches(jaxpr):
    """The Pallas launches in a traced program."""
    own = [equation for equation in jaxpr.eqns if equation.primitive.name == "pallas_call"]
    return own + [launch for inner in subjaxprs(jaxpr) for launch in launches(inner)]


def names(function, *arguments):
    return {launch.params["name"] for launch in launches(jax.make_jaxpr(function)(*arguments).jaxpr)}


@pytest.mark.parametrize(
    ("name", "devices", "extra"),
    grid(
        [(MOE, 1, NGRAM)],
        [
            ("0.8B", 2, {}),
            ("ibm-granite/granite-4.0-h-tiny", 4, REPLAY),
            ("ibm-granite/granite-4.0-h-tiny", 1, NGRAM),
            (MOE, 1, REPLAY),
            ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 2, {}),
            ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, {}),
        ],
    ),
)
def test_the_cases_launch_the_same_kernels_as_an_engine(name, devices, extra):
    if devices > jax.local_device_count():
        pytest.skip("needs more GPUs")
    model, vision = released_shapes(name, "bfloat16")
    model = Decoder(replace(model.config, layers=tuple(dict.fromkeys(model.config.layers))), model.dtype)
    options = Options(model=name, tensor_parallel_size=devices, max_model_len=4096, **extra)
    limits = fit_limits(options, model, Device("a card", True, 2**37, 2**37), vision)
    tower = vision and TowerPrograms(vision, limits.max_model_len, on_gpu=True, backend=KERNEL)
    programs = Programs(model, DeviceGroup(jax.local_devices()[:devices]), limits, KERNEL, 20, tower)
    launched = set()
    absent = {"draft"}  # none of these engines has a draft layer
    for kinds, present in ((definition.TowerStage, tower), (definition.RunStage, limits.max_drafts)):
        absent |= set() if present else set(get_args(kinds.__value__))
    for kind in KINDS:
        if kind not in absent and not kind.endswith(("slot", "pages")):
            function, arguments, _ = programs.define(definition.ProgramId(kind, 64))
            launched |= names(function, *arguments)

    sizes = {"ring_length": limits.ring_length, "max_drafts": limits.max_drafts}
    shapes = Shapes.of(model, vision and vision.tower, devices=devices, max_logprobs=20, **sizes)
    checked = set()
    for case in all_cases(shapes):
        assert names(lambda inputs, case=case: case.run(*inputs, backend=KERNEL), case.inputs) == set(case.kernels)
        checked |= set(case.kernels)
    assert checked == launched


def test_the_grouped_product_is_checked_with_every_tiling_that_a_step_can_choose(monkeypatch):
    stack, tilings = (64, 256, 256), set()

    def launch(kernel, *, outputs, **_):
        tilings.add(kernel.keywords["tiling"])
        return lambda *_: [jnp.zeros(out.shape, out.dtype) for out in outputs]

    (case,) = (
        case
        for case in all_cases(tiny_shapes("llama", "bfloat16", 0)._replace(stacks=(stack,)))
        if case.kernels == ("grouped_matmul",)
    )
    monkeypatch.setattr(triton, "launch", launch)
    with jax.disable_jit():  # so that no cache keeps the stand-in
        jax.eval_shape(lambda inputs: case.run(*inputs, backend=KERNEL), case.inputs)
    assert tilings == {choose_tiling(rows, *stack, "bfloat16") for rows in (*range(1, 70), *range(70, 9000, 90))}


@pytest.mark.parametrize(
    ("weights", "devices", "extra"),
    grid([("int4", 2, {})], [("int8", 1, MTP), ("nvfp4", 4, MTP), (None, 1, WIDE_DRAFT)]),
)
def test_every_product_of_a_narrow_engine_is_checked_in_its_format_and_tiling(weights, devices, extra):
    if devices > jax.local_device_count():
        pytest.skip("needs more GPUs")

    def products(function, *arguments):
        """With the shapes of their blocks, and the dtypes and row lengths of the weights' arrays."""
        return {
            (
                launch.params["name"],
                tuple((var.aval.dtype, var.aval.shape[-1]) for var in launch.invars if var.aval.ndim > 1),
                frozenset(dot_shapes(launch.params["jaxpr"])),
            )
            for launch in launches(jax.make_jaxpr(function)(*arguments).jaxpr)
            if launch.params["name"].endswith("matmul")
        }

    with model_folder(SPARSE, toy=False, layers=4) as folder:
        options = Options(model=folder, tensor_parallel_size=devices, **narrow_options(weights) | extra)
        files = ModelFiles(folder, None, hf_overrides=options.hf_overrides)
        model = Decoder(files.config, "bfloat16")
        draft = find_draft_layer(files, model) if options.speculation else None
        narrow_as_planned(options, files, model, None, draft, KERNEL)
    limits = fit_limits(options, model, Device("a card", True, 2**37, 2**37), None, draft)
    programs = Programs(model, DeviceGroup(jax.local_devices()[:devices]), limits, KERNEL, 20, None, draft)
    launched = set()
    for program in [("decode", 1), ("prefill", 384), *([("sample", 256), ("draft", 16)] if draft else [])]:
        function, arguments, _ = programs.define(definition.ProgramId(*program))
        launched |= products(function, *arguments)

    shapes = Shapes.of(model, None, ring_length=0, devices=devices, max_logprobs=20, draft=draft)
    cases = product_cases(shapes, Draws(shapes.dtype))
    checked = set().union(*(products(partial(case.run, backend=KERNEL), *case.inputs) for case in cases))
    assert {"narrow_grouped_matmul"} <= {name for name, *_ in launched} == {name for name, *_ in checked}
    assert launched <= checked


def dot_shapes(jaxpr):
    own = [tuple(var.aval.shape for var in each.invars) for each in jaxpr.eqns if each.primitive.name == "dot_general"]
    return own + [shapes for inner in subjaxprs(jaxpr) for shapes in dot_shapes(inner)]


@pytest.mark.parametrize(
    ("form", "dtype"), grid([("nvfp4", "bfloat16")], [(form, dtype) for form in FORMS for dtype in TOLERANCE])
)
def test_the_narrow_cases_pass_and_notice_a_misplaced_scale(unoptimized, monkeypatch, form, dtype):
    narrow = tuple((NarrowFormat.of(FORMS[form](shape)), shape) for shape in [(24, 32), (2, 24, 32)])
    cases = list(product_cases(tiny_shapes("llama", dtype, 0)._replace(narrow=narrow), Draws(dtype)))
    assert len(cases) == 2 and max(measure(cases, KERNEL)) <= TOLERANCE[dtype] / 3

    monkeypatch.setattr(pallas_widen, "as_operand", lambda matrix: replace(matrix, scales=matrix.scales[..., ::-1, :]))
    narrow_matmul.grouped_matmul.clear_cache()
    try:
        assert min(measure(cases, KERNEL)) > TOLERANCE[dtype]
    finally:
        narrow_matmul.grouped_matmul.clear_cache()


def tiny_shapes(family, dtype, ring_length):
    model = decoder_shapes(family_config(family), dtype)
    shapes = Shapes.of(model, None, ring_length=ring_length, devices=1, max_logprobs=20, max_drafts=ring_length // 2)
    return shapes._replace(tower_heads=(2, 72))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    ("family", "ring_length"), [("qwen3_5_moe", 0), ("qwen3_next", 1), ("nemotron_h_moe", 20), ("granite", 0)]
)
def test_right_kernels_stay_well_within_the_tolerance(unoptimized, family, ring_length, dtype):
    cases = all_cases(tiny_shapes(family, dtype, ring_length))
    for case, error in zip(cases, measure(cases, KERNEL), strict=True):
        assert error <= TOLERANCE[case.dtype or dtype] / 3, case.kernels


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_the_cases_of_fp8_pages_pass_and_notice_a_wrong_code(unoptimized, monkeypatch, dtype):
    shapes = tiny_shapes("qwen3_5_moe", dtype, 0)._replace(kv_cache_dtype="fp8")
    cases = [case for case in all_cases(shapes) if case.kernels[0].startswith(("attention", "paged_attention"))]
    assert max(measure(cases, KERNEL)) <= TOLERANCE[dtype] / 3

    widen, store = triton.e4m3_to_float, triton.store
    monkeypatch.setattr(triton, "e4m3_to_float", lambda codes, dtype, **rest: widen(codes ^ 1, dtype, **rest))
    monkeypatch.setattr(triton, "store", lambda ref, at, x, mask: store(ref, at, x + (ref.dtype == "uint8"), mask))
    jax.clear_caches()
    try:
        assert min(measure(cases, KERNEL)) > TOLERANCE[dtype]
    finally:
        jax.clear_caches()


@pytest.mark.slow
def test_every_case_notices_a_kernel_that_is_off_by_a_tenth(unoptimized, monkeypatch):
    def spoiled(array):
        return array * 1.1 if jnp.issubdtype(array.dtype, jnp.floating) else array

    def launch(*arguments, right=triton.launch, **keywords):
        return lambda *inputs: jax.tree.map(spoiled, right(*arguments, **keywords)(*inputs))

    cases = all_cases(tiny_shapes("qwen3_5_moe", "bfloat16", 4))
    monkeypatch.setattr(triton, "launch", launch)
    jax.clear_caches()
    try:
        errors = measure(cases, KERNEL)
    finally:
        jax.clear_caches()
    assert [case.kernels for case, error in zip(cases, errors, strict=True) if error <= TOLERANCE["bfloat16"]] == []

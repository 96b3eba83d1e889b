"""Sizing on a GPU, with a faked card: its driver, and JAX's allocator on it."""

import contextlib
import os
import re
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest

from benchmarks.gpu.models import SPARSE, model_folder, narrow_options
from hybridlm.loading.formats import narrow_as_configured
from hybridlm.loading.model_files import ModelFiles
from hybridlm.loading.narrowing import narrow_while_loading
from hybridlm.loading.weights import size_in_bytes
from hybridlm.options import Options
from hybridlm.runner import device
from hybridlm.runner.device import Device, find_device
from hybridlm.runner.programs import pool_sizes
from hybridlm.runner.sizing import fit_limits, pool_bytes, workspace_bytes
from hybridlm.runner.tower_programs import TowerPrograms
from tests.engine.support import released_shapes

GIB = 1 << 30
FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
H100 = Device("H100", True, 79 * GIB, int(0.93 * 79 * GIB))
MOE = "Qwen/Qwen3.5-35B-A3B"
shapes = cache(lambda name: released_shapes(name, "bfloat16"))


class Driver:
    """libcuda for cards of 80 GiB, with this many GiB free on each. `failing` names a call that gives an error."""

    def __init__(self, free, failing=None):
        self.free, self.failing, self.retained, self.current = free, failing, [], []

    def __getattribute__(self, name):
        """Like a C function, each call returns a status."""
        found = object.__getattribute__(self, name)
        if not name.startswith("cu") or not callable(found):
            return found
        return lambda *arguments: 2 if name == self.failing else found(*arguments) or 0

    def cuInit(self, flags):
        pass

    def cuDeviceGet(self, card, ordinal):
        card[0] = ordinal

    def cuDevicePrimaryCtxRetain(self, context, card):
        context[0] = 100 + card.value
        self.retained.append(card.value)

    def cuDevicePrimaryCtxRelease_v2(self, card):
        self.retained.remove(card.value)

    def cuCtxPushCurrent_v2(self, context):
        self.current.append(context.value)

    def cuCtxPopCurrent_v2(self, context):
        self.current.pop()

    def cuMemGetInfo_v2(self, free, total):
        free[0], total[0] = self.free[self.current[-1] - 100] * GIB, 80 * GIB


@pytest.fixture
def machine(monkeypatch):
    """Fakes cards, on which JAX starts at the first `jax.devices()`. `stats` are in GiB, for a JAX that has started."""
    monkeypatch.setattr(os, "environ", {})
    config = SimpleNamespace(jax_enable_x64=False, jax_platforms=None, values={})
    monkeypatch.setattr(device, "jax", SimpleNamespace(config=config))

    def fake(free, stats=None, failing=None):
        driver = Driver(free, failing)
        monkeypatch.setattr("ctypes.CDLL", lambda name: driver)

        def memory_stats():
            fresh = {"bytes_limit": float(os.environ[FRACTION]) * 80, "bytes_in_use": 0, "pool_bytes": 0}
            return {key: int(gib * GIB) for key, gib in (fresh if stats is None else stats).items()}

        client = SimpleNamespace(platform_version="PJRT C API\ncuda 13000")
        common = {"platform": "gpu", "device_kind": "card", "client": client, "memory_stats": memory_stats}
        cards = [SimpleNamespace(local_hardware_id=ordinal, **common) for ordinal in range(len(free))]
        device.jax.devices = lambda: cards
        return driver

    return fake


@pytest.mark.parametrize(("free", "gib"), [([79], 0.93 * 80), ([50], 49), ([79, 30], 29)])
def test_jax_is_asked_for_no_more_than_the_fullest_card_has_free(machine, free, gib):
    driver = machine(free)
    found = find_device(0.9, len(free))
    assert float(os.environ[FRACTION]) == pytest.approx(gib / 80)
    assert (found.total_bytes, found.free_bytes) == (80 * GIB, pytest.approx(gib * GIB))
    assert driver.retained == driver.current == []


@pytest.mark.parametrize(
    ("free", "stats", "gib"),
    [
        (19, {"bytes_limit": 60, "pool_bytes": 60, "bytes_in_use": 25}, 35),
        (41, {"bytes_limit": 60, "pool_bytes": 0, "bytes_in_use": 0}, 0.9 * 40),
        (21, {"bytes_limit": 60, "pool_bytes": 16, "bytes_in_use": 10}, 6 + 0.9 * 20),
        (19, {"bytes_limit": 60, "bytes_in_use": 5}, 55),
        (41, {}, 40),
    ],
    ids=["a second engine", "a limit out of reach", "a pool that grows", "a pool of unknown size", "no pool"],
)
def test_a_jax_that_has_started_offers_what_it_holds_and_can_still_get(machine, free, stats, gib):
    machine([free], stats)
    assert find_device(0.9)[2:] == (80 * GIB, pytest.approx(gib * GIB))


def test_a_fraction_that_the_user_set_stays(machine):
    machine([79])
    os.environ[FRACTION] = "0.5"
    assert find_device(0.9).free_bytes == 40 * GIB


def test_a_process_that_keeps_to_the_cpu_leaves_the_driver_alone(machine):
    machine([30])
    device.jax.config.jax_platforms = "cpu"
    assert device._fraction_to_ask(0.9, 1) == pytest.approx(0.93)


def test_a_driver_that_fails_is_reported_and_left_as_it_was(machine, caplog):
    driver = machine([50], failing="cuMemGetInfo_v2")
    assert find_device(0.9)[2:] == pytest.approx((80 * GIB, 0.93 * 80 * GIB))
    assert "cuMemGetInfo_v2 ended with CUDA error 2" in caplog.text
    assert driver.retained == driver.current == []


def test_a_shared_card_is_filled_up_to_what_is_free_less_room_to_compile():
    model, _ = shapes("9B")
    limits = fit_limits(Options(model="any"), model, H100._replace(free_bytes=40 * GIB))
    total = size_in_bytes(model) + pool_bytes(model, pool_sizes(limits))
    total += workspace_bytes(model.config, limits.max_num_batched_tokens, 256)
    assert 37 * GIB < total < 40 * GIB - size_in_bytes(model.lm_head)
    with pytest.raises(ValueError, match=r"too large.*Only 15\.0 of its 79\.0 GiB are free: another process"):
        fit_limits(Options(model="any"), model, H100._replace(free_bytes=15 * GIB))


@pytest.mark.parametrize(("gib", "rows", "tokens"), [(23.6, 7, 11_000), (22.1, 1, 2048)])
def test_a_card_with_no_room_to_compile_beside_its_steps_compiles_first_and_says_so(gib, rows, tokens, caplog):
    model, vision = shapes("9B")
    limits = fit_limits(
        Options(model="any"), model, Device("card", True, int(gib * GIB), int(0.93 * gib * GIB)), vision
    )
    assert limits.max_num_seqs >= rows and limits.max_model_len >= tokens
    assert not limits.room_to_compile and "compiled before the first answer" in caplog.text


@pytest.mark.parametrize(("free_gib", "has_room"), [(26, True), (24, False)])
def test_sizes_that_were_given_must_leave_room_to_compile_too(free_gib, has_room):
    options = Options(model="any", max_num_seqs=8, kv_cache_tokens=150_000, num_snapshot_slots=8)
    limits = fit_limits(options, shapes("9B")[0], H100._replace(free_bytes=free_gib * GIB))
    assert (limits.kv_cache_tokens, limits.room_to_compile) == (150_000, has_room)


@pytest.mark.parametrize(
    ("given", "images", "rows"),
    [
        ({}, True, 20),
        ({}, False, 28),
        ({"gpu_memory_utilization": 0.92}, True, 28),
        ({"num_snapshot_slots": 9}, True, 12),
    ],
)
def test_a_model_that_nearly_fills_the_card_runs_more_sequences_for_fewer_snapshots(given, images, rows, caplog):
    model, vision = shapes(MOE)
    options = Options(model="any", **given)
    limits = fit_limits(options, model, H100._replace(free_bytes=75 * GIB), vision if images else None)
    assert limits.max_num_seqs >= rows and limits.max_model_len >= 32_768
    assert limits.num_snapshot_slots == 9 if "num_snapshot_slots" in given else limits.num_snapshot_slots >= 4
    assert (f"only {limits.max_num_seqs} sequences" in caplog.text) == (limits.max_num_seqs < 32)

    workspace = workspace_bytes(model.config, limits.max_num_batched_tokens, limits.max_num_seqs)
    held = size_in_bytes(model) + pool_bytes(model, pool_sizes(limits))
    if images:
        workspace = max(workspace, TowerPrograms(vision, limits.max_model_len, on_gpu=True).workspace_bytes)
        held += size_in_bytes(vision.tower) + limits.embedding_rows * 2 * model.config.hidden_size
    assert held + workspace < options.gpu_memory_utilization * H100.total_bytes


def narrow_shapes(name, backend="pallas"):
    model, vision = released_shapes(name, "bfloat16")
    narrow_while_loading(model, "fp8", 1, backend)
    return model, vision


def test_the_35b_in_block_fp8_runs_128_sequences_on_an_h100_at_its_full_length():
    with model_folder(SPARSE, toy=False) as folder:
        files = ModelFiles(folder, None, **narrow_options("block-fp8"))
        model, vision = released_shapes(MOE, "bfloat16")
        narrow_as_configured(files, model, vision.tower, None, 1, "pallas")
    for total in (80 * 10**9, H100.total_bytes):
        limits = fit_limits(Options(model="any"), model, Device("H100", True, total, int(0.93 * total)), vision)
        assert (limits.max_num_seqs, limits.max_model_len, limits.room_to_compile) == (128, 262_144, True)


def test_the_xla_back_end_keeps_room_to_widen_the_head_and_the_kernels_do_not():
    options = Options(model="any", max_num_seqs=64, num_snapshot_slots=8, compile_in_background=False)
    kernels, xla = (fit_limits(options, narrow_shapes("9B", backend)[0], H100) for backend in ("pallas", "xla"))
    assert (kernels.kv_cache_tokens - xla.kv_cache_tokens) * 32 * 1024 == pytest.approx(4 * 248_320 * 4096, rel=1e-4)


def test_a_narrow_head_needs_less_room_to_compile():
    def reserve(model):
        options = Options(model="any", max_num_seqs=64, num_snapshot_slots=8)
        card = H100._replace(free_bytes=50 * GIB)
        without, room = (fit_limits(replace(options, compile_in_background=on), model, card) for on in (False, True))
        return (without.kv_cache_tokens - room.kv_cache_tokens) * 32 * 1024

    assert reserve(shapes("9B")[0]) - reserve(narrow_shapes("9B")[0]) == pytest.approx(248_320 * 4092, rel=1e-3)


@pytest.mark.parametrize(
    ("narrow", "given", "gib", "remedies"),
    [
        (False, {}, 15, ['quantization="int8" or "fp8"']),
        (False, {"kv_cache_tokens": 10**7}, 70, ['quantization="int8" or "fp8"', 'kv_cache_dtype="fp8"']),
        (True, {"kv_cache_tokens": 10**7}, 70, ['kv_cache_dtype="fp8"']),
        (True, {"kv_cache_tokens": 10**7, "kv_cache_dtype": "fp8"}, 70, []),
        (True, {}, 7, []),
    ],
)
def test_a_model_that_is_too_large_is_told_of_the_narrow_forms_that_would_help(narrow, given, gib, remedies):
    model, _ = (narrow_shapes if narrow else shapes)("9B")
    with pytest.raises(ValueError, match="too large") as refusal:
        fit_limits(Options(model="any", **given), model, H100._replace(free_bytes=gib * GIB))
    assert re.findall(r'quantization="int8" or "fp8"|kv_cache_dtype="fp8"', str(refusal.value)) == remedies


@pytest.mark.parametrize(
    ("gib", "devices", "variables", "message"),
    [
        (60, 1, {}, None),
        (64, 1, {}, r"JAX allows 64\. Set XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB=68 before"),
        (64, 1, {"LIMIT_GB": "68"}, None),
        (100, 2, {}, None),
        (20, 1, {"PREALLOCATE": "true"}, "JAX allows 16"),
        (1, 1, {"LIMIT_GB": "1.5"}, "must be a whole number of GiB"),
    ],
)
def test_the_host_tier_must_fit_in_what_jax_may_pin(monkeypatch, gib, devices, variables, message):
    monkeypatch.setattr(os, "environ", {f"XLA_PJRT_GPU_HOST_MEMORY_{key}": value for key, value in variables.items()})
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=512 * GIB))
    options = Options(model="any", host_cache_bytes=gib * GIB, tensor_parallel_size=devices)
    model, _ = shapes("9B")
    with pytest.raises(ValueError, match=message) if message else contextlib.nullcontext():
        assert fit_limits(options, model, H100).host.capacity == gib * GIB

"""Keys and values in FP8, beside every other way of keeping or reading them."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from hybridlm.options import Options
from hybridlm.runner.device import Device
from hybridlm.runner.sizing import fit_limits
from hybridlm.saved_cache.folder import Reader
from pallas_kernels import e4m3
from tests.engine import test_images
from tests.engine.support import (
    AMPLE_HOST,
    DENSE,
    POISON,
    SMALL,
    cached,
    fill_pools_with_nan,
    generate,
    greedy,
    logprob_table,
    push_to_host,
    released_shapes,
)
from tests.engine.test_saved_cache import VERSION_1, warm_for_fixture
from tests.engine.test_saved_drafts import HITS, LATER, VERSION_3
from tests.grid import grid
from tests.prompts import tokens
from tests.vision_model import write_vision_model

VERSION_4 = Path(__file__).parents[1] / "data" / "prefix_cache_v4"
"""Saved as VERSION_3 was, but with FP8 pages. It never changes."""
FP8 = {"kv_cache_dtype": "fp8", "drafts": "mtp"}


def distance(results, others):
    """The mean difference in log-probabilities, up to and including the first token that differs."""
    differences = []
    for ours, theirs in zip(results, others, strict=True):
        (ours,), (theirs,) = ours.outputs, theirs.outputs
        count = 1 + np.cumprod(np.equal(ours.token_ids, theirs.token_ids))[:-1].sum()
        differences.append(np.abs(logprob_table(ours) - logprob_table(theirs))[:count].mean())
    return np.mean(differences)


def assert_same_but_for_rounding(results, alone, wide):
    """Sums in another order can tip a number to the next code. That must be little beside rounding all of them."""
    assert 10 * distance(results, alone) < distance(alone, wide) < 0.2


def each_alone(llm, prompts, params=None):
    results = []
    for item in prompts:
        llm.reset_prefix_cache()
        results += generate(llm, [item], params)
    return results


@pytest.mark.parametrize(
    ("backend", "family", "devices", "drafts"),
    grid(
        quick=[("xla", DENSE, 1, "mtp")],
        full=[
            ("pallas", DENSE, 1, "mtp"),
            ("xla", "qwen3_5_moe", 4, "mtp"),
            ("pallas", "llama", 2, "ngram"),
            ("pallas", "granite", 1, None),
        ],
    ),
)
def test_sharing_chunks_drafts_and_the_host_tier_change_no_answer(make_llm, backend, family, devices, drafts):
    prompts = [[*tokens(87, 1), *tokens(2 + index, 5 + index)] for index in range(3)]
    wide = each_alone(make_llm(family=family), prompts, greedy(5))
    fp8 = {"kv_cache_dtype": "fp8", "family": family, "drafts": drafts}
    alone = each_alone(make_llm(**fp8), prompts, greedy(5))

    llm = make_llm(backend, **fp8, devices=devices, host_bytes=AMPLE_HOST, max_num_batched_tokens=33, **SMALL)
    fill_pools_with_nan(llm)
    push_to_host(llm, tokens(87, 1))
    results = generate(llm, prompts, greedy(5))
    assert cached(results) == [87] * 3 and llm.stats().host_loads
    assert drafts != "mtp" or llm.stats().draft_tokens
    assert_same_but_for_rounding(results, alone, wide)


def test_a_nan_fails_its_own_request_only(make_llm):
    llm = make_llm(**FP8)
    assert llm._core.factory.model.kv_cache_dtype == "fp8"
    results = generate(llm, [[*tokens(9, 1), POISON, 5], tokens(11, 1)])
    assert [result.outputs[0].finish_reason for result in results] == ["error", "length"]


def test_a_page_takes_a_byte_for_each_number_and_a_state_stays_as_it_is():
    model, card = released_shapes("9B", "bfloat16")[0], Device("a card", True, 80 * 10**9, 80 * 10**9)
    wide, narrow = (fit_limits(Options(model="9B", kv_cache_dtype=name), model, card) for name in ("auto", "fp8_e4m3"))
    assert (wide.host.page_bytes, narrow.host.page_bytes) == (32 * 1024, 16 * 1024)
    assert narrow.host.slot_bytes == wide.host.slot_bytes
    assert narrow.kv_cache_tokens // 2 == wide.kv_cache_tokens


@pytest.mark.parametrize("name", ["fp8_e5m2", "int8", "bfloat16", ""])
def test_other_dtypes_are_refused_by_name(name):
    with pytest.raises(ValueError, match=f"kv_cache_dtype must be one of auto, fp8, fp8_e4m3, got '{name}'"):
        Options(model="demo", kv_cache_dtype=name)


def test_version_4_keeps_opening_and_a_new_save_holds_the_same(make_llm, tmp_path):
    wide, alone = (each_alone(make_llm(**options), LATER) for options in ({}, FP8))
    (llm := make_llm(**FP8)).load_prefix_cache(VERSION_4)
    llm.save_prefix_cache(tmp_path)
    results = generate(llm, LATER)
    assert cached(results) == HITS
    assert_same_but_for_rounding(results, alone, wide)
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == 4
    np.testing.assert_equal(Reader(tmp_path).part(0), Reader(VERSION_4).part(0))


def test_a_save_holds_the_wide_keys_and_values_rounded(make_llm, tmp_path):
    """In the first attention layer, whose inputs no rounding has touched."""
    warm_for_fixture(llm := make_llm(**FP8))
    llm.save_prefix_cache(tmp_path)
    narrow, wide = Reader(tmp_path).part(0), Reader(VERSION_3).part(0)
    pages = {name for name, array in narrow.items() if array.dtype == np.uint8}
    assert pages == {"keys", "values", "draft_keys", "draft_values"} and narrow["states"].dtype == np.float32
    for name in ("keys", "values"):
        rounded = wide[name][:, 0].astype(jnp.float8_e4m3fn).astype(np.float32)
        assert np.mean(e4m3.widen(narrow[name][:, 0]) == rounded) > 0.995


def test_a_save_under_the_other_cache_dtype_is_refused(make_llm, tmp_path):
    with pytest.raises(ValueError, match="saved with kv_cache_dtype auto, not fp8"):
        make_llm(**FP8).load_prefix_cache(VERSION_1)
    with pytest.raises(ValueError, match="saved with kv_cache_dtype fp8, not auto"):
        make_llm().load_prefix_cache(VERSION_4)
    make_llm().save_prefix_cache(tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == 3, "which earlier releases read"


@pytest.mark.slow
def test_a_save_moves_to_more_devices_and_to_an_engine_without_its_draft_part(make_llm, tmp_path):
    wide = each_alone(make_llm(family="qwen3_5_moe"), LATER)
    llm = make_llm(kv_cache_dtype="fp8", family="qwen3_5_moe")
    alone = each_alone(llm, LATER)
    warm_for_fixture(llm)
    llm.save_prefix_cache(tmp_path)
    (llm := make_llm(**FP8, family="qwen3_5_moe", devices=4)).load_prefix_cache(tmp_path)
    results = generate(llm, LATER)
    assert cached(results) == HITS
    assert_same_but_for_rounding(results, alone, wide)


@pytest.mark.slow
def test_a_prefix_with_an_image_hits(tmp_path):
    folder, later = write_vision_model(tmp_path), [test_images.fixture_prompt(0, ending=8)]
    wide = generate(test_images.load(folder), later, test_images.PARAMS)
    llm = test_images.load(folder, kv_cache_dtype="fp8")
    alone = each_alone(llm, later, test_images.PARAMS)
    llm.reset_prefix_cache()
    test_images.warm_for_fixture(llm)
    results = generate(llm, later, test_images.PARAMS)
    assert cached(results) == [15]
    assert_same_but_for_rounding(results, alone, wide)

"""Engines on a tiny long-memory model. Each compiles for seconds, so tests share a few and swap the scheduler."""

from functools import cache, lru_cache

import jax
import numpy as np
import pytest

from hybridlm import LLM
from tests.engine.support import DENSE, LIMITS, POISON, Oracle, as_new, keep_only_the_largest_buckets
from tests.families import write_family
from tests.tiny_model import draft_tensors, long_memory_tensors, tiny_config, write_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    config = tiny_config()
    tensors = long_memory_tensors(config) | draft_tensors(config)
    tensors["model.language_model.embed_tokens.weight"][POISON] = np.nan
    return write_model(tmp_path_factory.mktemp("tiny"), config, tensors)


@pytest.fixture(scope="session")
def family_model(tmp_path_factory):
    return cache(lambda family: write_family(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def shared_engine(tiny_model, family_model):
    # Each engine's programs take over 1,000 of a process's 65,530 memory mappings, and XLA crashes without any left.
    # Only the slow tests use more engines than are kept.
    @lru_cache(maxsize=32)
    def build(backend, dtype, family=DENSE, drafts=None, **options):
        if options.get("tensor_parallel_size", 1) > jax.local_device_count():
            pytest.skip("needs more GPUs")
        model = tiny_model if family == DENSE else family_model(family)
        options |= {"speculative_config": drafts and {"method": drafts}}
        llm = LLM(model, kernel_backend=backend, dtype=dtype, enforce_eager=True, **{**LIMITS, **options})
        if family != DENSE or drafts:
            keep_only_the_largest_buckets(llm)
        return llm

    return build


@pytest.fixture(params=["xla", "pallas"])
def backend(request):
    return request.param


@pytest.fixture
def make_llm(shared_engine):
    """An idle engine with an empty cache and zeroed counters, under limits no larger than LIMITS.

    Only markers, forks and answers get snapshots unless a test asks for more. A `ring` turns ReplaySSM on.
    `drafts` names a method of speculation. The engine then verifies every draft, however few are right.
    """

    def make(backend="xla", dtype="float32", *, family=DENSE, devices=1, ring=0, drafts=None, host_bytes=0, **limits):
        options = {"linear_replayssm_cache_len": ring} if ring else {}
        if "kv_cache_dtype" in limits:
            options["kv_cache_dtype"] = limits.pop("kv_cache_dtype")
        llm = shared_engine(
            backend, dtype, family, drafts, tensor_parallel_size=devices, enable_linear_replayssm=bool(ring), **options
        )
        return as_new(llm, drafts, host_bytes, **limits)

    return make


@pytest.fixture
def llm(make_llm):
    return make_llm()


@pytest.fixture(scope="session")
def oracle(shared_engine):
    return Oracle(
        shared_engine("xla", "float32", enable_prefix_caching=False, max_model_len=1024, kv_cache_tokens=1024)
    )

"""`llm.engine`, streams, interrupts and failed steps."""

import gc
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from hybridlm import LLM
from tests.engine.support import (
    AMPLE_HOST,
    LIMITS,
    RING,
    assert_nothing_is_held,
    cached,
    drain,
    generate,
    greedy,
    prompt,
)
from tests.grid import grid
from tests.prompts import three_level_tree, tokens


def test_step_returns_whole_outputs_that_later_steps_leave_alone(llm):
    llm.engine.add_request("a", prompt(tokens(9, 1)), greedy(3))
    steps = []
    while llm.engine.has_unfinished_requests():
        steps.append(llm.engine.step())
    assert steps[0] == []  # the first pass is still in flight
    shown = [(len(out.outputs[0].token_ids), len(out.outputs[0].logprobs), out.finished) for (out,) in steps[1:]]
    assert shown == [(1, 1, False), (2, 2, False), (3, 3, True)]
    assert llm.stats().steps == 3
    assert llm.engine.step() == []


def test_abort_and_the_reuse_of_an_id(llm, oracle):
    llm.engine.abort_request("unknown")
    llm.engine.add_request("a", prompt(tokens(9, 1)), greedy(30))
    with pytest.raises(ValueError, match="'a' belongs to an unfinished request"):
        llm.engine.add_request("a", prompt([5]), greedy())
    llm.engine.step()
    llm.engine.abort_request("a")
    assert not llm.engine.has_unfinished_requests()
    llm.engine.add_request("a", prompt(tokens(9, 2)), greedy())
    oracle.assert_right(list(drain(llm).values()))
    assert_nothing_is_held(llm)


def test_generate_leaves_the_outputs_of_other_requests_to_their_owners(llm, oracle):
    llm.engine.add_request("0", prompt(tokens(9, 1)), greedy())
    stream = llm.stream(prompt(tokens(9, 2)), greedy())
    next(stream)
    oracle.assert_right([*generate(llm, [tokens(9, 3)], greedy(8)), *stream, drain(llm)["0"]])


@pytest.mark.parametrize("how", ["close", "drop"])
def test_ending_a_stream_aborts_its_request(llm, how):
    stream = llm.stream(prompt(tokens(9, 1)), greedy(500))
    assert [len(next(stream).outputs[0].token_ids) for _ in range(3)] == [1, 2, 3]
    if how == "close":
        stream.close()
    else:
        del stream
        gc.collect()
    assert_nothing_is_held(llm)


def test_a_stream_may_be_closed_in_the_middle_of_a_step(llm, oracle, monkeypatch):
    stream = llm.stream(prompt(tokens(9, 1)), greedy(500))
    next(stream)
    dispatch = llm._core.runner.dispatch
    monkeypatch.setattr(llm._core.runner, "dispatch", lambda *args: (stream.close(), dispatch(*args))[1])
    oracle.assert_right(generate(llm, [tokens(9, 2)]))
    assert_nothing_is_held(llm)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_aborts_the_call_and_keeps_the_engine_and_its_cache(llm, oracle, monkeypatch):
    generate(llm, [prompt(tokens(50, 1), 40)])
    llm.engine.add_request("bystander", prompt(tokens(9, 3)), greedy())
    dispatch = llm._core.runner.dispatch
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._core.runner, "dispatch", lambda *a: (signal.raise_signal(signal.SIGINT), dispatch(*a))[1])
        generate(llm, [tokens(50, 2)], greedy(500))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    results = generate(llm, [[*tokens(40, 1), 7]])
    assert cached(results) == [40]
    oracle.assert_right([*results, drain(llm)["bystander"]])
    assert_nothing_is_held(llm)


def test_ctrl_c_before_a_call_is_submitted_harms_no_other(llm, oracle, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    llm.engine.add_request("bystander", prompt(tokens(9, 3)), greedy())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._core, "submit", interrupted)
        generate(llm, [tokens(9, 2)])
    oracle.assert_right([drain(llm)["bystander"]])


def test_a_failed_step_ends_the_open_requests_and_the_engine_goes_on(llm, oracle, monkeypatch):
    def lose_the_pools(*_):
        jax.tree.map(lambda array: array.delete(), llm._core.runner.memory)
        raise RuntimeError("device lost")

    llm.engine.add_request("open", prompt(tokens(50, 1), 40), greedy(30))
    llm.engine.step()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="device lost"):
        patch.setattr(llm._core.runner, "dispatch", lose_the_pools)
        generate(llm, [tokens(9, 2)])
    assert drain(llm)["open"].outputs[0].finish_reason == "error"
    oracle.assert_right(generate(llm, [tokens(50, 1)]))
    assert_nothing_is_held(llm)


def test_threads_may_generate_at_once(llm, oracle):
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda seed: generate(llm, [tokens(9, seed)], greedy(8))[0], range(8)))
    oracle.assert_right(results)


def test_an_answer_ends_at_max_model_len(llm):
    (result,) = generate(llm, [tokens(LIMITS["max_model_len"] - 2, 1)], greedy(None))
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (2, "length")


def test_with_caching_off_nothing_is_shared(oracle):
    before = oracle.llm.stats()
    results = generate(oracle.llm, [prompt(tokens(50, 1), 40)] * 2, greedy(n=2))
    stats = oracle.llm.stats()
    assert (cached(results), stats.prefill_tokens - before.prefill_tokens, stats.kv_tokens_used) == ([0, 0], 200, 0)


def test_the_counters_add_up(llm):
    results = generate(llm, [ids for ids, _ in three_level_tree()])
    stats = llm.stats()
    assert stats.cached_tokens == sum(cached(results))
    assert stats.prefill_tokens + stats.cached_tokens == sum(len(result.prompt_token_ids) for result in results)
    assert stats.generated_tokens == 3 * len(results)


def test_pools_are_updated_in_place(make_llm):
    llm = make_llm(ring=RING, host_bytes=AMPLE_HOST, snapshot_interval=50, max_model_len=140, kv_cache_tokens=140)

    def addresses():
        return [array.unsafe_buffer_pointer() for array in jax.tree.leaves(llm._core.runner.memory)]

    before = addresses()
    for _ in range(2):
        generate(llm, [ids for ids, _ in three_level_tree()])
    assert llm.stats().host_loads > 0
    assert addresses() == before


@pytest.mark.parametrize(
    ("dtype", "replay"), grid(quick=[("float32", False), ("bfloat16", True)], full=[("float32", True)])
)
@pytest.mark.usefixtures("unoptimized")
def test_no_program_holds_a_copy_of_a_pool(tiny_model, dtype, replay):
    limits = {"kv_cache_tokens": 200_000, "num_snapshot_slots": 5000, "max_num_seqs": 2, "max_num_batched_tokens": 16}
    llm = LLM(tiny_model, dtype=dtype, enable_linear_replayssm=replay, host_cache_bytes=1 << 20, **limits)
    llm.wait_until_compiled()
    runner = llm._core.runner
    sizes = [array.nbytes for pool in runner.memory.pools for array in pool[:2]]
    for (kind, _), program in runner.compiler._compiled.items():
        assert program.memory_analysis().temp_size_in_bytes < min(sizes), kind
        if kind in ("prefill", "decode", "settle", "write_slot", "write_pages", "exchange"):
            assert program.memory_analysis().alias_size_in_bytes >= sum(sizes), kind


@pytest.mark.usefixtures("unoptimized")
def test_nothing_compiles_after_warm_up(tiny_model):
    llm = LLM(
        tiny_model,
        dtype="float32",
        enable_linear_replayssm=True,
        host_cache_bytes=AMPLE_HOST,
        mamba_state_cache_interval=18,
        compile_in_background=False,
        **LIMITS,
    )
    compilations, events = llm.stats().compilations, []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for count in (1, 3, 13):
            for length in (1, 17, 400):
                settings = [greedy(), greedy(temperature=1, top_k=3, top_p=0.5, n=2, min_tokens=1, logprobs=None)]
                generate(llm, [tokens(length, seed) for seed in range(count)], (settings * count)[:count])
        llm.reset_prefix_cache()
        assert events == []
        assert llm.stats().host_loads > 0
        jax.jit(lambda x: x + 1)(1)
        assert events, "the listener would not have noticed"
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert llm.stats().compilations == compilations > 0


def test_admitting_a_plain_request_leaves_every_other_rows_biases(llm):
    rows = LIMITS["max_num_seqs"]
    for leaver in (0, rows - 1):
        params = [greedy(1 if row == leaver else 6, logit_bias={7: 100}) for row in range(rows)]
        prompts = [tokens(3, seed) for seed in range(rows + 1)]
        *biased, _ = generate(llm, prompts, [*params, greedy(1, logit_bias=None)])
        assert {token for result in biased for token in result.outputs[0].token_ids} == {7}


def test_a_dropped_engine_frees_its_weights_and_pools(tiny_model):
    gc.collect()
    before = len(jax.live_arrays())
    llm = LLM(tiny_model, dtype="float32", enforce_eager=True, **LIMITS)
    generate(llm, [tokens(9, 1)], greedy(1))
    del llm
    gc.collect()
    assert len(jax.live_arrays()) == before


def test_a_finished_request_is_freed_without_the_collector(llm):
    llm.engine.add_request("a", {"prompt_token_ids": [5, 6, 7]}, greedy(2, n=2))
    request = weakref.ref(llm.engine._open["a"])
    gc.disable()
    try:
        while llm.engine.has_unfinished_requests():
            llm.engine.step()
        assert request() is None
    finally:
        gc.enable()

"""`AsyncLLM` on the shared engine. A gate in front of each forward pass lets a test count steps."""

import asyncio
import gc
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from hybridlm import AsyncLLM, SamplingParams, StructuredOutputsParams
from hybridlm.engine import RequestFactory
from tests.demo import LIMITS
from tests.engine.support import assert_nothing_is_held, cached, greedy, prompt
from tests.prompts import tokens

PATIENCE = 120
LONG = greedy(900, logprobs=None)


@pytest.fixture
def threaded(llm):
    threaded = AsyncLLM.around(llm._core)
    yield threaded
    threaded.shutdown()
    llm._core.abort(list(llm._core._open.values()))
    while not llm._core.idle:
        llm._core.step()
    assert_nothing_is_held(llm)


class Gate:
    def __init__(self, engine, monkeypatch):
        self.is_open, self.reached, self.fault = threading.Event(), threading.Event(), None
        self.is_open.set()
        dispatch = engine.runner.dispatch

        def gated(*arguments):
            if not self.is_open.is_set():
                self.reached.set()
                assert self.is_open.wait(PATIENCE)
            if fault := self.fault:
                self.fault = None
                raise fault
            return dispatch(*arguments)

        monkeypatch.setattr(engine.runner, "dispatch", gated)

    async def close(self):
        self.is_open.clear()
        assert await asyncio.to_thread(self.reached.wait, PATIENCE)


@pytest.fixture
def gate(llm, threaded, monkeypatch):
    gate = Gate(llm._core, monkeypatch)
    yield gate
    gate.is_open.set()


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def last(outputs):
    return [output async for output in outputs][-1]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def test_tasks_that_start_together_share_a_prefix_without_a_marker(threaded, oracle):
    async def ask():
        prompts = [prompt(tokens(200, 1) + tokens(9, seed)) for seed in range(2, 8)]
        return await asyncio.gather(*(last(threaded.generate(each, greedy())) for each in prompts))

    results = run(ask())
    assert cached(results) == [0] + [200] * 5
    assert threaded.stats().prefill_tokens == 200 + 6 * 9
    oracle.assert_right(results)


def test_outputs_grow_and_earlier_ones_stay_as_they_were(threaded, llm, oracle, monkeypatch):
    turn, step = threading.Semaphore(2), llm._core.step
    monkeypatch.setattr(llm._core, "step", lambda: (turn.acquire(timeout=PATIENCE), step())[1])

    async def read():
        return [(turn.release(), out)[1] async for out in threaded.generate(prompt(tokens(9, 1)), greedy(3), "a")]

    outputs = run(read())
    turn.release(100)
    shown = [(out.request_id, len(out.outputs[0].token_ids), len(out.outputs[0].logprobs)) for out in outputs]
    assert shown == [("a", 1, 1), ("a", 2, 2), ("a", 3, 3)]
    assert [out.finished for out in outputs] == [False, False, True]
    oracle.assert_right(outputs[-1:])


@pytest.mark.parametrize(("busy", "rest", "shuts_down"), [(0.007, 0.007, False), (7, 0.05, True)])
def test_the_engine_goes_on_while_readers_rest_after_a_round(threaded, llm, monkeypatch, busy, rest, shuts_down):
    turn, step = threading.Semaphore(2), llm._core.step
    monkeypatch.setattr(llm._core, "step", lambda: (turn.acquire(timeout=PATIENCE), step())[1])
    clock = Mock(return_value=0)
    monkeypatch.setattr("hybridlm.engine.thread.time", Mock(thread_time=clock, monotonic=time.monotonic))

    async def read():
        monkeypatch.setattr(asyncio.get_running_loop(), "call_later", call_later := Mock())
        outputs = threaded.generate(prompt(tokens(9, 1)), greedy(5))
        first = await anext(outputs)
        clock.return_value = busy  # what the reader does with an output is part of the round
        turn.release(100)
        while threaded.stats().running_sequences:
            await asyncio.sleep(0)
        second = asyncio.ensure_future(anext(outputs))
        await asyncio.wrap_future(threaded.thread.between_steps(lambda _: None))
        (((seconds, hand_out), _),) = call_later.call_args_list
        assert (seconds, second.done()) == (rest, False)
        (threaded.shutdown if shuts_down else hand_out)()
        return [len(output.outputs[0].token_ids) for output in (first, await second)]

    assert run(read()) == [1, 5]


@pytest.mark.parametrize("where", ["in a read", "between reads", "closed"])
def test_cancelling_a_task_frees_its_request_within_two_steps(threaded, gate, where):
    outputs = threaded.generate(prompt(tokens(9, 1)), LONG, "a")  # held here, so no reference count closes it

    async def read(started):
        async for _ in outputs:
            started.set()
            if where == "closed":
                return
            if where == "between reads":
                await asyncio.Event().wait()

    async def cancel():
        task = asyncio.create_task(read(started := asyncio.Event()))
        await started.wait()
        await gate.close()
        before = threaded.stats()
        task.cancel()
        await asyncio.wait([task])
        if where == "closed":
            await outputs.aclose()
        gate.is_open.set()
        await until(lambda: not threaded.stats().running_sequences)
        after = threaded.stats()
        await last(threaded.generate(prompt([5]), greedy(1), "a"))  # the id is free too
        return before, after

    before, after = run(cancel())
    assert (before.running_sequences, after.kv_tokens_running) == (1, 0)
    assert after.steps - before.steps <= 2


def test_abort_ends_the_stream_and_frees_the_id(threaded, oracle):
    async def abort():
        outputs = threaded.generate(prompt(tokens(9, 1)), LONG, "a")
        await anext(outputs)
        with pytest.raises(ValueError, match="'a' belongs to an unfinished request"):
            await anext(threaded.generate(prompt([5]), greedy(), "a"))
        await threaded.abort(["unknown", "a"])
        assert threaded.stats().running_sequences == 0
        again = await last(threaded.generate(prompt(tokens(9, 2)), greedy(), "a"))
        return await last(outputs), again

    aborted, again = run(abort())
    assert (aborted.finished, aborted.outputs[0].finish_reason) == (True, "abort")
    oracle.assert_right([again])


def test_a_request_can_be_aborted_while_it_is_tokenized(threaded, monkeypatch):
    building = threading.Event()

    def build_for_ever(factory, *_):
        building.set()
        while not threading.Event().wait(0.002):
            factory._budget.spend()

    monkeypatch.setattr(RequestFactory, "from_prompt", build_for_ever)

    async def abort():
        task = asyncio.create_task(last(threaded.generate("text", greedy(n=2), "a")))
        await until(building.is_set)
        await threaded.abort("a")
        return await task

    output = run(abort())
    assert (output.finished, [each.finish_reason for each in output.outputs]) == (True, ["abort"] * 2)


def test_a_slow_reader_holds_up_nobody_and_piles_up_only_its_answer(threaded, oracle):
    async def lag():
        slow = threaded.generate(prompt(tokens(9, 1)), LONG)
        await anext(slow)
        other = await last(threaded.generate(prompt(tokens(9, 2)), greedy()))
        tracemalloc.start()
        first = threaded.stats().generated_tokens
        while threaded.stats().running_sequences:  # the event loop itself is blocked
            threading.Event().wait(0.01)
        gc.collect()  # empties the interpreter's free lists
        ours = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, f"*/{folder}/*") for folder in ("hybridlm/engine", "asyncio")]
        )
        tracemalloc.stop()
        per_token = sum(trace.size for trace in ours.traces) / (threaded.stats().generated_tokens - first)
        return other, per_token, [output async for output in slow]

    other, bytes_per_token, rest = run(lag())
    oracle.assert_right([other])
    assert bytes_per_token < 60  # a delta for each token would take over 200
    assert len(rest) <= 2 and (len(rest[-1].outputs[0].token_ids), rest[-1].finished) == (900, True)


def test_a_caller_may_change_its_arguments_as_soon_as_it_has_called(threaded):
    async def ask():
        params, given, calls = greedy(), {}, []
        for size in (1, 2, 3):
            params.n = params.max_tokens = size
            given["prompt_token_ids"] = [5] * size
            calls.append(threaded.generate(given, params))
        return await asyncio.gather(*map(last, calls))

    sizes = [(len(out.prompt_token_ids), len(out.outputs), len(out.outputs[0].token_ids)) for out in run(ask())]
    assert sizes == [(1, 1, 1), (2, 2, 2), (3, 3, 3)]


def test_a_dead_engine_is_freed():
    engine = Mock(idle=False, factory=None, model=None, stats=int)
    engine.runner = Mock(name="runner")  # without a name, it and its parts would refer back to the engine
    engine.step.side_effect = lambda: 1 / 0
    threaded, reference = AsyncLLM.around(engine), weakref.ref(engine)
    del engine
    threaded.thread.join(PATIENCE)
    gc.collect()
    assert isinstance(threaded.thread.failure, ZeroDivisionError) and reference() is None


def test_bad_input_is_refused_and_harms_no_other_task(threaded, oracle):
    async def ask():
        calls = [(prompt(tokens(9, 1)), greedy()), (prompt([999]), greedy()), (prompt([5]), {}), (prompt([5]), None, 7)]
        return await asyncio.gather(*(last(threaded.generate(*call)) for call in calls), return_exceptions=True)

    good, *errors = run(ask())
    oracle.assert_right([good])
    for error, cause in zip(errors, ("vocabulary", "SamplingParams", "request_id"), strict=True):
        assert isinstance(error, ValueError) and cause in str(error)


@pytest.mark.parametrize("end", ["death", "shutdown"])
def test_every_waiter_learns_that_the_thread_has_ended(threaded, gate, end):
    fault = OSError("the device fell off the bus")

    async def wait():
        waiters = [asyncio.create_task(last(threaded.generate(prompt(tokens(9, seed)), LONG))) for seed in range(14)]
        await until(lambda: threaded.stats().generated_tokens)
        await gate.close()
        if end == "death":
            gate.fault = fault
        else:
            threaded.thread._commands.put(None)  # what `shutdown` does before it waits
        waiters += map(asyncio.create_task, (threaded.score(prompt([5]), [[6]]), threaded.reset_prefix_cache()))
        await asyncio.sleep(0)
        gate.is_open.set()
        errors = await asyncio.gather(*waiters, return_exceptions=True)
        await threaded.abort("any")
        return errors + await asyncio.gather(last(threaded.generate(prompt([5]))), return_exceptions=True)

    errors = run(wait())
    message = "fell off the bus" if end == "death" else "shut down"
    assert len(errors) == 17 and all(isinstance(error, RuntimeError) and message in str(error) for error in errors)
    assert {error.__cause__ for error in errors} == {fault if end == "death" else None}


def test_several_event_loops_may_call_it_at_once(threaded, oracle):
    def ask(seed):
        return run(last(threaded.generate(prompt(tokens(9, seed)), greedy())))

    with ThreadPoolExecutor(3) as threads:
        oracle.assert_right(list(threads.map(ask, range(6))))


def test_a_dropped_one_ends_its_thread(llm):
    threaded = AsyncLLM.around(llm._core)
    run(last(threaded.generate(prompt([5]), greedy(1))))
    thread, reference = threaded.thread, weakref.ref(threaded)
    del threaded
    gc.collect()
    assert reference() is None and not thread.is_alive()


def test_text_chats_scores_and_the_saved_cache_on_the_demo_model(tmp_path):
    threaded = AsyncLLM("demo", enforce_eager=True, **LIMITS)
    listing = "Product: chair\nColor: blue\nMaterial: oak\nPrice: $60\n"
    chat = [{"role": "system", "content": listing}, {"role": "user", "content": "What is the color?"}]
    choice = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(choice=["red", "blue"]))

    async def ask():
        assert (await last(threaded.chat(chat, choice))).outputs[0].text == "blue"
        red, blue = await threaded.score(chat, iter(["red", "blue"]))
        assert red.logprob < -2 < blue.logprob
        await threaded.save_prefix_cache(tmp_path / "cache")
        await threaded.reset_prefix_cache()
        assert threaded.stats().kv_tokens_used == 0
        await threaded.load_prefix_cache(tmp_path / "cache")
        assert (await last(threaded.chat(chat, choice))).num_cached_tokens == 32
        output = await last(threaded.generate(listing, SamplingParams(max_tokens=1, prompt_logprobs=0)))
        assert (output.prompt, len(output.prompt_logprobs)) == (listing, len(output.prompt_token_ids))

    try:
        run(ask())
    finally:
        threaded.shutdown()
    assert not threaded.thread.is_alive()

"""The order in which lines reach the engine, and how many of them it holds."""

import pytest

from benchmarks.batch import distinct_tokens, shuffled_prompts, write_input
from hybridlm import SamplingParams
from serving.batch.order import prefix_key
from serving.jobs.feeder import Feeder
from serving.openai.body import read_body
from tests.batch.support import EXAMPLE, KETTLE, MARKER, chat, sampled
from tests.photos import image_part


def test_a_shuffled_file_prefills_little_more_than_its_distinct_tokens(job, engine, monkeypatch):
    """The engine is shown only a few lines at a time, as with long prompts, so the order has to be the window's."""
    monkeypatch.setattr("serving.jobs.feeder.MAX_WAITING", 32)
    prompts = shuffled_prompts(20)
    write_input(job.input, prompts, max_tokens=1)
    before = engine.stats().prefill_tokens
    assert job.run() == 0
    computed = engine.stats().prefill_tokens - before
    assert computed <= 1.05 * distinct_tokens(map(engine.model.tokenizer.encode, prompts))
    usages = [body["usage"] for body in job.bodies().values()]
    saved = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert len(usages) == 200 and computed + saved == sum(usage["prompt_tokens"] for usage in usages)
    assert f"{computed:,} prompt tokens computed, {saved:,} saved" in job.out and "200/200" in job.err


def test_a_breakpoint_shares_even_a_short_prefix_and_a_malformed_one_is_an_error_row(job, engine):
    def line(custom_id, question, value):
        return chat(custom_id, [{"text": KETTLE, "cache_control": value}, {"text": question}], max_tokens=1)

    job.write([line("a", "Is it red?", {"type": "ephemeral"}), line("b", "Why?", None), line("c", "Why?", "ephemeral")])
    job.run()
    assert "messages[0].content[0].cache_control must be" in job.rows()[3]["error"]["message"]
    cached = [body["usage"]["prompt_tokens_details"]["cached_tokens"] for body in job.bodies().values()]
    assert sorted(cached) == [0, len(engine.model.tokenizer.encode(f"<|im_start|>user\n{KETTLE}"))]


def test_the_order_follows_the_prompt_and_not_its_spelling():
    def key(content, **fields):
        return prefix_key(
            read_body({"messages": [{"content": content, "role": "user"}], **fields}, is_chat=True), MARKER
        )

    assert key("ab", seed=1) == key(f"a{MARKER}b") == key([{"type": "text", "text": "a"}, {"text": "b"}])
    assert key("abc").startswith(key("ab"))
    assert not key("abc", cache_salt="x").startswith(key("a")) and key("a", tools=[EXAMPLE["tool"]]) != key("a")
    first, second = (key([image_part("data:," + "x" * 10_000 + end), "a"]) for end in "12")
    assert first != second and len(first) < 100


def test_the_batch_stays_full_where_a_window_ends(job, engine):
    job.write(sampled(32))
    steps = []
    for window in (3, 32):
        before = engine.stats().steps
        assert job.run(f"--window={window}") == 0
        steps.append(engine.stats().steps - before)
        job.output.unlink()
    assert steps[0] == steps[1]


class Stub:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def num_queued(requests):
    """Before the first step."""

    def first_step():
        raise InterruptedError

    def submit(requests):
        stats.waiting_sequences += sum(len(request.sequences) for request in requests)
        queued.extend(requests)

    queued, stats = [], Stub(waiting_sequences=0)
    engine = Stub(stats=lambda: stats, submit=submit, step=first_step, abort=len)
    with pytest.raises(InterruptedError):
        next(Feeder(engine).run(Stub(requests=[request]) for request in requests))
    return len(queued)


@pytest.mark.parametrize(
    ("num_tokens", "num_images", "expected"), [(10, 0, 2048), (100_000, 0, 38), (10, 1, 2048), (10, 5000, 8)]
)
def test_the_queue_is_bounded_by_count_and_by_memory(num_tokens, num_images, expected):
    images = [Stub(patches=Stub(nbytes=50 << 20)) for _ in range(num_images)]
    common = {
        "params": SamplingParams(),
        "num_tree_tokens": num_tokens,
        "num_branches": 0,
        "sequences": [Stub(tail=[])],
    }
    requests = (Stub(**common, images=[images[index % num_images]] if images else []) for index in range(5000))
    assert num_queued(requests) == expected


@pytest.mark.parametrize(
    ("num_branches", "question_tokens", "expected"), [(32, 20, 64), (5000, 20, 4), (100_000, 20, 2), (512, 40_000, 2)]
)
def test_a_decision_counts_with_its_branches(num_branches, question_tokens, expected):
    """The first two fill the queue, and the others the memory."""
    sequences = [Stub(tail=range(question_tokens))] * min(num_branches, 512)
    common = {"params": SamplingParams(), "num_tree_tokens": question_tokens + num_branches, "images": []}
    assert num_queued(Stub(**common, num_branches=num_branches, sequences=sequences) for _ in range(100)) == expected


def test_a_task_without_requests_comes_back_at_once(engine):
    tasks = [Stub(requests=[]), Stub(requests=[])]
    assert list(Feeder(engine).run(tasks)) == tasks

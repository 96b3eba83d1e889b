import time

import pytest

from tests.inputs.support import M, ids_of, long_token_tokenizer, make_encoder

HUGE = 40_000_000


@pytest.fixture(scope="module")
def encoder():
    return make_encoder(long_token_tokenizer(), limit=262_143)


def repeat(unit, size=HUGE):
    return unit * (size // len(unit.encode()))


def assert_refused_quickly(encode, argument, cause="max_model_len"):
    """Processor time, so that a busy machine does not fail the test."""
    start = time.process_time()
    with pytest.raises(ValueError, match=cause) as caught:
        encode(argument)
    assert time.process_time() - start < 2
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize("unit", ["the color ", " ", "a" + " " * 63, "—", "🙂", "e\u0301"], ids=lambda s: ascii(s[:9]))
def test_huge_text(encoder, unit):
    assert_refused_quickly(encoder.encode, repeat(unit))


@pytest.mark.parametrize(("unit", "size"), [("the color ", HUGE // 10), ("a" + " " * 63, HUGE // 2)], ids=["a", "b"])
def test_text_that_its_size_alone_does_not_rule_out(encoder, unit, size):
    assert_refused_quickly(encoder.encode, repeat(unit, size))


def test_huge_markers_and_ids(encoder):
    assert_refused_quickly(encoder.encode, repeat(M), "too many")
    assert_refused_quickly(encoder.encode_chat, [{"role": "user", "content": repeat(M)}], "too many")
    assert_refused_quickly(encoder.encode, {"prompt_token_ids": [1] * (HUGE // 8)})


@pytest.mark.parametrize("count", [1, 80_000, 1_000_000])
def test_huge_chats(encoder, count):
    assert_refused_quickly(encoder.encode_chat, [{"role": "user", "content": repeat("word ", HUGE // count)}] * count)


def test_a_huge_number_of_parts(encoder):
    parts = [repeat("word ", HUGE // 250_000)] * 250_000
    assert_refused_quickly(encoder.encode_chat, [{"role": "user", "content": parts}])


def test_huge_tool_arguments(encoder):
    call = {"name": "f", "arguments": '{"a": [' + repeat("1,") + "1]}"}
    assert_refused_quickly(encoder.encode_chat, [{"role": "assistant", "tool_calls": [call]}])


@pytest.mark.parametrize(
    "unit", [" ", "—", " " * 256 + "e\u0301", "<|im_start|>", " " * 77 + "a"], ids=lambda unit: ascii(unit[-3:])
)
def test_text_that_fits_exactly_is_accepted(unit):
    tokenizer = long_token_tokenizer()
    text = "a" + repeat(unit, 150_000)
    ids = ids_of(text, tokenizer)
    assert make_encoder(tokenizer, limit=len(ids)).encode(text + M).token_ids == ids
    with pytest.raises(ValueError, match="max_model_len"):
        make_encoder(tokenizer, limit=len(ids) - 1).encode(text)


def test_text_that_the_template_drops_does_not_count():
    thought = {"role": "assistant", "content": "b", "reasoning_content": repeat("word ")}
    turn = {"role": "user", "content": "a"}
    assert make_encoder(limit=50).encode_chat([turn, thought, turn]).token_ids

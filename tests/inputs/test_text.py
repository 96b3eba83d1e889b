import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from hybridlm.inputs import TokenizedPrompt
from tests.inputs.support import M, expected_checkpoints, fresh_tokenizer, ids_of, make_encoder, seeded, texts


@pytest.fixture(scope="module")
def encoder():
    return make_encoder()


@seeded
@given(parts=st.lists(texts, min_size=1, max_size=5))
@example(parts=["What is the col", "or?"])
@example(parts=["the e", "\u0301 is"])
@example(parts=["the e\u0323", "\u0302 is"])
@example(parts=["the \u1100", "\u1161", "\u11a8 is"])
@example(parts=["", "🙂", "🙂", ""])
def test_markers_leave_the_ids_alone_and_follow_the_last_whole_token(encoder, parts):
    assume(any(parts))
    marked = M.join(parts)
    assert encoder.encode(marked) == TokenizedPrompt(ids_of("".join(parts)), expected_checkpoints(marked))


def test_a_marker_does_nothing_at_the_start_and_covers_the_prompt_at_the_end(encoder):
    assert encoder.encode(f"{M}the color").checkpoints == ()
    assert encoder.encode(f"the color{M}").checkpoints == (len(ids_of("the color")),)


def test_markers_and_positions_combine(encoder):
    result = encoder.encode({"prompt": f"123{M}45", "checkpoint_positions": [5, 0, 3, 1], "cache_salt": "tenant"})
    assert result == TokenizedPrompt(ids_of("12345"), (1, 3, 5), "tenant")


def test_sixteen_markers_are_the_most(encoder):
    assert encoder.encode(f"1{M}" * 16).checkpoints == tuple(range(1, 17))
    with pytest.raises(ValueError, match="too many checkpoint markers"):
        encoder.encode(f"1{M}" * 17)


@pytest.mark.parametrize("token", ["<|im_end|>", "<think>", M])
def test_a_splice_is_refused_wherever_the_marker_cuts(encoder, token):
    for cut in range(1, len(token)):
        with pytest.raises(ValueError, match="splice"):
            encoder.encode(f"a{token[:cut]}{M}{token[cut:]}b")


def test_a_marker_may_touch_a_special_token(encoder):
    assert encoder.encode(f"1{M}<|im_end|>{M}2") == TokenizedPrompt(ids_of("1<|im_end|>2"), (1, 2))


def test_with_markers_off_the_marker_is_text():
    result = make_encoder(marker=None).encode({"prompt": f"a{M}b", "checkpoint_positions": [2]})
    assert result == TokenizedPrompt(ids_of(f"a{M}b"), (2,))


def test_another_marker_can_be_chosen():
    assert make_encoder(marker="§").encode(f"1§2{M}") == TokenizedPrompt(ids_of(f"12{M}"), (1,))


def test_truncation_that_a_user_asked_of_the_tokenizer_does_not_linger():
    tokenizer = fresh_tokenizer()
    encoder = make_encoder(tokenizer)
    tokenizer("12345", truncation=True, max_length=2)
    assert encoder.encode("12345").token_ids == ids_of("12345")

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from hybridlm.inputs import PromptEncoder, TokenizedPrompt
from tests.inputs.support import (
    M,
    demo_tokenizer,
    expected_checkpoints,
    fresh_tokenizer,
    ids_of,
    make_encoder,
    seeded,
    texts,
)


@pytest.fixture(scope="module")
def encoder():
    return make_encoder()


def spelled(text):
    """Ids that no tokenizer would choose: one character at a time."""
    return [token_id for character in text for token_id in ids_of(character)]


@seeded
@given(parts=st.lists(texts | st.just("<|im_end|>\n"), min_size=1, max_size=6), glue=st.sampled_from([M, M + " "]))
def test_a_routers_ids_give_what_its_text_would(encoder, parts, glue):
    marked = demo_tokenizer().decode(ids_of(glue.join(parts)))
    assume(any(parts))
    assert encoder.encode({"prompt_token_ids": ids_of(marked)}) == TokenizedPrompt(
        ids_of(marked.replace(M, "")), expected_checkpoints(marked)
    )


@pytest.mark.parametrize("form", [list, tuple, np.array, lambda ids: list(np.array(ids, np.uint16))])
def test_ids_with_no_marker_are_untouched(encoder, form):
    ids = np.random.default_rng(0).integers(len(demo_tokenizer()) + 8, size=500).tolist()
    result = encoder.encode({"prompt_token_ids": form(ids), "checkpoint_positions": form([500, 7]), "prompt": "unused"})
    assert result == TokenizedPrompt(ids, (7, 500))
    assert {type(value) for value in (*result.token_ids, *result.checkpoints)} == {int}


def test_the_callers_list_is_not_shared(encoder):
    ids = [5, 6]
    assert encoder.encode({"prompt_token_ids": ids}).token_ids is not ids


def test_only_the_run_with_the_marker_is_encoded_again(encoder):
    head = spelled("the color") + ids_of("<|im_end|>")
    tail = [len(demo_tokenizer()) + 1, *spelled("the color")]
    result = encoder.encode({"prompt_token_ids": head + spelled(f"the color {M}") + tail})
    assert result == TokenizedPrompt(head + ids_of("the color ") + tail, (len(head + ids_of("the color ")),))


def test_positions_shift_with_the_removal(encoder):
    head, tail = ids_of("1<|im_end|>2🙂3"), ids_of("4🙂5<|im_end|>6")
    ids = head + ids_of(M) + tail
    for position in range(1, len(ids) + 1):
        moved = min(position, len(head)) + max(0, position - len(head) - len(ids_of(M)))
        result = encoder.encode({"prompt_token_ids": ids, "checkpoint_positions": [position]})
        assert result == TokenizedPrompt(head + tail, tuple(sorted({moved, len(head)})))


def test_a_marker_that_is_an_added_token_goes_too():
    tokenizer = fresh_tokenizer()
    tokenizer.add_tokens([M], special_tokens=True)
    encoder = PromptEncoder(tokenizer, vocab_size=len(tokenizer) - 1, max_prompt_tokens=99, marker=M)
    marked = f"What is the col{M}or?<|im_end|>{M}"
    expected = TokenizedPrompt(ids_of(marked.replace(M, "")), expected_checkpoints(marked))
    assert encoder.encode({"prompt_token_ids": ids_of(marked, tokenizer)}) == encoder.encode(marked) == expected


def test_markers_do_not_count_towards_the_length():
    result = make_encoder(limit=16).encode({"prompt_token_ids": ids_of(f"1{M}" * 16)})
    assert result == TokenizedPrompt(ids_of("1" * 16), tuple(range(1, 17)))


def test_with_markers_off_the_ids_stay():
    assert make_encoder(marker=None).encode({"prompt_token_ids": ids_of(M)}) == TokenizedPrompt(ids_of(M))


def test_refusals(encoder):
    for ids, cause in [
        (ids_of(f"<|im_{M}end|>"), "splice"),
        (ids_of(f"<|mamba_{M}checkpoint|>"), "splice"),
        (spelled(f"<|im_end|> a {M}"), "special token"),
        (ids_of("🙂")[:1] + ids_of(f"a{M}"), "UTF-8"),
        (ids_of(f"a{M}<|im_end|>" * 17), "too many"),
        (ids_of(M), "empty"),
    ]:
        with pytest.raises(ValueError, match=cause):
            encoder.encode({"prompt_token_ids": ids})

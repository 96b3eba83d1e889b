"""Tokenizers for the tests, and an oracle for checkpoints that works on bytes instead of the tokenizer's offsets."""

import json
import tempfile
import unicodedata
from functools import cache
from itertools import accumulate
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

import hybridlm
from hybridlm.inputs import PromptEncoder, load_tokenizer
from hybridlm.inputs.tokenizer import token_bytes
from tests.vision_model import PREPROCESSOR

M = "<|mamba_checkpoint|>"
DEMO = Path(hybridlm.__file__).parent / "demo_model"
SPARE_ROWS = 64

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

# Words, white space, characters of several tokens, and characters that NFC composes, reorders or expands.
FRAGMENTS = [
    *("the", " color", "What", " is", "ing", "12", "?", ".", "<", "|", ">", " ", "  ", "\n", "\n\n", "\t"),
    *("é", "日本", "🙂", "\ufffd", "e", "\u0301", "\u0323", "\u0302", "\u1100", "\u1161", "\u11a8", "\u0958", "\u212a"),
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)


def fresh_tokenizer():
    return load_tokenizer(DEMO, trust_remote_code=False)


@cache
def demo_tokenizer():
    return fresh_tokenizer()


@cache
def long_token_tokenizer():
    """Like Qwen3.5's, it has tokens for runs of up to 128 spaces, and for runs of a three-byte dash."""
    tokenizer = demo_tokenizer()
    vocab = {token: index for index, token in enumerate(t for t in sorted(tokenizer.get_vocab()) if len(t) == 1)}
    merges = [("â", "Ģ"), ("âĢ", "Ķ")]
    merges += [("Ġ" * 2**power,) * 2 for power in range(7)] + [("âĢĶ" * 2**power,) * 2 for power in range(4)]
    for left, right in merges:
        vocab[left + right] = len(vocab)
    from transformers import Qwen3_5Tokenizer

    long = Qwen3_5Tokenizer(vocab=vocab, merges=merges, chat_template=tokenizer.chat_template)
    long.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    return long


def make_encoder(tokenizer=None, *, limit=4095, marker=M, **options):
    tokenizer = tokenizer or demo_tokenizer()
    vocab_size = len(tokenizer) + SPARE_ROWS
    return PromptEncoder(tokenizer, vocab_size=vocab_size, max_prompt_tokens=limit, marker=marker, **options)


def ids_of(text, tokenizer=None):
    return (tokenizer or demo_tokenizer()).encode(text, add_special_tokens=False, verbose=False)


def tokens_before(head, text, tokenizer=None):
    """How many leading tokens of `text` lie wholly within its prefix `head`."""
    tokenizer = tokenizer or demo_tokenizer()
    assert text.startswith(head)
    while _nfc(head) + _nfc(text[len(head) :]) != _nfc(text):
        head = head[:-1]
    ends = accumulate(len(token_bytes(token)) for token in tokenizer.convert_ids_to_tokens(ids_of(text, tokenizer)))
    return sum(end <= len(_nfc(head).encode()) for end in ends)


def expected_checkpoints(marked, tokenizer=None):
    parts = marked.split(M)
    counts = {tokens_before(head, "".join(parts), tokenizer) for head in accumulate(parts[:-1])}
    return tuple(sorted(counts - {0}))


def without_markers(value):
    return json.loads(json.dumps(value).replace(M, ""))


def transformers_pixels(images, preprocessor=PREPROCESSOR):
    """`pixel_values` and `image_grid_thw` from transformers' loader and image processor."""
    from transformers import AutoImageProcessor
    from transformers.image_utils import load_image

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "preprocessor_config.json").write_text(json.dumps(preprocessor))
        processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    output = processor([load_image(image) for image in images])
    return np.asarray(output["pixel_values"]), np.asarray(output["image_grid_thw"])


def _nfc(text):
    return unicodedata.normalize("NFC", text)

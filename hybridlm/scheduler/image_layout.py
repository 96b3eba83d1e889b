"""What a prompt's images mean for its cache keys and its rotary positions.

Both follow from the prompt alone. So no hit, chunk or preemption has any state to carry for them.
"""

import hashlib
from collections.abc import Iterable

import numpy as np

from hybridlm.cache.allocators import Ints
from hybridlm.inputs.images import ImageSpan


def cache_keys(token_ids: list[int], images: Iterable[ImageSpan]) -> list[int]:
    """The ids, with a negative number for each token of an image: 63 fresh bits, drawn from the image's digest.

    The radix tree thus tells two images apart at their first token. Saved caches carry these keys.
    """
    keys = list(token_ids)
    for span in images:
        stream = hashlib.shake_256(span.image.digest).digest(8 * span.image.num_tokens)
        keys[span.start : span.end] = (np.frombuffer(stream, "<i8") | np.iinfo(np.int64).min).tolist()
    return keys


def rotary_shift(images: Iterable[ImageSpan]) -> int:
    """Of the text after these images: an image takes as many positions as its longer side has tokens."""
    return sum(max(span.image.rows, span.image.columns) - span.image.num_tokens for span in images)


def rotary_positions(images: Iterable[ImageSpan], start: int, end: int) -> Ints:
    """Time, height and width, [tokens, 3], of a sequence's tokens from `start` to `end`. For text they are equal."""
    positions = np.arange(start, end, dtype=np.int32)[:, None].repeat(3, axis=1)
    for span in images:
        place, offsets = overlap(span, start, end)
        rows, columns = np.divmod(offsets, span.image.columns)
        positions[place] += np.column_stack([-offsets, rows - offsets, columns - offsets])
        positions[max(0, span.end - start) :] += rotary_shift([span])
    return positions


def overlap(span: ImageSpan, start: int, end: int) -> tuple[Ints, Ints]:
    """The tokens that an image and a run have in common, as offsets in the run and in the image."""
    common = np.arange(max(start, span.start), min(end, span.end), dtype=np.int32)
    return common - start, common - span.start

"""Plans the vision tower's work: an image is encoded in the step that first computes one of its tokens.

A sequence gets the embedding rows of its images at admission, as it gets its pages, so prefill never waits for any.
"""

from collections.abc import Hashable

import numpy as np

from hybridlm.cache import Node
from hybridlm.cache.image_embeddings import EmbeddingCache
from hybridlm.inputs.images import ImageSpan
from hybridlm.scheduler.image_layout import overlap, rotary_positions
from hybridlm.scheduler.limits import Counters
from hybridlm.scheduler.plan import NO_EMBEDDING, Encode, ImageInputs, Plan
from hybridlm.scheduler.sequence import Seat, Sequence


class ImagePlanner:
    def __init__(self, num_rows: int, counters: Counters) -> None:
        self.embeddings = EmbeddingCache(num_rows)
        self._counters = counters

    def to_compute(self, sequence: Sequence, path: list[Node]) -> list[ImageSpan]:
        """The images past the deepest snapshot, to which a sequence that is admitted now moves in this same step."""
        if not sequence.images:
            return []
        start = max((node.end for node in sequence.within_reach(path) if node.snapshot is not None), default=0)
        return [span for span in sequence.images if span.end > start]

    def has_room(self, sequence: Sequence, spans: list[ImageSpan]) -> bool:
        return self.embeddings.has_room(_sizes(sequence, spans))

    def hold(self, seat: Seat, spans: list[ImageSpan]) -> None:
        held = self.embeddings.hold(_sizes(seat.sequence, spans))
        seat.embeddings = {span: held[_key(seat.sequence, span)] for span in spans}

    def release(self, seat: Seat) -> None:
        """Once its prefill has been planned to the end, or given up."""
        for embedding in dict.fromkeys(seat.embeddings.values()):
            self.embeddings.release(embedding, keep=not seat.sequence.private)
        seat.embeddings = {}

    def inputs(self, plan: Plan, seat: Seat, start: int, end: int) -> ImageInputs | None:
        """For a segment of the seat's tokens. Adds the images that it is the first to need to the plan."""
        if not seat.sequence.images:
            return None
        rows = np.full(end - start, NO_EMBEDDING, np.int32)
        for span in seat.sequence.images:
            if span.start < end and start < span.end:
                embedding = seat.embeddings[span]
                if not embedding.encoded:
                    embedding.encoded = True
                    plan.encodes.append(Encode(span.image, embedding.rows))
                    self._counters.images_encoded += 1
                place, offsets = overlap(span, start, end)
                rows[place] = embedding.rows[offsets]
        return ImageInputs(rotary_positions(seat.sequence.images, start, end), rows)


def _sizes(sequence: Sequence, spans: list[ImageSpan]) -> dict[Hashable, int]:
    return {_key(sequence, span): span.image.num_tokens for span in spans}


def _key(sequence: Sequence, span: ImageSpan) -> Hashable:
    """Embeddings are shared among the same sequences as prefixes are."""
    return sequence if sequence.private else sequence.cache_salt, span.image.digest

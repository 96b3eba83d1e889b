"""What the layers are told about a step. All arrays are int32, and their shapes depend on the bucket alone.

The T packed tokens are the decode rows first, then the segments, then padding.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import Backend
from pallas_kernels.convolution import Windows
from pallas_kernels.gated_delta import ChunkTable
from pallas_kernels.gated_delta.replay import Runs
from pallas_kernels.paged_attention import QueryTable, SharedTable


class PoolSizes(NamedTuple):
    pages: int = 0
    slots: int = 0
    ring_rows: int = 0
    ring_length: int = 0
    """0 without ReplaySSM."""
    kv_cache_dtype: str = "auto"


class DecodeRows(NamedTuple):
    """The first R tokens. Past the live rows, the length is 0 and the slot -1."""

    lengths: jax.Array
    slots: jax.Array
    ring_counts: jax.Array
    ring_rows: jax.Array | None = None
    """None without speculation: they are the rows of the page table."""


class Prefill(NamedTuple):
    tokens: jax.Array  # [T], -1 outside the segments
    windows: Windows  # of the decode rows too
    chunks: ChunkTable
    queries: QueryTable
    sampled: jax.Array  # [R], the packed tokens whose logits are wanted
    embedding_rows: jax.Array | None  # [T], -1 for text. None in an engine with no vision tower


class Verification(NamedTuple):
    """A run is a sequence's last token and its drafts. Attention takes each of its tokens as a decode row."""

    tokens: jax.Array  # [T], or -1 for one that the draft layer has left on the device
    draft_places: jax.Array  # [T, 2], the run and the index of such a draft
    runs: Runs
    windows: Windows  # they write no slot, as it is not yet known how far a window moves


class Batch(NamedTuple):
    rows: jax.Array  # [T], rows of the page table
    positions: jax.Array  # [T]
    write_pages: jax.Array  # [T], -1 for none
    decode: DecodeRows
    prefill: Prefill | None
    shared: SharedTable | None  # None in a step of one token
    rotary_positions: jax.Array | None  # [T, 3], or [T, 1] in decode. None with no vision tower: they are `positions`
    verification: Verification | None = None


class StepContext(NamedTuple):
    batch: Batch
    page_table: jax.Array  # [max_num_seqs, max_model_len]
    backend: Backend
    max_drafts: int = 0

    @property
    def windows(self) -> Windows | None:
        """None in a step where each sequence has one token."""
        several = self.batch.prefill or self.batch.verification
        return None if several is None else several.windows

    @property
    def num_decode_rows(self) -> int:
        return len(self.batch.decode.lengths)

    @property
    def live(self) -> jax.Array:
        """[T], false for padding."""
        decoding = self.batch.decode.lengths > 0
        if self.batch.prefill is None:
            return decoding
        return jnp.pad(decoding, (0, len(self.batch.rows) - len(decoding))) | (self.batch.prefill.tokens >= 0)

    def merge(self, decoded: jax.Array, prefilled: jax.Array | None) -> jax.Array:
        """Join kernel outputs, [R or more, H, D] and [T, H, D], by selection: a row that was skipped may hold NaN."""
        count, decoding = self.num_decode_rows, self.batch.decode.lengths[:, None, None] > 0
        if prefilled is None:
            return jnp.where(decoding, decoded, 0)
        # In place, which touches R rows. Padding `decoded` would write all T.
        # Where R is T, `.at[:R].set` has an empty array of indices, on which XLA's partitioner crashes.
        head = jnp.where(decoding, decoded[:count], prefilled[:count]).astype(prefilled.dtype)
        joined = jax.lax.dynamic_update_slice_in_dim(prefilled, head, 0, axis=0)
        return jnp.where(self.live[:, None, None], joined, 0)

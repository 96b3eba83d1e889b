"""The draw in three Pallas launches. Each skips, row by row, what the settings do not ask for, so no host must wait.

The first applies penalties and masks, the second finds the lowest score to keep, and the third adds noise to the blocks
that reach it. With a small top-k, the last two read about k blocks of a row.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import triton
from pallas_kernels.sampling import noise
from pallas_kernels.sampling.pallas_blocks import Listed, list_blocks, own_tile, per_block, read, tile_grid
from pallas_kernels.sampling.rules import (
    BLOCK,
    FLAGS,
    FLOATS,
    LOWEST,
    Settings,
    Tables,
    adjust,
    first_best,
    from_order,
    temper,
    to_order,
)
from pallas_kernels.triton import Ref

_DIGIT_BITS = 4
_NOISE_TILE = 8  # blocks
_MOST_SPLITS = 32
_SCALARS = tuple(name for name in Settings._fields if name != "key")


class _Scores(NamedTuple):
    """[R, V] twice. Only rows with penalties or a mask are written in `edited`."""

    plain: Ref
    edited: Ref

    def read(self, row: jax.Array, settings: Settings, tokens: jax.Array) -> jax.Array:
        scores: jax.Array = lax.cond(
            _is_edited(settings), lambda: read(self.edited, row, tokens), lambda: read(self.plain, row, tokens)
        )
        return scores


def draw(logits: jax.Array, maxima: jax.Array, settings: Settings, tables: Tables, *, interpret: bool) -> jax.Array:
    """logits [R, V]; maxima [R, blocks], from `summarize` -> tokens [R]."""
    rows, vocab_size = logits.shape
    launch = partial(triton.launch, interpret=interpret)
    blocks, words = per_block(logits, jnp.int32), _to_words(settings)
    outputs = [jax.ShapeDtypeStruct(logits.shape, jnp.float32), blocks]
    edited, edited_maxima = launch(_edit, name="sampling_edit", grid=tile_grid(logits), outputs=outputs, warps=8)(
        logits, words, tables
    )
    scores = _Scores(logits, edited)

    outputs = [blocks, *[jax.ShapeDtypeStruct((rows,), jnp.int32)] * 3]
    search = partial(_find_cutoff, interpret=interpret)
    found = launch(search, name="sampling_cutoff", grid=(rows,), outputs=outputs, warps=32)(
        scores, maxima, edited_maxima, words
    )

    splits = min(_MOST_SPLITS, pl.cdiv(vocab_size, _NOISE_TILE * BLOCK))
    outputs = [jax.ShapeDtypeStruct((rows, splits), dtype) for dtype in (jnp.float32, jnp.int32)]
    best, tokens = launch(_draw, name="sampling_draw", grid=(splits, rows), outputs=outputs, warps=4)(
        scores, words, *found
    )
    return first_best(best, tokens)


def _edit(logits_ref: Ref, settings_ref: Ref, tables: Tables, scores_ref: Ref, maxima_ref: Ref) -> None:
    row, blocks, tokens = own_tile()
    settings = _of_row(settings_ref, row)

    @pl.when(_is_edited(settings))
    def _() -> None:
        inside = tokens < logits_ref.shape[1]
        index = jnp.clip(settings.row, 0, tables.biases.shape[0] - 1), tokens
        facts, biases = (triton.load(ref, index, inside & settings.adjusted) for ref in tables[:2])
        words = triton.load(tables.masks, (row, tokens >> 5), inside & settings.constrained)
        allowed = ((words >> (tokens & 31).astype(jnp.uint32)) & 1 == 1) | ~settings.constrained
        scores = jnp.where(inside & allowed, adjust(read(logits_ref, row, tokens), facts, biases, settings), -jnp.inf)
        triton.store(scores_ref, (row, tokens), scores, inside)
        maxima_ref[row, blocks] = to_order(scores).max(axis=1)


def _find_cutoff(
    scores: _Scores,
    plain_maxima_ref: Ref,
    edited_maxima_ref: Ref,
    settings_ref: Ref,
    list_ref: Ref,
    length_ref: Ref,
    cutoff_ref: Ref,
    highest_ref: Ref,
    *,
    interpret: bool,
) -> None:
    """One program for each row. Writes the blocks that hold a kept token, and the orders of the lowest and the best."""
    row = pl.program_id(0)
    settings = _of_row(settings_ref, row)
    maxima = jnp.where(_is_edited(settings), edited_maxima_ref[row, :], plain_maxima_ref[row, :])
    highest = highest_ref[row] = maxima.max()
    read_scores = partial(scores.read, row, settings)
    tile = 64 if len(maxima) >= 1024 else 32  # blocks; with 32 warps, these sizes were found not to spill

    def tempered(values: jax.Array, cutoff: jax.Array | int) -> jax.Array:
        return jnp.where(to_order(values) >= cutoff, temper(values, from_order(highest), settings), -jnp.inf)

    def blocks_above(cutoff: jax.Array, least: jax.Array | float = -jnp.inf) -> Listed:
        return list_blocks(list_ref, row, tempered(from_order(maxima), cutoff) > least, interpret=interpret)

    def search(weigh: Callable[[jax.Array], jax.Array], total: jax.Array, least: jax.Array | float) -> jax.Array:
        """The highest order from which on the weights add up to `total`. Tempered scores up to `least` are below it."""
        best_weights, digits = weigh(from_order(maxima)), jnp.arange(2**_DIGIT_BITS)

        def add_bit(index: jax.Array, order: jax.Array) -> jax.Array:
            tried = order + (1 << (31 - index))
            return jnp.where(jnp.where(maxima >= tried, best_weights, 0).sum() >= total, tried, order)

        # What the best token of each block reaches, all tokens reach.
        floor = lax.fori_loop(0, 32, add_bit, jnp.int32(LOWEST))

        def add_digit(index: jax.Array, order: jax.Array) -> jax.Array:
            """One pass tries all values of the digit."""
            shift = 32 - _DIGIT_BITS * (index + 1)

            def add_tile(sums: jax.Array, tokens: jax.Array) -> jax.Array:
                return _add_sums(sums, order, shift, read_scores(tokens), weigh)

            listed = blocks_above(jnp.maximum(floor, order), least)
            sums = listed.fold(add_tile, jnp.zeros(len(digits), jnp.float32), tile=tile)
            return order + (jnp.where(sums >= total, digits, 0).max() << shift)

        return jnp.maximum(floor, lax.fori_loop(0, 32 // _DIGIT_BITS, add_digit, jnp.int32(LOWEST)))

    def by_count(cutoff: jax.Array) -> jax.Array:
        return jnp.maximum(cutoff, search(jnp.ones_like, settings.top_k.astype(jnp.float32), -jnp.inf))

    def by_mass(cutoff: jax.Array) -> jax.Array:
        def mass(values: jax.Array) -> jax.Array:
            return jnp.exp(tempered(values, cutoff))

        whole = blocks_above(cutoff).fold(
            lambda so_far, tokens: so_far + mass(read_scores(tokens)).sum(), jnp.float32(0), tile=tile
        )
        # Even a whole vocabulary of tokens this unlikely holds less than top-p leaves out.
        least = jnp.log((1 - settings.top_p) * whole / (2 * scores.plain.shape[1]))
        return jnp.maximum(cutoff, search(mass, settings.top_p * whole, least))

    cutoff = jnp.minimum(highest, LOWEST)  # Triton's lowering refuses a branch that returns a constant
    for is_wanted, truncate in ((settings.top_k > 0, by_count), (settings.top_p < 1, by_mass)):
        cutoff = lax.cond(is_wanted, truncate, lambda cutoff: cutoff, cutoff)
    cutoff_ref[row], length_ref[row] = cutoff, blocks_above(cutoff).length


def _add_sums(
    sums: jax.Array, order: jax.Array, shift: jax.Array, scores: jax.Array, weigh: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Add to `sums[digit]` the weights of the scores from `order + (digit << shift)` on, for each digit but 0.

    All digits at once would not fit in the registers.
    """
    orders, weights = to_order(scores), weigh(scores)

    def add(digit: jax.Array, sums: jax.Array) -> jax.Array:
        reached = jnp.where(orders >= order + (digit << shift), weights, 0).sum()
        return jnp.where(jnp.arange(len(sums)) == digit, sums + reached, sums)

    return lax.fori_loop(1, len(sums), add, sums)


def _draw(
    scores: _Scores,
    settings_ref: Ref,
    list_ref: Ref,
    length_ref: Ref,
    cutoff_ref: Ref,
    highest_ref: Ref,
    best_ref: Ref,
    tokens_ref: Ref,
) -> None:
    """The programs of a row share its listed blocks. Each writes its highest noisy score, and that token."""
    split, row = pl.program_id(0), pl.program_id(1)
    settings = _of_row(settings_ref, row)
    cutoff, highest = cutoff_ref[row], from_order(highest_ref[row])

    def add_noise(kept: jax.Array, tokens: jax.Array) -> jax.Array:
        key = noise.fold_in((settings.key[0], settings.key[1]), settings.position)
        return kept + noise.gumbel(key, tokens)

    def keep_better(so_far: tuple[jax.Array, jax.Array], tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        values = scores.read(row, settings, tokens)
        kept = jnp.where(to_order(values) >= cutoff, temper(values, highest, settings), -jnp.inf)
        noisy = lax.cond(settings.temperature > 0, lambda: add_noise(kept, tokens), lambda: kept)
        better = noisy > so_far[0]
        return jnp.where(better, noisy, so_far[0]), jnp.where(better, tokens, so_far[1])

    nothing = jnp.full((_NOISE_TILE, BLOCK), -jnp.inf, jnp.float32), jnp.zeros((_NOISE_TILE, BLOCK), jnp.int32)
    best, tokens = Listed(list_ref, row, length_ref[row]).fold(
        keep_better, nothing, tile=_NOISE_TILE, first=split, stride=best_ref.shape[1]
    )
    best_ref[row, split], tokens_ref[row, split] = best.max(), first_best(best.max(axis=1), first_best(best, tokens))


def _to_words(settings: Settings) -> jax.Array:
    """int32 [R, words], the key last. An array for each setting would cost a launch for each."""
    columns = [getattr(settings, name) for name in _SCALARS] + [settings.key[:, 0], settings.key[:, 1]]
    return jnp.stack([each.astype(jnp.int32) if each.dtype == bool else each.view(jnp.int32) for each in columns], 1)


def _of_row(ref: Ref, row: jax.Array) -> Settings:
    """Scalars, and a pair of them for the key."""
    fields: dict[str, Any] = {"key": [ref[row, len(_SCALARS) + word].astype(jnp.uint32) for word in range(2)]}
    for column, name in enumerate(_SCALARS):
        word = ref[row, column]
        fields[name] = word != 0 if name in FLAGS else word.view(jnp.float32) if name in FLOATS else word
    return Settings(**fields)


def _is_edited(settings: Settings) -> jax.Array:
    return settings.adjusted | settings.constrained

"""The contract of sampling: check the arguments and choose a back end."""

from functools import partial

import jax
import jax.numpy as jnp

from pallas_kernels.checks import Backend, check_array, check_backend
from pallas_kernels.sampling import pallas_draw, pallas_rank, xla
from pallas_kernels.sampling.rules import FLAGS, FLOATS, Ranking, Settings, Tables, mask_words


@partial(jax.jit, static_argnames=("num_ranked", "backend"))
def sample(
    logits: jax.Array, settings: Settings, tables: Tables, *, num_ranked: int, backend: Backend
) -> tuple[jax.Array, Ranking]:
    """Draw a token from each row of `logits`, float32 [R, V], and `rank` it.

    Bias, penalties and masks come first, then temperature, min-p, top-k and top-p. The last two keep every tie of the
    lowest score that they keep. The token is the first one with the highest sum of tempered score and `noise`.

    Sums of probabilities are rounded, so the back ends may differ on a token that lies within rounding of top-p.

    Returns:
        Tokens, int32 [R], which are inside the vocabulary whatever the logits, and 0 where none is allowed.
    """
    _check(logits, num_ranked, backend)
    rows, vocab_size = logits.shape
    for name, column in settings._asdict().items():
        dtype = jnp.bool_ if name in FLAGS else jnp.float32 if name in FLOATS else jnp.int32
        check_array(name, column, *(((rows, 2), jnp.uint32) if name == "key" else ((rows,), dtype)))
    check_array("token_facts", tables.token_facts, (None, vocab_size), jnp.int32)
    check_array("biases", tables.biases, tables.token_facts.shape, jnp.float32)
    check_array("masks", tables.masks, (rows, mask_words(vocab_size)), jnp.uint32)
    counts = settings.num_likeliest
    if backend == "xla":
        tokens = xla.draw(logits, settings, tables)
        return tokens, _cleared(xla.rank(logits, tokens, counts, num_ranked), counts)
    interpret = backend == "interpret"
    summary = pallas_rank.summarize(logits, interpret=interpret)
    tokens = pallas_draw.draw(logits, summary.maxima, settings, tables, interpret=interpret)
    return tokens, _cleared(pallas_rank.rank(logits, summary, tokens, counts, num_ranked, interpret=interpret), counts)


@partial(jax.jit, static_argnames=("num_ranked", "backend"))
def rank(logits: jax.Array, tokens: jax.Array, counts: jax.Array, *, num_ranked: int, backend: Backend) -> Ranking:
    """Rank one token in each row, and list the row's likeliest.

    Args:
        logits: [R, V] float32. A row with any that is not finite has a normalizer of NaN, and no other valid result.
        tokens: [R] int32.
        counts: [R] int32, how many of the likeliest to list. At most `num_ranked` are.
    """
    _check(logits, num_ranked, backend)
    check_array("tokens", tokens, logits.shape[:1], jnp.int32)
    check_array("counts", counts, logits.shape[:1], jnp.int32)
    if backend == "xla":
        return _cleared(xla.rank(logits, tokens, counts, num_ranked), counts)
    interpret = backend == "interpret"
    summary = pallas_rank.summarize(logits, interpret=interpret)
    return _cleared(pallas_rank.rank(logits, summary, tokens, counts, num_ranked, interpret=interpret), counts)


def _cleared(ranking: Ranking, counts: jax.Array) -> Ranking:
    """A back end may leave anything past a row's count."""
    listed = jnp.arange(ranking.top_tokens.shape[1]) < counts[:, None]
    return ranking._replace(
        top_logits=jnp.where(listed, ranking.top_logits, 0), top_tokens=jnp.where(listed, ranking.top_tokens, 0)
    )


def _check(logits: jax.Array, num_ranked: int, backend: Backend) -> None:
    check_backend(backend)
    check_array("logits", logits, (None, None), jnp.float32)
    if not 1 <= num_ranked <= logits.shape[1]:
        raise ValueError(f"num_ranked is {num_ranked}, expected 1 to {logits.shape[1]}, the size of the vocabulary.")

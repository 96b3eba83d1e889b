"""Sampling of one row, by a sort and in float64: the definition that the fast versions are tested against."""

import jax
import numpy as np

from pallas_kernels.sampling.rules import ENDS_REQUEST, FORBIDDEN, IN_PROMPT, OUTPUT_COUNT, Settings, Tables


def edit(logits: np.ndarray, settings: Settings, tables: Tables, index: int) -> np.ndarray:
    """The scores of row `index`. Here and below, `logits` and `settings` are that row's."""
    scores = logits.astype(np.float64)
    if settings.adjusted:
        facts = np.asarray(tables.token_facts[settings.row])
        counts = facts & OUTPUT_COUNT
        scores += np.asarray(tables.biases[settings.row])
        seen = (counts > 0) | (facts & IN_PROMPT > 0)
        scores[seen] *= float(settings.repetition_penalty) ** -np.sign(scores[seen])
        scores -= float(settings.frequency_penalty) * counts + float(settings.presence_penalty) * (counts > 0)
        banned = FORBIDDEN | (ENDS_REQUEST if settings.position < settings.first_end_position else 0)
        scores[facts & banned > 0] = -np.inf
    if settings.constrained:
        allowed = np.unpackbits(np.asarray(tables.masks[index], "<u4").view(np.uint8), bitorder="little")
        scores[allowed[: len(scores)] == 0] = -np.inf
    return scores


def keep(scores: np.ndarray, settings: Settings) -> np.ndarray:
    """Which tokens min-p, top-k and top-p leave, in a row that is not greedy."""
    scores = _ordered(scores)
    best = np.sort(scores)[::-1]
    masses = np.exp((best - best[0]) / float(settings.temperature))
    count = np.sum((masses >= float(settings.min_p)) & (best > -np.inf))
    if 0 < settings.top_k < count:
        count = np.sum(best >= best[settings.top_k - 1])
    if settings.top_p < 1:
        so_far = np.cumsum(masses[:count])
        count = 1 + np.sum(so_far < float(settings.top_p) * so_far[-1])
    return np.asarray(scores >= best[count - 1])


def gumbel(settings: Settings, vocab_size: int) -> np.ndarray:
    key = jax.random.fold_in(jax.random.wrap_key_data(settings.key, impl="threefry2x32"), settings.position)
    return np.asarray(jax.random.gumbel(key, (vocab_size,), np.float32), np.float64)


def draw(scores: np.ndarray, settings: Settings) -> int:
    if settings.temperature == 0 or scores.max() == -np.inf:
        return int(scores.argmax())
    noisy = (scores - scores.max()) / float(settings.temperature) + gumbel(settings, len(scores))
    return int(np.where(keep(scores, settings), noisy, -np.inf).argmax())


def rank(logits: np.ndarray, token: int, count: int) -> tuple[float, int, np.ndarray]:
    """The normalizer, the token's rank, and the likeliest tokens."""
    normalizer = np.logaddexp.reduce(logits.astype(np.float64))
    likeliest = np.argsort(-_ordered(logits), kind="stable")[:count]
    return float(normalizer), 1 + int(np.sum(logits > logits[token])), likeliest


def _ordered(scores: np.ndarray) -> np.ndarray:
    """-0.0 counts as lower than 0.0, as it does in `jax.lax.top_k`."""
    return np.where((scores == 0) & np.signbit(scores), -1e-300, scores.astype(np.float64))

"""Every back end of sampling against the reference, and against recorded draws. One shape serves all quick tests."""

import jax
import numpy as np
import pytest

from benchmarks.sampling import SCENARIOS, count_passes
from pallas_kernels import sampling
from pallas_kernels.sampling import noise, reference
from tests.grid import grid
from tests.kernels.sampling_cases import RECORDED_SETTINGS, VOCAB_SIZE, arguments, recorded_case

NUM_RANKED = 21
# A seed must go on giving the same text. These were drawn by a sampler that added noise to the whole vocabulary.
RECORDED_DRAWS = [
    [3118, 2977, 11299, 300, 12088, 18797, 9233, 10974],
    [16502, 2466, 10919, 9033, 5454, 13533, 10889, 13771],
    [6607, 5033, 3613, 6572, 13054, 4210, 15287, 594],
    [3474, 8886, 4043, 17442, 5465, 11107, 14210, 15661],
    [8238, 3736, 19370, 16419, 16584, 12251, 1040, 2680],
    [13186, 14876, 16712, 7621, 15594, 7304, 6972, 19995],
    [6863, 7909, 17990, 13949, 11947, 14042, 1998, 17273],
    [4447, 18238, 14047, 14679, 12027, 576, 19219, 2279],
    [8043, 40, 6669, 4463, 12419, 289, 9640, 16870],
    [11888, 10691, 9543, 16324, 19147, 12341, 2635, 9404],
    [14518, 15262, 19095, 5171, 12611, 13430, 1453, 10696],
    [14434, 2364, 19648, 7131, 256, 15928, 6151, 10544],
    [13624, 13135, 17907, 9995, 4050, 16591, 8219, 14447],
]


def sample(logits, settings, tables, backend, num_ranked=NUM_RANKED):
    return jax.device_get(sampling.sample(logits, settings, tables, num_ranked=num_ranked, backend=backend))


def of_row(settings, index):
    return jax.tree.map(lambda column: column[index], settings)


def check(logits, settings, tables, backend, num_ranked=NUM_RANKED):
    tokens, ranking = sample(logits, settings, tables, backend, num_ranked)
    for index, row in enumerate(logits):
        own = of_row(settings, index)
        assert tokens[index] == reference.draw(reference.edit(row, own, tables, index), own), index
        normalizer, rank, likeliest = reference.rank(row, tokens[index], min(own.num_likeliest, num_ranked))
        assert ranking.normalizers[index] == pytest.approx(normalizer, abs=1e-5)
        assert ranking.ranks[index] == rank
        rest = [0] * (num_ranked - len(likeliest))
        assert ranking.top_tokens[index].tolist() == [*likeliest, *rest]
        assert ranking.top_logits[index].tolist() == [*row[likeliest], *rest]
    return tokens


@pytest.mark.smoke
def test_seeded_draws_stay_as_recorded(backend):
    draws = [sample(*recorded_case(index), backend)[0].tolist() for index in range(len(RECORDED_SETTINGS))]
    assert draws == RECORDED_DRAWS


def test_a_mix_of_settings_matches_the_reference(backend):
    check(*sampling.example(VOCAB_SIZE), backend)


def test_the_noise_is_that_of_jax_random():
    settings = of_row(sampling.example(1)[1], 3)
    ours = jax.jit(lambda key, position: noise.gumbel(noise.fold_in(key, position), np.arange(VOCAB_SIZE)))
    assert np.array_equal(ours(tuple(settings.key), settings.position), reference.gumbel(settings, VOCAB_SIZE))


def shapes_of_rows():
    """Eight rows of scores. All that truncation may keep lie close together, so that the noise decides."""
    rng = np.random.default_rng(0)
    normal = rng.normal(size=VOCAB_SIZE).astype(np.float32) / 4
    tokens = np.arange(VOCAB_SIZE)
    neighbours = (np.float32(1).view(np.int32) + tokens).astype(np.int32).view(np.float32)
    return [
        normal,
        normal - 30,
        np.round(normal * 32) / 32,
        neighbours,
        np.where(tokens < 7, 0.6 + tokens / 64, np.where(tokens < 3000, 0.5, np.minimum(normal, 0.49))),
        np.where(tokens < 100, normal, normal - 30),
        np.where(tokens < 60, normal, normal - 7),
        np.where(tokens < 150, np.round(normal * 8) / 8, normal - 12),
    ]


@pytest.mark.parametrize(
    "fields",
    grid(
        quick=[{"top_k": 20, "top_p": 0.8}, {"top_k": 129, "top_p": 0.5}, {"top_p": 0.95}],
        full=[
            *({"top_k": top_k} for top_k in (1, 20, 128)),
            {"top_k": 5000, "top_p": 0.93},
            {"top_p": 0.002},
            {"min_p": 0.8},
            {"min_p": 0.7, "top_k": 50, "top_p": 0.9, "temperature": 0.7},
        ],
    ),
    ids=str,
)
def test_truncation_ends_on_the_exact_token(backend, fields):
    """The best score that is dropped gets the highest noise, and the worst that is kept the next highest."""
    logits, settings, tables = arguments(np.float32(shapes_of_rows()), **fields)
    expected = []
    for index, row in enumerate(logits):
        own = of_row(settings, index)
        best, count = np.sort(row)[::-1], reference.keep(row, own).sum()
        edge = [count, count - 1] if count < VOCAB_SIZE else [count - 1]
        by_noise = np.argsort(-reference.gumbel(own, VOCAB_SIZE))
        row[by_noise] = [*best[edge], *np.delete(best, edge)[::-1]]
        expected.append(by_noise[len(edge) - 1])
    tokens = check(logits, settings, tables, backend)
    assert np.mean(tokens == expected) >= 0.5, "most rows must turn on that token"
    if backend == "xla":  # it takes its shortlist only if that suits all rows
        for index, is_random in enumerate(np.eye(len(logits), dtype=np.float32)):
            alone = settings._replace(temperature=settings.temperature * is_random)
            assert sample(logits, alone, tables, backend)[0][index] == tokens[index]


@pytest.mark.parametrize("fields", [{"temperature": 0}, {}, {"top_k": 20, "top_p": 0.9}, {"top_p": 0.9}], ids=str)
def test_masks_that_leave_few_tokens_or_none(backend, fields):
    logits, settings, tables = arguments(sampling.example(VOCAB_SIZE)[0], constrained=True, **fields)
    for index in range(1, len(logits)):
        tables.masks[index, -index:] = 1 << np.arange(index)
    assert check(logits, settings, tables, backend)[0] == 0


def test_ties_among_the_likeliest_go_by_token(backend):
    logits = np.zeros((8, VOCAB_SIZE), np.float32)
    for index, stride in enumerate([1, 2, 127, 128, 129, 1000, 5000], 1):
        logits[index, -1 : -15 * stride : -stride] = 1
        logits[index, 300::stride] += 1
    check(*arguments(logits, temperature=0, num_likeliest=NUM_RANKED + 5), backend)


@pytest.mark.parametrize("fields", [{"temperature": 0}, {}, {"top_k": 20, "top_p": 0.9}], ids=str)
def test_a_logit_that_is_not_finite_spoils_only_its_row(backend, fields):
    logits, settings, tables = arguments(sampling.example(VOCAB_SIZE)[0], num_likeliest=3, **fields)
    sound, _ = sample(logits, settings, tables, backend)
    logits[0, 5], logits[1, -1], logits[2, 700], logits[3], logits[4] = np.nan, np.inf, -np.inf, -np.nan, -np.inf
    tokens, ranking = sample(logits, settings, tables, backend)
    assert np.isnan(ranking.normalizers).tolist() == [True] * 5 + [False] * 3
    assert (tokens[5:] == sound[5:]).all()
    assert all(((each >= 0) & (each < VOCAB_SIZE)).all() for each in (tokens, ranking.top_tokens))


@pytest.mark.slow
@pytest.mark.parametrize(("vocab_size", "num_ranked"), [(1, 1), (257, 257), (4096, 21), (248_320, 21)])
def test_other_vocabularies(backend, vocab_size, num_ranked):
    logits, settings, tables = sampling.example(vocab_size)
    settings = settings._replace(num_likeliest=settings.num_likeliest * 20)
    tokens = check(logits, settings, tables, backend, num_ranked)
    ranking = sampling.rank(logits, tokens, settings.num_likeliest, num_ranked=num_ranked, backend=backend)
    for ours, theirs in zip(ranking, sample(logits, settings, tables, backend, num_ranked)[1], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


@pytest.mark.slow
def test_the_kernels_pass_over_the_logits_a_few_times():
    passes = count_passes(248_320, list(SCENARIOS))
    assert all(1 <= passes[name][kind] < 1.6 for name in ("greedy", "top-k 20, top-p 0.95") for kind in passes[name])
    assert max(max(each.values()) for each in passes.values()) < 24


def test_wrong_arguments_are_named():
    logits, settings, tables = sampling.example(64)
    with pytest.raises(ValueError, match="num_ranked is 65"):
        sample(logits, settings, tables, "xla", 65)
    with pytest.raises(ValueError, match="top_p has dtype int32"):
        sample(logits, settings._replace(top_p=settings.top_k), tables, "xla")
    with pytest.raises(ValueError, match="masks has shape"):
        sample(logits, settings, tables._replace(masks=tables.masks[:, :1]), "xla")

"""What "right" means: the log-probabilities of the same request, run alone with caching off."""

from dataclasses import replace

import jax
import numpy as np

from hybridlm import SamplingParams
from hybridlm.inputs.images.settings import read_settings
from hybridlm.layers.vision import VisionTower
from hybridlm.loading.draft import find_draft_layer
from hybridlm.loading.model_files import ModelFiles
from hybridlm.loading.vision import Vision, find_vision
from hybridlm.loading.weights import read_weights
from hybridlm.models.decoder import Decoder
from hybridlm.models.families import FAMILIES, qwen_vision
from hybridlm.options import Options
from hybridlm.scheduler import Scheduler
from hybridlm.speculation.config import SpeculativeConfig
from hybridlm.speculation.drafter import Drafter
from hybridlm.speculation.policy import Costs
from pallas_kernels import e4m3
from tests.prompts import tokens
from tests.released import RELEASED
from tests.vision_model import released_preprocessor, released_vision_config

DENSE = "qwen3_5"
"""The family of the tiny model, which tests get unless they name one of tests/families."""
VOCAB_SIZE = 256
POISON = 99
"""Its embedding is NaN in the tiny model. `greedy` keeps it out of the answers."""
RING = 4
AMPLE_HOST = 1 << 28
LIMITS = {
    "max_model_len": 1024,
    "max_num_seqs": 12,
    "max_num_batched_tokens": 320,
    "kv_cache_tokens": 2048,
    "num_snapshot_slots": 8,
    "max_logprobs": VOCAB_SIZE,
}
SMALL = {"max_model_len": 120, "kv_cache_tokens": 120, "num_snapshot_slots": 1}


def decoder_shapes(config, dtype):
    """A decoder with no weights."""
    (family,) = (family for family in FAMILIES if config["model_type"] in family.MODEL_TYPES)
    return Decoder(family.decoder_config(config), dtype)


def released_shapes(name, dtype):
    """A decoder and its vision tower or None, with no weights. `name` is a hub id, or a size of dense Qwen3.5."""
    config = RELEASED.get(name) or released_vision_config(name)
    model = decoder_shapes(config, dtype)
    if "vision_config" not in config:
        return model, None
    tower = VisionTower(qwen_vision.tower_config(config, model.config.hidden_size), dtype)
    ids = {"token_id": 248_056, "video_token_id": 248_057}
    return model, Vision(tower, read_settings(released_preprocessor(), {}, tower.config.patch, **ids, max_per_prompt=1))


def stored_weights(folder, *, draft=False):
    """What a float32 engine would load, by name, with the tower if there is one."""
    files = ModelFiles(folder, None)
    tower = getattr(find_vision(files, Options(model=folder), "float32"), "tower", None)
    model = Decoder(files.config, "float32")
    weights = read_weights(model, tower, files, draft=find_draft_layer(files, model) if draft else None)
    return {name: np.array(whole) for name, _, whole in weights}


def assert_same_weights(folder, other, *, draft=False):
    ours, theirs = stored_weights(folder, draft=draft), stored_weights(other, draft=draft)
    assert ours.keys() == theirs.keys()
    for name, weight in ours.items():
        np.testing.assert_array_equal(weight.astype(np.float32), theirs[name].astype(np.float32), err_msg=name)


def greedy(max_tokens=3, **settings):
    defaults = {"temperature": 0, "logprobs": VOCAB_SIZE, "ignore_eos": True, "logit_bias": {POISON: -100}}
    return SamplingParams(max_tokens=max_tokens, **{**defaults, **settings})


def prompt(token_ids, *checkpoints, **keys):
    return {"prompt_token_ids": list(token_ids), "checkpoint_positions": list(checkpoints), **keys}


def generate(llm, prompts, params=None):
    prompts = [item if isinstance(item, dict) else prompt(item) for item in prompts]
    return llm.generate(prompts, params or greedy(), use_tqdm=False)


def push_to_host(llm, ids):
    """For an engine under SMALL limits."""
    generate(llm, [prompt([*ids, 5], len(ids))], greedy(1))
    generate(llm, [prompt(tokens(118, 77), 100)], greedy(1))


def continuation(result, *more):
    """A prompt that carries on after a result's answer."""
    return [*result.prompt_token_ids, *result.outputs[0].token_ids, *more]


def logprob_table(completion):
    """[tokens, vocabulary]"""
    return np.array([[entry[token].logprob for token in range(VOCAB_SIZE)] for entry in completion.logprobs])


def assert_as_recorded(recording, names, results):
    """Against transformers in float32."""
    for name, result in zip(names, results, strict=True):
        assert result.outputs[0].token_ids == recording[f"{name}.tokens"].tolist()
        found, expected = logprob_table(result.outputs[0]), recording[f"{name}.float32"]
        errors = np.abs(found - expected)
        where = f"{name}: at each token, the largest error is {errors.max(1)} and the median {np.median(errors, 1)}"
        np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0, err_msg=where)


def assert_errs_at_most_twice_as_much(recording, names, results):
    """As transformers does in bfloat16."""
    ours, theirs = [], []
    for name, result in zip(names, results, strict=True):
        # Vectors are comparable up to and including the first token that differs.
        count = 1 + np.cumprod(result.outputs[0].token_ids == recording[f"{name}.tokens"])[:-1].sum()
        exact = recording[f"{name}.float32"][:count]
        ours.append(np.abs(logprob_table(result.outputs[0])[:count] - exact))
        theirs.append(np.abs(recording[f"{name}.bfloat16"][:count] - exact))
    ours, theirs = np.concatenate(ours), np.concatenate(theirs)
    assert len(ours) > 3 * len(names)
    assert ours.max() <= 2 * theirs.max()
    assert ours.mean() <= 2 * theirs.mean()


def cached(results):
    return [result.num_cached_tokens for result in results]


def drain(llm):
    """The last output of every request that `llm.engine` holds."""
    outputs = {}
    while llm.engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in llm.engine.step()}
    return outputs


def keep_only_the_largest_buckets(llm):
    """One program of each kind is enough, and each takes seconds to compile."""
    buckets = llm._core.runner.buckets
    del buckets.tokens[:-1], buckets.rows[:-1], buckets.queries[:-1]
    llm._core.runner.buckets = buckets._replace(runs=buckets.runs[-1:])


def as_new(llm, drafts=None, host_bytes=0, **limits):
    """Gives an idle engine a new scheduler and, with a method for `drafts`, a drafter to which they cost nothing."""
    loop = llm._core
    host = loop._limits.host._replace(capacity=host_bytes)
    limits = {"reserves_boundaries": False, "snapshot_interval": 0, "host": host, **limits}
    assert not loop._open, "an earlier test left a request open"
    llm.engine.step()
    loop.scheduler = Scheduler(replace(loop._limits, **limits))
    loop._cached_tokens = loop._generated_tokens = 0
    if drafts:
        speculation = loop.speculation
        speculation.drafter = Drafter(SpeculativeConfig(drafts), Costs(0, 0, 0), speculation.verifier.ready_sizes)
    return llm


def fill_pools_with_nan(llm):
    """Every slot but the zero slot, every page and every ring. The engine must be idle, with an empty cache."""
    runner = llm._core.runner

    def spoil(path, array):
        values = np.full(array.shape, e4m3.NAN_CODE if array.dtype == np.uint8 else np.nan, array.dtype)
        if path[-1].name in ("states", "windows", "hidden"):
            values[0] = 0
        return jax.device_put(values, array.sharding, may_alias=False)

    runner.memory = runner.memory._replace(pools=jax.tree.map_with_path(spoil, runner.memory.pools))


def assert_nothing_is_held(llm):
    llm.reset_prefix_cache()
    stats = llm.stats()
    assert (stats.kv_tokens_used, stats.snapshot_slots_used, stats.host_bytes_used) == (0, 0, 0)
    slots = llm._core.scheduler.cache.slots
    assert slots.num_free == slots.capacity


class Oracle:
    def __init__(self, llm):
        self.llm = llm
        self._known = {}

    def assert_right(self, results):
        """For results of `greedy` settings."""
        assert results
        for result in results:
            for completion in result.outputs:
                assert completion.finish_reason == "length"
                key = tuple(result.prompt_token_ids), len(completion.token_ids)
                if key not in self._known:
                    self._known[key] = generate(self.llm, [key[0]], greedy(key[1]))[0].outputs[0]
                assert completion.token_ids == self._known[key].token_ids
                np.testing.assert_allclose(
                    logprob_table(completion), logprob_table(self._known[key]), atol=1e-3, rtol=0
                )

"""What "right" means: the log-probabilities of the same request, run alone with caching off."""

import jax
import numpy as np

from hybridlm import SamplingParams
from hybridlm.inputs.images.settings import read_settings
from hybridlm.layers.vision import VisionTower
from hybridlm.models import qwen3_5
from hybridlm.models.decoder import Decoder
from hybridlm.models.vision import Vision
from tests.vision_checkpoint import released_preprocessor, released_vision_config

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


def released_shapes(size, dtype):
    """A decoder and its vision tower, with no weights."""
    config = released_vision_config(size)
    model = Decoder(qwen3_5.decoder_config(config), dtype)
    tower = VisionTower(qwen3_5.tower_config(config, model.config.hidden_size), dtype)
    ids = {"token_id": 248_056, "video_token_id": 248_057}
    return model, Vision(tower, read_settings(released_preprocessor(), {}, tower.config.patch, **ids, max_per_prompt=1))


def greedy(max_tokens=3, **settings):
    defaults = {"temperature": 0, "logprobs": VOCAB_SIZE, "ignore_eos": True, "logit_bias": {POISON: -100}}
    return SamplingParams(max_tokens=max_tokens, **{**defaults, **settings})


def prompt(token_ids, *checkpoints, **keys):
    return {"prompt_token_ids": list(token_ids), "checkpoint_positions": list(checkpoints), **keys}


def generate(llm, prompts, params=None):
    prompts = [item if isinstance(item, dict) else prompt(item) for item in prompts]
    return llm.generate(prompts, params or greedy(), use_tqdm=False)


def continuation(result, *more):
    """A prompt that carries on after a result's answer."""
    return [*result.prompt_token_ids, *result.outputs[0].token_ids, *more]


def logprob_table(completion):
    """[tokens, vocabulary]"""
    return np.array([[entry[token].logprob for token in range(VOCAB_SIZE)] for entry in completion.logprobs])


def cached(results):
    return [result.num_cached_tokens for result in results]


def drain(llm):
    """The last output of every request that `llm.engine` holds."""
    outputs = {}
    while llm.engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in llm.engine.step()}
    return outputs


def fill_pools_with_nan(llm):
    """Every slot but the zero slot, every page and every ring. The engine must be idle, with an empty cache."""
    runner = llm._loop.runner

    def spoil(path, array):
        values = np.full(array.shape, np.nan, array.dtype)
        if path[-1].name in ("states", "windows"):
            values[0] = 0
        return jax.numpy.array(values)

    runner.memory = runner.memory._replace(pools=jax.tree.map_with_path(spoil, runner.memory.pools))


def assert_nothing_is_held(llm):
    llm.reset_prefix_cache()
    stats = llm.stats()
    assert (stats.kv_tokens_used, stats.snapshot_slots_used, stats.host_bytes_used) == (0, 0, 0)
    slots = llm._loop.scheduler.cache.slots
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

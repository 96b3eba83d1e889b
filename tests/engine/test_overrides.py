"""`hf_overrides`, and the settings of a config that it is used for, against transformers."""

import json
from pathlib import Path

import numpy as np
import pytest

from hybridlm import LLM
from hybridlm.layers.rotary import frequencies
from hybridlm.loading.convert import convert_model
from hybridlm.loading.model_files import ModelFiles
from hybridlm.options import Options
from tests.engine.support import (
    LIMITS,
    assert_as_recorded,
    cached,
    generate,
    greedy,
    keep_only_the_largest_buckets,
    prompt,
)
from tests.families import VARIANTS, family_config
from tests.prompts import recorded_prompts
from tests.tiny_model import tiny_config, write_model
from tests.vision_model import tiny_vision_config, write_vision_model

pytestmark = pytest.mark.usefixtures("unoptimized")

RECORDED = np.load(Path(__file__).parents[1] / "data" / "transformers_variants.npz")
LONG = recorded_prompts()["long"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
LLAMA3 = family_config("llama")["rope_scaling"]


def read(folder, config, overrides=None):
    return ModelFiles(write_model(folder, config), None, None, overrides).config


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_changed_config_matches_transformers_and_has_a_cache_of_its_own(family_model, make_llm, tmp_path, variant):
    family, overrides = VARIANTS[variant]
    llm = LLM(family_model(family), hf_overrides=overrides, dtype="float32", enforce_eager=True, **LIMITS)
    keep_only_the_largest_buckets(llm)
    results = [generate(llm, [prompt(LONG, 200)], greedy(4, logit_bias=None))[0] for _ in range(2)]
    assert_as_recorded(RECORDED, [f"{variant}.long"] * 2, results)
    assert cached(results) == [0, 300]

    make_llm(family=family).save_prefix_cache(tmp_path)
    with pytest.raises(ValueError, match="saved from another model"):
        llm.load_prefix_cache(tmp_path)


@pytest.mark.parametrize(
    "overrides",
    [
        {"text_config": {"rope_parameters": YARN}},
        {"text_config": {"rope_scaling": YARN}},
        {"rope_parameters": YARN},
        {"rope_scaling": {"type": "yarn", "factor": 4}},
    ],
)
def test_yarn_reaches_the_decoder_however_it_is_spelled_and_lengthens_the_context(tmp_path, overrides):
    config = tiny_config(max_position_embeddings=8192)
    changed = read(tmp_path, config, overrides)
    config["text_config"]["rope_parameters"] |= YARN
    assert changed == read(tmp_path, config)
    assert (changed.max_positions, changed.mixers[1].rotary_base) == (32_768, 1000)


@pytest.mark.parametrize(
    ("overrides", "written"),
    [
        ({"rope_scaling": None}, {"rope_scaling": None}),
        ({"rope_parameters": {"rope_theta": 7}}, {"rope_theta": 7}),
        ({"rope_parameters": {"type": "linear"}}, {"rope_scaling": {"rope_type": "linear", "factor": 8}}),
        ({"rope_parameters": None}, {"rope_scaling": None}),
        ({"text_config": {"rope_parameters": YARN}}, {"rope_scaling": YARN}),
        (
            {"original_max_position_embeddings": 100},
            {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 100}},
        ),
        ({"num_hidden_layers": 1}, {"num_hidden_layers": 1}),
    ],
)
def test_an_override_wins_over_the_file(tmp_path, overrides, written):
    config = family_config("llama")
    assert read(tmp_path, config, overrides) == read(tmp_path, config | written) != read(tmp_path, config)


@pytest.mark.parametrize(
    ("settings", "gain", "rate"),
    [  # what transformers 5.27 computes for the tenth of 16 pairs
        ({}, 1.1386294, 0.013690168),
        ({"attention_factor": 1.5, "truncate": False}, 1.5, 0.013582272),
        ({"mscale": 2, "mscale_all_dim": 1, "beta_fast": 64, "beta_slow": 2}, 1.1217511, 0.010267625),
    ],
)
def test_the_finer_settings_of_yarn(tmp_path, settings, gain, rate):
    scaling = YARN | {"original_max_position_embeddings": 2048} | settings
    attention = read(tmp_path, family_config("llama") | {"rope_scaling": scaling}).mixers[0]
    assert attention.rotary_scaling.gain == pytest.approx(gain, rel=1e-6)
    assert frequencies(32, 1000, attention.rotary_scaling)[9] == pytest.approx(rate, rel=1e-6)


def test_converted_weights_keep_the_overrides(family_model, tmp_path):
    overrides = {"rope_scaling": YARN}
    convert_model(Options(model=family_model("qwen3"), hf_overrides=overrides), tmp_path)
    assert ModelFiles(tmp_path, None).config == ModelFiles(family_model("qwen3"), None, None, overrides).config
    assert json.loads((tmp_path / "config.json").read_text())["rope_parameters"]["factor"] == 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (lambda config: config, "hf_overrides must be a dict"),
        ({"rope_theta": {1, 2}}, "only what JSON can"),
        ({"rope_scaling": "yarn"}, "rope_scaling in config.json must be a JSON object"),
        ({"rope_scaling": {"factor": 4}}, "without a rope_type"),
        ({"vision_config": {"deepstack_visual_indexes": [1]}}, "deepstack_visual_indexes"),
        ({"rope_parameters": {"mrope_interleaved": False}}, "mrope_interleaved"),
    ],
)
def test_overrides_that_cannot_be_served_are_named(tmp_path, overrides, message):
    with pytest.raises(ValueError, match=message):
        LLM(write_vision_model(tmp_path, tiny_vision_config()), hf_overrides=overrides)

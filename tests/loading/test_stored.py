"""What is kept of a quantized model between runs: its fingerprint, its saved caches and its converted weights."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

from hybridlm import LLM
from hybridlm.loading.fingerprint import draft_fingerprint, fingerprint
from hybridlm.loading.model_files import ModelFiles
from hybridlm.loading.narrowing import narrow_while_loading
from hybridlm.loading.weights import load_weights
from hybridlm.models.decoder import Decoder
from hybridlm.runner.device import find_group
from serving.cli import main
from tests.engine.support import SMALL, cached, generate, greedy, prompt
from tests.engine.test_convert import MANIFEST, convert, edit_json
from tests.engine.test_joined_weights import FINGERPRINTS as WIDENED
from tests.families import family_config, family_tensors, write_family
from tests.families.weights import qwen_draft
from tests.loading.checkpoints import (
    LAYOUTS,
    assert_same_values,
    compressed,
    configured,
    loaded,
    narrow_numbers,
    quantized,
    smallest_model,
    write_quantized,
)
from tests.prompts import tokens
from tests.tiny_model import write_model, write_shards

DATA = Path(__file__).parents[1] / "data"
FP8_CACHE = DATA / "prefix_cache_fp8_widened"
"""Saved in float32 after `prompt(tokens(13, 1), 12)`, by a release that widened `write_fp8`'s model while loading."""
FP8_CONVERTED = DATA / "weights_v2_fp8_widened"
"""Converted by the same release, to bfloat16."""
VERSION_3 = DATA / "weights_v3"
"""Converted from `write_mixed`. It never changes: a new version gets a new folder."""
# Of `write_fp8`'s decoder and draft layer, from that release too.
FINGERPRINTS = {
    "float32": (
        "60f4b52e22be1248c1cf5eda6e0f7c32cbc0790e681d3412dfef411f9172b92a",
        "f16fe7b841946fc13a29370768eaa6b60500e09edff3cd33afd50446b206cdf3",
    ),
    "bfloat16": (
        "e5bf111dc4f9e3b93f3f7a626365263c203937c2535196dc77e04b1f27e2a942",
        "42bda0a04bc6278e6a1ab73705b9b7953e1b0962a4772301d00c39d684c022c9",
    ),
}


def write_fp8(folder):
    return write_quantized(folder, *smallest_model(), "fp8_block")[0]


def write_mixed(folder):
    """With each number, and each array that a narrow matrix may have."""
    int4 = {"num_bits": 4, "group_size": 8, "symmetric": False, "actorder": "group"}
    schemes = {
        "mlp": (int4, partial(compressed, bits=4, group=8, symmetric=False, reordered=True)),
        "self_attn": (LAYOUTS["compressed_nvfp4"][0]["config_groups"]["a"]["weights"], LAYOUTS["compressed_nvfp4"][1]),
        "linear_attn": ({"type": "float", "strategy": "channel"}, LAYOUTS["fp8_channel"][1]),
        "embed_tokens|fc": ({"strategy": "channel"}, partial(compressed, bits=8)),
    }
    groups = {key: {"targets": [f"re:.*({key})"], "weights": weights} for key, (weights, _) in schemes.items()}

    def encode(rng, name, shape):
        return next(own for key, (_, own) in schemes.items() if re.search(key, name))(rng, name, shape)

    config, tensors = smallest_model()
    config["quantization_config"] = {"quant_method": "compressed-tensors", "config_groups": groups}
    return write_shards(write_model(folder, config), quantized(tensors, encode)[0])


def fingerprints(folder, devices, dtype):
    model, _, draft = loaded(folder, min(devices, jax.local_device_count()), dtype, draft=True)
    return fingerprint(model), draft_fingerprint(draft)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_fp8_model_has_the_fingerprint_that_it_had_when_it_was_widened(tmp_path, dtype):
    assert fingerprints(write_fp8(tmp_path), 1, dtype) == FINGERPRINTS[dtype]


@pytest.mark.parametrize("devices", [2, 4])
def test_so_it_has_on_several_devices(tmp_path, devices):
    model = loaded(write_family("qwen3_5_moe_fp8", tmp_path), min(devices, jax.local_device_count()), "bfloat16")[0]
    assert fingerprint(model) == WIDENED["qwen3_5_moe_fp8"]


def test_weights_that_were_converted_from_fp8_are_still_that_model():
    assert fingerprints(FP8_CONVERTED, 1, "bfloat16") == FINGERPRINTS["bfloat16"]


@pytest.mark.usefixtures("unoptimized")
def test_a_cache_that_was_saved_from_widened_fp8_opens_and_answers_alike(tmp_path):
    llm = LLM(write_fp8(tmp_path), enforce_eager=True, max_logprobs=256, **SMALL)
    llm.load_prefix_cache(FP8_CACHE)
    later = [*tokens(12, 1), 5]
    results = generate(llm, [later, prompt(later, cache_salt="cold")], greedy(1))
    assert cached(results) == [12, 0]
    hit, cold = ([own.logprob for _, own in sorted(result.outputs[0].logprobs[0].items())] for result in results)
    np.testing.assert_allclose(hit, cold, atol=1e-4)


def test_a_cache_is_refused_under_another_scale_or_format(tmp_path):
    (config, tensors), (settings, encode) = smallest_model(), LAYOUTS["fp8_block"]
    narrow, wide = quantized(tensors, encode)
    narrow["model.language_model.layers.0.mlp.down_proj.weight_scale_inv"] *= 2
    rescaled = write_model(tmp_path / "rescaled", config | {"quantization_config": settings}, narrow)
    twin = write_model(tmp_path / "twin", config, wide)
    for folder, options in ((rescaled, {}), (twin, {"quantization": "int8"}), (twin, {"quantization": "fp8"})):
        with pytest.raises(ValueError, match="saved from another model"):
            LLM(folder, enforce_eager=True, **SMALL, **options).load_prefix_cache(FP8_CACHE)


def test_version_3_keeps_opening(tmp_path):
    kept, source = loaded(VERSION_3, draft=True), loaded(write_mixed(tmp_path), draft=True)
    assert_same_values(kept, source)
    assert narrow_numbers(kept) == narrow_numbers(source) == narrow_numbers(configured(VERSION_3, draft=True))
    assert set(narrow_numbers(kept).values()) == {"int4", "int8", "fp4", "fp8"}


def test_version_3_is_written_as_it_was(tmp_path):
    folder = convert(write_mixed(tmp_path / "source"), tmp_path / "converted")
    ours, kept = (json.loads((own / MANIFEST).read_text()) for own in (folder, VERSION_3))
    assert ours == kept and ours["version"] == 3


def test_converted_experts_stay_narrow_and_no_file_names_the_old_layout(tmp_path):
    source = write_model(tmp_path / "source", family_config("nemotron_h_moe"))
    write_shards(source, quantized(family_tensors("nemotron_h_moe"), LAYOUTS["modelopt_nvfp4"][1])[0])
    (source / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    narrow, wide = convert(source, tmp_path / "narrow"), convert(source, tmp_path / "wide", "--dtype", "float32")
    expected = loaded(source)
    for folder, numbers in ((narrow, narrow_numbers(expected)), (wide, {})):
        modules = loaded(folder, min(2, jax.local_device_count()))
        assert_same_values(modules, expected)
        assert narrow_numbers(modules) == numbers
        assert ModelFiles(folder, None).quantization is None


def test_converting_with_quantization_rounds_as_loading_does(tmp_path, capsys):
    """Also where the engine's dtype is narrower than the checkpoint's."""
    config = family_config("qwen3_next")
    tensors = {
        name: 1.01 * np.float32(own) for name, own in (family_tensors("qwen3_next") | qwen_draft(config)).items()
    }
    source = write_model(tmp_path / "source", config, tensors)
    folder = convert(source, tmp_path / "converted", "--quantization", "int8")
    files = ModelFiles(source, None)
    model = Decoder(files.config, "bfloat16")
    narrow_while_loading(model, "int8", 1, "xla")
    load_weights(model, None, files, "auto", find_group(1))
    assert_same_values(loaded(folder, dtype="bfloat16"), (model, None, None))
    numbers = narrow_numbers(loaded(folder, draft=True))
    assert numbers.items() > narrow_numbers((model, None, None)).items() and numbers["mtp.fc.weight"] == "int8"

    assert main(["convert", str(folder), str(tmp_path / "again"), "--quantization", "fp8"]) == 2
    assert "quantized already, to int8" in capsys.readouterr().err and not (tmp_path / "again").exists()


def edit(key, **changes):
    return edit_json(MANIFEST, lambda own: own["tensors"]["layers.0.mlp.down_proj.weight"][key].update(changes))


@pytest.mark.parametrize(
    "damage",
    [
        edit("narrow", number="int3"),
        edit("narrow", group=16),
        edit("narrow", scale_dtype="float16"),
        edit("crc32", scales=0),
    ],
)
def test_damaged_narrow_weights_are_refused(tmp_path, damage):
    damage(shutil.copytree(VERSION_3, tmp_path / "model"))
    with pytest.raises(ValueError, match=r"Cannot read the weights.*Convert the model again"):
        loaded(tmp_path / "model", draft=True)

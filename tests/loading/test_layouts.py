"""The tensors of quantized checkpoints: what they become, and what is refused."""

import resource
import shutil
from functools import partial

import jax
import ml_dtypes
import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from hybridlm import LLM
from hybridlm.layers.weight import Parameter, Weight
from hybridlm.loading.model_files import ModelFiles
from hybridlm.loading.narrowing import steers
from hybridlm.loading.weights import all_parameters
from tests.engine.support import LIMITS, generate, greedy
from tests.engine.test_parallel import assert_same
from tests.families import WITH_DRAFT_LAYER, family_config, family_tensors, write_vision_moe
from tests.families.weights import qwen_draft
from tests.loading.checkpoints import (
    LAYOUTS,
    assert_same_values,
    fp8,
    gptq,
    gptq_config,
    loaded,
    narrow_numbers,
    quantized,
    write_quantized,
)
from tests.photos import image_prompt, recorded_image_prompts
from tests.tiny_model import write_model
from tests.vision_model import VOCAB_SIZE

DEVICES = min(2, jax.local_device_count())
MLP = "model.layers.1.mlp."


def assert_every_matrix_is_narrow(modules):
    matrices = {name for name, param in all_parameters(*modules).items() if isinstance(param.get_value(), Weight)}
    assert set(narrow_numbers(modules)) == {name for name in matrices if not steers(name) and "patch_embed" not in name}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(("qwen3_next", layout) for layout in ("fp8_block", "gptq_reordered", "modelopt_nvfp4")),
        *(
            ("granite_moe", layout)
            for layout in ("fp8_tensor", "modelopt_block", "compressed_nvfp4", "compressed_int4")
        ),
        *(("nemotron_h_moe", layout) for layout in ("fp8_channel", "compressed_int8_reordered", "gptq")),
        *(("granite", layout) for layout in ("compressed_int8_unpacked", "gptq_int8", "modelopt_one_block")),
        *(("llama", layout) for layout in ("compressed_int4_unpacked", "gptq_v2")),
    ],
)
def test_a_layout_stays_narrow_and_means_its_wide_twin(tmp_path, family, layout):
    config, draft = family_config(family), family in WITH_DRAFT_LAYER
    tensors = family_tensors(family) | (qwen_draft(config) if draft else {})
    narrow, wide = write_quantized(tmp_path, config, tensors, layout)
    odd_shares = family == "granite_moe" and "4" in layout  # its experts have 42 inputs
    modules = loaded(narrow, 1 if odd_shares else DEVICES, draft=draft)
    assert_every_matrix_is_narrow(modules)
    assert_same_values(modules, loaded(wide, draft=draft))


def write_with_tower(tmp_path, layout):
    folder = write_vision_moe(tmp_path / "wide")
    tensors = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    narrow, wide = write_quantized(tmp_path, ModelFiles(folder, None).settings, tensors, layout)
    shutil.copy(folder / "preprocessor_config.json", narrow)
    return narrow, wide


def test_fused_experts_and_a_tower_stay_narrow(tmp_path):
    narrow, wide = write_with_tower(tmp_path, "fp8_block")
    modules = loaded(narrow)
    assert modules[1] is not None
    assert_every_matrix_is_narrow(modules)
    assert_same_values(modules, loaded(wide))


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimized")
def test_a_narrow_tower_sees_what_its_wide_twin_does(tmp_path):
    options = LIMITS | {"dtype": "float32", "max_logprobs": VOCAB_SIZE, "tensor_parallel_size": DEVICES}
    narrow, wide = write_with_tower(tmp_path, "compressed_int4")
    shutil.copytree(wide, narrow, ignore=shutil.ignore_patterns("config.json", "model*"), dirs_exist_ok=True)
    prompts, params = [image_prompt(*recorded_image_prompts()["several"])], greedy(1, logprobs=VOCAB_SIZE)
    assert_same(*(generate(LLM(folder, enforce_eager=True, **options), prompts, params) for folder in (narrow, wide)))


def write_with_one_other(tmp_path, settings, encode, name, other):
    """Qwen3-Next, in which the tensor `name` is encoded by `other`."""
    config = family_config("qwen3_next")
    narrow, wide = quantized(
        family_tensors("qwen3_next"), lambda rng, own, shape: (other if own == name else encode)(rng, own, shape)
    )
    modules = loaded(write_model(tmp_path / "narrow", config | {"quantization_config": settings}, narrow))
    assert_same_values(modules, loaded(write_model(tmp_path / "wide", config, wide)))
    return modules


def left_wide(rng, name, shape):
    values = rng.standard_normal(shape).astype(ml_dtypes.bfloat16)
    return {name: values}, values


def reordered_apart(rng, name, shape):
    tensors, wide = LAYOUTS["gptq_reordered"][1](rng, f"other.{name}", shape)
    return {key.removeprefix("other."): tensor for key, tensor in tensors.items()}, wide


@pytest.mark.parametrize(
    ("layout", "tensor", "other", "widened"),
    [
        ("fp8_block", "experts.5.down_proj", left_wide, "experts.down_proj"),
        ("fp8_block", "shared_expert.up_proj", left_wide, "shared.gate_up_proj"),
        ("gptq_reordered", "experts.5.up_proj", reordered_apart, "experts.gate_up_proj"),
    ],
)
def test_parts_in_different_formats_are_widened_with_a_warning(tmp_path, caplog, layout, tensor, other, widened):
    modules = write_with_one_other(tmp_path, *LAYOUTS[layout], f"{MLP}{tensor}.weight", other)
    assert f"layers.1.mlp.{widened}.weight" not in narrow_numbers(modules)
    assert "layers.1.mlp.shared.down_proj.weight" in narrow_numbers(modules)
    assert f"The first is layers.1.mlp.{widened}.weight" in caplog.text


def test_an_expert_with_a_scheme_of_its_own_is_read_by_that(tmp_path):
    settings, encode = LAYOUTS["gptq"]
    settings = settings | {"dynamic": {r"+:.*1\.mlp\.experts\.5\.down": {"bits": 8}}}
    modules = write_with_one_other(
        tmp_path, settings, encode, f"{MLP}experts.5.down_proj.weight", partial(gptq, bits=8, group=32)
    )
    assert "layers.1.mlp.experts.down_proj.weight" not in narrow_numbers(modules)


@pytest.mark.parametrize(
    ("layout", "other"),
    [
        ("fp8_block", partial(LAYOUTS["fp8_block"][1], dtype=np.float32)),
        ("fp8_tensor", partial(fp8, block=(1, None))),
        ("gptq_reordered", partial(LAYOUTS["gptq_reordered"][1], reordered=False)),
    ],
)
def test_experts_that_one_format_holds_exactly_stay_narrow(tmp_path, layout, other):
    assert_every_matrix_is_narrow(
        write_with_one_other(tmp_path, *LAYOUTS[layout], f"{MLP}experts.5.down_proj.weight", other)
    )


def dropped(suffix):
    return lambda tensors: tensors.pop(f"{MLP}down_proj.{suffix}")


def changed(suffix, change):
    name = f"{MLP}down_proj.{suffix}"
    return lambda tensors: tensors.update({name: np.array(change(tensors.get(name)), order="C")})


def with_one(value):
    def change(scales):
        scales.flat[-1] = value
        return scales

    return change


def write_damaged(folder, layout, damage):
    tensors, _ = quantized(family_tensors("llama"), LAYOUTS[layout][1])
    damage(tensors)
    return write_model(folder, family_config("llama") | {"quantization_config": LAYOUTS[layout][0]}, tensors)


@pytest.mark.parametrize(
    ("layout", "damage", "message"),
    [
        ("fp8_tensor", dropped("weight_scale"), "weight_scale is missing"),
        ("fp8_channel", changed("weight_scale", np.transpose), "weight_scale has shape"),
        ("fp8_channel", changed("weight_scale", np.uint8), "weight_scale is stored as U8"),
        (
            "fp8_tensor",
            changed("weight", lambda codes: codes.view(ml_dtypes.float8_e5m2)),
            "weight is stored as F8_E5M2",
        ),
        ("modelopt_nvfp4", dropped("weight_scale_2"), "weight_scale_2 is missing"),
        ("modelopt_nvfp4", changed("weight_scale", np.float32), "weight_scale is stored as F32"),
        ("modelopt_nvfp4", changed("pre_quant_scale", lambda _: np.ones(4, np.float32)), "pre_quant_scale scales"),
        (
            "compressed_nvfp4",
            changed("weight_global_scale", lambda one: one.repeat(2)),
            "weight_global_scale has shape",
        ),
        ("compressed_int4", dropped("weight_zero_point"), "weight_zero_point is missing"),
        ("compressed_int4", changed("weight_packed", lambda words: words.repeat(2, 1)), "weight_packed has shape"),
        ("compressed_int4", changed("weight_scale", lambda scales: scales[:, :1]), "weight_scale has shape"),
        ("gptq", dropped("scales"), "scales is missing"),
        ("gptq", changed("qzeros", np.transpose), "qzeros has shape"),
        ("gptq_reordered", dropped("g_idx"), "g_idx is missing"),
        ("gptq_reordered", changed("g_idx", np.zeros_like), "g_idx must put 32 inputs in each group"),
    ],
)
def test_a_bad_tensor_is_named_before_any_weight_loads(tmp_path, monkeypatch, layout, damage, message):
    monkeypatch.setattr(Parameter, "fill", lambda *_: pytest.fail("A weight was loaded."))
    with pytest.raises(ValueError, match=f"{MLP}down_proj.{message}"):
        LLM(write_damaged(tmp_path, layout, damage))


@pytest.mark.parametrize(
    ("layout", "damage", "message"),
    [
        ("gptq", changed("qzeros", lambda words: words + 1), "down_proj.weight symmetric"),
        ("gptq", changed("g_idx", np.flip), "g_idx reorders the inputs"),
        ("compressed_int4_unpacked", changed("weight", lambda codes: 2 * codes), "outside the 4 bits"),
        ("fp8_block", changed("weight_scale_inv", with_one(np.nan)), "weight_scale_inv holds a scale that is NaN"),
        ("fp8_channel", changed("weight_scale", with_one(-1)), "weight_scale holds a scale that is NaN"),
        ("gptq", changed("scales", with_one(np.inf)), "scales holds a scale that is NaN"),
        ("modelopt_nvfp4", changed("weight_scale", with_one(np.nan)), "weight_scale holds a scale that is NaN"),
        ("modelopt_nvfp4", changed("weight_scale", with_one(-1)), "weight_scale holds a scale that is NaN"),
        ("modelopt_nvfp4", changed("weight_scale_2", with_one(np.nan)), "weight_scale_2 holds a scale that is NaN"),
        ("compressed_nvfp4", changed("weight_global_scale", with_one(0)), "weight_global_scale holds a scale of 0"),
    ],
)
def test_values_that_contradict_the_config_are_named(tmp_path, layout, damage, message):
    with pytest.raises(ValueError, match=message):
        loaded(write_damaged(tmp_path, layout, damage))


@pytest.mark.parametrize(("layout", "suffix", "factor"), [("gptq", "scales", -1), ("fp8_channel", "weight_scale", 0)])
def test_scales_may_be_zero_and_those_of_integers_negative(tmp_path, layout, suffix, factor):
    usual, other = (
        loaded(write_damaged(tmp_path / str(own), layout, changed(suffix, partial(np.multiply, own))))[0]
        for own in (1, factor)
    )
    expected = factor * usual.layers[1].mlp.down_proj.weight.whole()
    np.testing.assert_array_equal(other.layers[1].mlp.down_proj.weight.whole(), expected)


@pytest.mark.parametrize(("bits", "named", "stored"), [(4, "gptq", 2), (8, "gptq", 2), (4, "gptq_v2", 1)])
def test_symmetric_gptq_may_store_the_zero_points_of_the_other_version(tmp_path, bits, named, stored):
    config = family_config("llama")
    narrow, wide = quantized(family_tensors("llama"), partial(gptq, bits=bits, group=32, version=stored))
    settings = {"quantization_config": gptq_config(bits=bits, checkpoint_format=named)}
    modules = loaded(write_model(tmp_path / "narrow", config | settings, narrow))
    assert_same_values(modules, loaded(write_model(tmp_path / "wide", config, wide)))


@pytest.mark.parametrize(("layout", "stored"), [("gptq", "qweight is stored as I32"), ("modelopt_nvfp4", "as U8")])
def test_quantized_tensors_need_a_scheme(tmp_path, layout, stored):
    tensors, _ = quantized(family_tensors("llama"), LAYOUTS[layout][1])
    with pytest.raises(ValueError, match=f"{stored}, but the model names no quantization.*hf_quant_config.json"):
        LLM(write_model(tmp_path, family_config("llama"), tensors))


def test_a_packed_head_of_its_own_is_not_taken_for_a_tied_one(tmp_path):
    config = family_config("granite")
    assert config["tie_word_embeddings"]
    tensors = family_tensors("granite")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    with pytest.raises(ValueError, match="Set tie_word_embeddings to false"):
        loaded(write_quantized(tmp_path, config, tensors, "gptq")[0])


def test_many_experts_load_with_few_open_files(tmp_path):
    config = family_config("qwen3_next") | {"num_experts": 128}
    usual, tensors = family_tensors("qwen3_next"), {}
    for name, tensor in usual.items():
        if ".experts.0." in name:
            tensors |= {name.replace(".experts.0.", f".experts.{index}."): tensor for index in range(128)}
        elif ".experts." not in name:
            tensors[name] = np.resize(tensor, (128, tensor.shape[1])) if name.endswith("mlp.gate.weight") else tensor
    narrow, _ = write_quantized(tmp_path, config, tensors, "gptq")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 40, limits[1]))
    try:
        assert_every_matrix_is_narrow(loaded(narrow))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

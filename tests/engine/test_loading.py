"""Layouts of model files, options, pool sizes, and what is refused at start-up."""

import json
import shutil
from dataclasses import replace
from fnmatch import fnmatch

import jax
import numpy as np
import pytest
from flax import nnx
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.numpy import save_file

from hybridlm import LLM, SamplingParams
from hybridlm.loading.model_files import ModelFiles
from hybridlm.loading.weights import size_in_bytes
from hybridlm.models.decoder import Decoder
from hybridlm.models.families import qwen3_5
from hybridlm.options import Options
from hybridlm.runner.device import Device
from hybridlm.runner.programs import pool_sizes
from hybridlm.runner.sizing import fit_limits, pool_bytes, workspace_bytes
from hybridlm.runner.tower_programs import TowerPrograms
from tests.engine.support import LIMITS, generate, greedy, logprob_table, prompt, released_shapes
from tests.prompts import tokens
from tests.tiny_model import long_memory_tensors, released_config, tiny_config, write_model

GIB = 1 << 30
PREFIX = "model.language_model."


def load(folder, **options):
    return LLM(folder, **{**LIMITS, "dtype": "float32", "enforce_eager": True, **options})


def test_a_text_only_model_in_one_float32_file(tmp_path, oracle):
    config = tiny_config()
    write_model(tmp_path, config["text_config"])
    tensors = long_memory_tensors(config, prefix="model.")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"stale": "gone.safetensors"}}')
    save_file({name: values.astype(np.float32) for name, values in tensors.items()}, tmp_path / "model.safetensors")
    oracle.assert_right(generate(load(str(tmp_path)), [tokens(40, 1)]))


def test_embeddings_tied_at_the_top_level_serve_as_the_head(tmp_path):
    tensors = long_memory_tensors(tiny_config(tied=True))
    tied = write_model(tmp_path / "tied", tiny_config(tied=True), tensors)
    tensors["lm_head.weight"] = tensors[PREFIX + "embed_tokens.weight"]
    untied = write_model(tmp_path / "untied", tiny_config(), tensors)
    first, second = (generate(load(folder), [tokens(9, 1)], greedy(1))[0].outputs[0] for folder in (tied, untied))
    np.testing.assert_allclose(logprob_table(first), logprob_table(second), atol=1e-5)


def test_a_hub_id_fetches_the_small_files_and_then_the_shards(tiny_model, oracle, monkeypatch):
    calls = []

    def download(name, *, revision, allow_patterns, cache_dir):
        calls.append((name, revision, cache_dir, any("safetensors" in pattern for pattern in allow_patterns)))
        return str(tiny_model)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    oracle.assert_right(generate(load("someone/model", revision="v2", download_dir="kept"), [tokens(40, 1)]))
    assert calls == [("someone/model", "v2", "kept", False), ("someone/model", "v2", "kept", True)]


@pytest.mark.parametrize("absent", ["video_preprocessor_config.json", "generation_config.json"])
def test_offline_the_hub_cache_needs_only_the_files_that_decide_answers(tiny_model, monkeypatch, absent):
    def download(name, *, revision, allow_patterns, cache_dir):
        if any(fnmatch(absent, pattern) for pattern in allow_patterns):
            raise LocalEntryNotFoundError(f"The cached snapshot lacks {absent}")
        return str(tiny_model)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    if absent == "generation_config.json":
        with pytest.raises(ValueError, match=f"lacks {absent}"):
            ModelFiles("someone/model", None)
    else:
        assert ModelFiles("someone/model", None).shards() == ModelFiles(tiny_model, None).shards()


def test_generation_config_gives_the_settings_of_a_call_that_has_none(tiny_model, tmp_path, oracle):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    file = {"do_sample": True, "top_k": 1, "temperature": 5, "top_p": None, "max_new_tokens": 3, "num_beams": 1}
    (folder / "generation_config.json").write_text(json.dumps(file))
    llm = load(folder)
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1, temperature=5, max_tokens=3)
    llm.get_default_sampling_params().top_k = 0
    expected = generate(oracle.llm, [tokens(9, 1)])[0].outputs[0].token_ids
    by_default, own = (
        llm.generate(prompt(tokens(9, 1)), params, use_tqdm=False)[0].outputs[0].token_ids
        for params in (None, SamplingParams(max_tokens=3, temperature=5, seed=0))
    )
    assert by_default == expected != own

    (folder / "generation_config.json").write_text('{"top_p": 7}')
    with pytest.raises(ValueError, match=r"generation_config\.json.*top_p.*generation_config='vllm'"):
        load(folder)
    assert load(folder, generation_config="vllm").get_default_sampling_params() == SamplingParams()


@pytest.mark.usefixtures("unoptimized")
def test_dummy_weights_need_only_a_config_and_follow_the_seed(tmp_path):
    write_model(tmp_path, tiny_config())
    engines = [load(tmp_path, load_format="dummy", seed=seed) for seed in (1, 1, 2)]
    first, same, other = (logprob_table(generate(llm, [tokens(9, 1)], greedy(1))[0].outputs[0]) for llm in engines)
    assert np.isfinite(first).all() and (first == same).all() and (first != other).any()
    with pytest.raises(ValueError, match="tokenizer"):
        engines[0].generate("text")


@pytest.mark.parametrize(("size", "parameters"), [("0.8B", 752_393_024), ("9B", 8_953_803_264)])
def test_the_released_sizes(size, parameters):
    model = Decoder(qwen3_5.decoder_config(released_config(size)), "bfloat16")
    assert sum(param.size for _, param in nnx.to_flat_state(nnx.state(model))) == parameters


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(PREFIX + "layers.1.self_attn.k_norm.weight"), r"k_norm\.weight is missing"),
        (lambda tensors: tensors.pop("lm_head.weight"), r"lm_head\.weight is missing"),
        (lambda tensors: tensors.update({PREFIX + "norm.weight": np.ones(3, "f")}), r"shape \(3,\).*needs \(64,\)"),
        (lambda tensors: tensors.update({PREFIX + "norm.weight": np.ones(64, "b")}), r"norm\.weight is stored as I8"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, change, message):
    tensors = long_memory_tensors(tiny_config())
    change(tensors)
    with pytest.raises(ValueError, match=message):
        load(write_model(tmp_path, tiny_config(), tensors))


def test_a_truncated_or_missing_shard_is_named(tmp_path):
    write_model(tmp_path, tiny_config(), long_memory_tensors(tiny_config()))
    shard = tmp_path / "model.safetensors-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"Cannot read the weight file .*{shard.name}"):
        load(tmp_path)
    shard.unlink()
    with pytest.raises(ValueError, match=f"{shard.name} is missing"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM.*Qwen3.5, .*Nemotron-H"),
        ({**tiny_config(), "model_type": "jamba"}, "jamba"),
        ({**tiny_config(), "quantization_config": {"quant_method": "awq"}}, "awq quantization"),
        (tiny_config(rope_scaling={"rope_type": "yarn"}), "factor of rope_type='yarn'"),
        (tiny_config(rope_scaling={"type": "dynamic", "factor": 2}), "rope_type='dynamic'.*linear, llama3, yarn"),
        (tiny_config(output_gate_type="relu"), "output_gate_type='relu'"),
        (tiny_config(hidden_size=None), "hidden_size"),
        (tiny_config(num_key_value_heads=4), "num_key_value_heads"),
        (tiny_config(linear_key_head_dim=96), "linear_key_head_dim in config.json is 96"),
        (tiny_config(layer_types=["mamba"] * 3), "layer_types"),
        (tiny_config(intermediate_size=10**10), "too large for the device.*Choose a smaller model"),
        (tiny_config(rms_norm_eps=None), "rms_norm_eps"),
        (tiny_config(linear_conv_kernel_dim=1), "linear_conv_kernel_dim"),
        (tiny_config(attn_output_gate=False), "attn_output_gate"),
        (tiny_config(eos_token_id="2"), "eos_token_id"),
        ([], "JSON object"),
    ],
)
def test_a_config_that_cannot_be_served_is_named(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        load(tmp_path, load_format="dummy")


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"has no config\.json"):
        LLM(tmp_path)
    for name in (tmp_path / "nowhere", "./nowhere", "./modles/nowhere", "~/nowhere"):
        with pytest.raises(ValueError, match=r"^No such folder: .*nowhere") as refusal:
            LLM(name)
        assert "hub" not in str(refusal.value)
    with pytest.raises(ValueError, match="is a file"):
        LLM(write_model(tmp_path, tiny_config()) / "config.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float16"}, "dtype must be one of"),
        ({"kernel_backend": "cuda"}, "kernel_backend"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"max_num_batched_tokens": 1.5}, "max_num_batched_tokens"),
        ({"gpu_memory_utilization": 1.1}, "gpu_memory_utilization"),
        ({"mamba_checkpoint_token": ""}, "mamba_checkpoint_token"),
        ({"enable_prefix_caching": "no"}, "enable_prefix_caching"),
        ({"max_model_len": 8193}, "above the model's 8192"),
        ({"kv_cache_tokens": 10**11}, "pools are too large.*kv_cache_tokens"),
        ({"host_cache_bytes": 1 << 60}, "host_cache_bytes.*more than this machine"),
        ({"mamba_state_cache_interval": -1}, "mamba_state_cache_interval"),
        ({"linear_replayssm_cache_len": 65}, "linear_replayssm_cache_len"),
        ({"limit_mm_per_prompt": {"image": -1}}, "limit_mm_per_prompt"),
        ({"limit_mm_per_prompt": {"images": 0}}, "Did you mean image"),
        ({"mm_processor_kwargs": 5}, "mm_processor_kwargs"),
        ({"enable_lora": True}, "enable_lora=True is not supported"),
        ({"speculative_config": {"method": "eagle"}}, "speculative_config"),
        ({"max_num_seq": 4}, "Did you mean max_num_seqs"),
    ],
)
def test_a_bad_option_is_named(tiny_model, options, message):
    with pytest.raises(ValueError, match=message):
        load(tiny_model, **options)


def test_usual_cpu_pools_take_one_gib_or_what_the_longest_request_needs():
    model = Decoder(qwen3_5.decoder_config(released_config("0.8B")), "float32")
    cpu = Device("cpu", False, 64 * GIB, 64 * GIB)
    limits = fit_limits(Options(model="any"), model, cpu)
    assert 0.9 * GIB < pool_bytes(model, pool_sizes(replace(limits, max_num_seqs=12))) <= GIB
    assert limits.max_model_len == limits.kv_cache_tokens > 8192
    longest = fit_limits(Options(model="any", max_model_len=200_000), model, cpu)
    assert 200_000 <= longest.kv_cache_tokens < 210_000


@pytest.mark.parametrize(("free_gib", "rows"), [(64, 16), (4.3, 14)])
def test_a_cpu_runs_16_sequences_if_memory_allows_and_its_cache_gives_up_nothing(free_gib, rows):
    model = Decoder(qwen3_5.decoder_config(released_config("0.8B")), "float32")
    limits = fit_limits(Options(model="any"), model, Device("cpu", False, 64 * GIB, int(free_gib * GIB)))
    assert (limits.max_num_seqs, limits.num_snapshot_slots, limits.kv_cache_tokens) == (rows, 10, 13_438)


@pytest.mark.parametrize("given", [{"max_num_seqs": 64}, {"num_snapshot_slots": 100}, {"max_model_len": 100_000}])
def test_a_large_size_on_a_cpu_leaves_room_for_the_others(given):
    model = Decoder(qwen3_5.decoder_config(released_config("0.8B")), "float32")
    limits = fit_limits(Options(model="any", **given), model, Device("cpu", False, 64 * GIB, 64 * GIB))
    assert min(limits.max_num_seqs, limits.num_snapshot_slots) >= 4 and limits.max_model_len > 4096


@pytest.mark.parametrize(
    ("gib", "given"),
    [
        (22, {}),
        (22, {"max_model_len": 32_768}),
        (44, {"kv_cache_tokens": 500_000}),
        (79, {"gpu_memory_utilization": 0.1, "kv_cache_tokens": 9000, "num_snapshot_slots": 4}),
    ],
)
def test_open_sizes_shrink_around_what_a_gpu_must_hold(gib, given):
    model = Decoder(qwen3_5.decoder_config(released_config("9B")), "bfloat16")
    limits = fit_limits(Options(model="any", **given), model, Device("gpu", True, gib * GIB, gib * GIB))
    workspace = workspace_bytes(model.config, limits.max_num_batched_tokens, limits.max_num_seqs)
    assert size_in_bytes(model) + pool_bytes(model, pool_sizes(limits)) + workspace < 0.9 * gib * GIB
    assert min(limits.max_num_seqs, limits.num_snapshot_slots) >= 4


@pytest.mark.parametrize(("gib", "longest"), [(28, 4096), (44, 100_000), (79, 262_144)])
def test_the_vision_tower_its_workspace_and_its_embeddings_are_counted(gib, longest):
    model, vision = released_shapes("9B", "bfloat16")
    options = Options(model="any", max_model_len=longest, max_num_seqs=8, max_num_batched_tokens=2048)
    limits = fit_limits(options, model, Device("gpu", True, gib * GIB, gib * GIB), vision)
    total = size_in_bytes([model, vision.tower]) + pool_bytes(model, pool_sizes(limits))
    total += workspace_bytes(model.config, 2048, 8) + TowerPrograms(vision, longest, on_gpu=True).workspace_bytes
    total += limits.embedding_rows * model.config.hidden_size * 2
    assert (0.9 * gib - 0.03) * GIB < total < 0.9 * gib * GIB  # the rest is the page table and the sampler's tables
    assert limits.embedding_rows == max(longest, 4 * 2048)


def test_a_gpu_too_small_for_the_vision_tower_is_told_how_to_do_without():
    model, vision = released_shapes("9B", "bfloat16")
    with pytest.raises(ValueError, match=r"too large.*limit_mm_per_prompt=\{'image': 0\}"):
        fit_limits(Options(model="any"), model, Device("gpu", True, 21 * GIB, 21 * GIB), vision)


def test_vllm_keywords_that_ask_for_nothing_are_accepted():
    keywords = {"seed": None, "max_model_len": -1, "swap_space": 0, "disable_log_stats": True}
    assert Options.from_keywords({"model": "any", **keywords}) == Options(model="any")


def test_64_bit_mode_is_refused(tiny_model):
    with jax.enable_x64(), pytest.raises(ValueError, match="JAX_ENABLE_X64"):
        load(tiny_model)


def test_a_tied_config_with_a_head_of_its_own_is_refused(tmp_path):
    with pytest.raises(ValueError, match="tie_word_embeddings"):
        load(write_model(tmp_path, tiny_config(tied=True), long_memory_tensors(tiny_config())))


@pytest.mark.parametrize("gib", [24, 44, 79])
@pytest.mark.parametrize("given", [{}, {"kv_cache_tokens": 9000}, {"num_snapshot_slots": 3}, {"max_num_seqs": 2}])
def test_gpu_pools_fill_what_the_utilization_leaves(gib, given):
    model = Decoder(qwen3_5.decoder_config(released_config("9B")), "bfloat16")
    limits = fit_limits(Options(model="any", **given), model, Device("gpu", True, gib * GIB, gib * GIB))
    assert (0.9 * gib - 6) * GIB < size_in_bytes(model) + pool_bytes(model, pool_sizes(limits)) < 0.9 * gib * GIB
    assert all(getattr(limits, name) == value for name, value in given.items())


def test_memory_planning_does_not_depend_on_the_snapshot_interval():
    model = Decoder(qwen3_5.decoder_config(released_config("9B")), "bfloat16")
    gpu = Device("gpu", True, 79 * GIB, 79 * GIB)
    sizes = {
        pool_sizes(fit_limits(Options(model="any", mamba_state_cache_interval=interval), model, gpu))
        for interval in (0, 1, 10**9)
    }
    assert len(sizes) == 1

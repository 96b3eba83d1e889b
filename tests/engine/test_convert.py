"""`hybridlm convert`, and the folders that it writes."""

import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from hybridlm import LLM, SamplingParams
from hybridlm.loading.model_files import DEMO_FOLDER
from serving.cli import main
from tests import demo
from tests.engine.support import LIMITS, assert_as_recorded, assert_same_weights, generate, greedy, stored_weights
from tests.families import FAMILIES, write_vision_moe
from tests.prompts import recorded_prompts
from tests.tiny_model import long_memory_tensors, tiny_config, write_model, write_smallest_model

DATA = Path(__file__).parents[1] / "data"
VERSION_1 = DATA / "weights_v1"
"""Converted from the tiny nemotron_h_moe. It never changes: a new version gets a new folder."""
VERSION_2 = DATA / "weights_v2"
"""Converted from `write_smallest_model`, with its draft layer."""
MANIFEST = "hybridlm_weights.json"


def convert(model, folder, *flags):
    assert main(["convert", str(model), str(folder), *flags]) == 0
    return folder


@pytest.mark.usefixtures("unoptimized")
def test_version_1_keeps_opening_on_any_number_of_devices(family_model):
    assert_same_weights(VERSION_1, family_model("nemotron_h_moe"))
    devices = min(2, jax.local_device_count())
    llm = LLM(VERSION_1, tensor_parallel_size=devices, dtype="float32", enforce_eager=True, **LIMITS)
    results = generate(llm, [recorded_prompts()["long"]], greedy(4, logit_bias=None))
    assert_as_recorded(np.load(DATA / "transformers_families.npz"), ["nemotron_h_moe.long"], results)


def test_version_2_keeps_opening_and_reads_the_draft_layer_only_if_asked(tmp_path):
    source = write_smallest_model(tmp_path / "source")
    assert_same_weights(VERSION_2, source, draft=True)
    shutil.copytree(VERSION_2, tmp_path / "partly", ignore=shutil.ignore_patterns("draft_weights"))
    assert_same_weights(tmp_path / "partly", source)
    with pytest.raises(ValueError, match=r"draft_weights.*It is missing"):
        stored_weights(tmp_path / "partly", draft=True)


def test_version_1_says_that_it_lacks_the_draft_layer(tmp_path):
    folder = shutil.copytree(VERSION_2, tmp_path / "old", ignore=shutil.ignore_patterns("draft_weights"))
    tensors = json.loads((folder / MANIFEST).read_text())["tensors"]
    tensors = {name: record for name, record in tensors.items() if not name.startswith("mtp.")}
    edit_json(MANIFEST, lambda manifest: manifest.update(version=1, tensors=tensors))(folder)
    with pytest.raises(ValueError, match=r"needs a draft layer.*converted weights.*Convert the model again"):
        stored_weights(folder, draft=True)


def test_a_source_with_only_a_part_of_the_draft_layer_is_converted_without_it(tmp_path, caplog):
    source = write_model(tmp_path / "source", tiny_config(), long_memory_tensors(tiny_config()))
    assert_same_weights(convert(source, tmp_path / "converted"), source)
    assert "converted without a draft layer" in caplog.text
    with pytest.raises(ValueError, match="Convert the model again"):
        stored_weights(tmp_path / "converted", draft=True)


def test_the_names_of_version_1_stay(family_model, tmp_path):
    """A parameter that is renamed, fused or transposed needs a migration."""
    folders = {family: family_model(family) for family in FAMILIES} | {"vision_moe": write_vision_moe(tmp_path)}
    shapes = {key: {name: [*w.shape] for name, w in stored_weights(folder).items()} for key, folder in folders.items()}
    assert shapes == json.loads((DATA / "weights_v1_shapes.json").read_text())


def test_the_demo_model_keeps_its_tokenizer_and_its_answers(tmp_path):
    folder = convert("demo", tmp_path / "new" / "folder")
    assert not list(folder.rglob("*.safetensors")) and [path.name for path in folder.parent.iterdir()] == ["folder"]
    assert_same_weights(folder, DEMO_FOLDER, draft=True)
    chat = [{"role": "user", "content": "Product: kettle\nColor: red\nMaterial: steel\nWhat is the color?"}]
    llm = LLM(folder, load_format="orbax", enforce_eager=True, **demo.LIMITS)
    (result,) = llm.chat(chat, SamplingParams(temperature=0), chat_template_kwargs={"enable_thinking": False})
    assert (result.outputs[0].text.strip(), result.outputs[0].finish_reason) == ("red", "stop")


def test_a_tower_comes_along_in_several_parts_unless_it_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr("hybridlm.loading.converted._PART_BYTES", 700_000)
    source = write_vision_moe(tmp_path / "source")
    whole = convert(source, tmp_path / "whole")
    assert len(list((whole / "weights").iterdir())) > 1
    assert any(name.startswith("visual.") for name in stored_weights(whole))
    assert_same_weights(whole, source, draft=True)
    text = convert(whole, tmp_path / "text", '--limit-mm-per-prompt={"image": 0}')
    assert set(stored_weights(text)) == {name for name in stored_weights(whole) if not name.startswith("visual.")}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_fp8_is_widened_to_a_given_dtype(family_model, tmp_path, dtype):
    folder = convert(family_model("qwen3_5_moe_fp8"), tmp_path, "--dtype", dtype)
    assert json.loads((folder / MANIFEST).read_text())["version"] == 2
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    name = "layers.0.mlp.experts.up_proj.weight"
    written, exact = stored_weights(folder)[name], stored_weights(family_model("qwen3_5_moe_fp8"))[name]
    assert written.dtype.name == dtype
    np.testing.assert_array_equal(written, exact.astype(written.dtype))


@pytest.mark.parametrize(("draft", "fetched"), [(False, ["weights/*"]), (True, ["weights/*", "draft_weights/*"])])
def test_a_hub_id_fetches_the_converted_weights(monkeypatch, draft, fetched):
    patterns = []

    def download(name, *, allow_patterns, **others):
        patterns.append(allow_patterns)
        return VERSION_2

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert stored_weights("someone/model", draft=draft)
    assert patterns[1:] == [fetched]


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(family_model, tmp_path, capsys, monkeypatch):
    def refused(model, folder, message, *flags):
        assert main(["convert", str(model), str(folder), *flags]) == 2
        assert re.search(message, capsys.readouterr().err)
        assert [path.name for path in tmp_path.rglob("*")] == ["kept"]

    (tmp_path / "kept").write_text("mine")
    refused("demo", tmp_path, "exists already")
    refused("demo", tmp_path / "kept", "exists already")
    refused("demo", tmp_path / "kept" / "below", "Cannot write the converted model")
    refused("demo", tmp_path / "new", "dtype must be one of", "--dtype", "float16")
    refused(tmp_path, tmp_path / "new", "has no config.json")

    def no_space(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("hybridlm.loading.convert.sync", no_space)
    refused(family_model("granite"), tmp_path / "new", "No space left")
    refused("demo", "gs://bucket/model", "must be a local folder")
    assert (tmp_path / "kept").read_text() == "mine"


def test_an_empty_folder_is_filled_where_it_stands(family_model, tmp_path):
    """It may be a mount point, or the working directory."""
    inode = tmp_path.stat().st_ino
    assert_same_weights(convert(family_model("granite"), tmp_path), family_model("granite"))
    assert tmp_path.stat().st_ino == inode


def edit_json(name, change):
    def damage(folder):
        content = json.loads((folder / name).read_text())
        change(content)
        (folder / name).write_text(json.dumps(content))

    return damage


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_a_bit(folder):
    data = bytearray(largest_file(folder).read_bytes())
    data[len(data) // 2] ^= 1
    largest_file(folder).write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_json(MANIFEST, lambda manifest: manifest.update(version=4)), "format version 4.*Upgrade"),
        (edit_json(MANIFEST, lambda manifest: manifest.update(format="other")), "holds no converted weights"),
        (edit_json(MANIFEST, lambda manifest: manifest["tensors"].pop("norm.weight")), r"norm\.weight is missing"),
        (edit_json("config.json", lambda config: config.update(vocab_size=300)), r"config\.json needs \(300, 64\)"),
        (lambda folder: shutil.rmtree(folder / "weights"), "It is missing. Convert the model again"),
        (lambda folder: largest_file(folder).write_bytes(b"short"), "Cannot read the weights.*"),
        (flip_a_bit, "Cannot read the weights"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, damage, message):
    damage(shutil.copytree(VERSION_1, tmp_path / "model"))
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path / "model")


def test_load_format_must_fit_the_folder():
    with pytest.raises(ValueError, match="holds no converted weights"):
        LLM("demo", load_format="orbax")
    with pytest.raises(ValueError, match="holds converted weights, not safetensors"):
        LLM(VERSION_1, load_format="safetensors")

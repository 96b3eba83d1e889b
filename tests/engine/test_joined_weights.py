"""Gate and up are one matrix in memory, and two everywhere else."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hybridlm.layers.mlp import MLPConfig
from hybridlm.loading import converted
from hybridlm.loading.convert import convert_model
from hybridlm.loading.fingerprint import fingerprint
from hybridlm.loading.model_files import CONVERTED_MANIFEST, ModelFiles
from hybridlm.loading.weights import load_weights, parameters, randomize_weights, whole_tensors
from hybridlm.models.decoder import Decoder
from hybridlm.options import Options
from hybridlm.runner.device import find_group
from tests.engine.support import stored_weights

pytestmark = pytest.mark.usefixtures("unoptimized")

DEVICES = min(4, jax.local_device_count())
# Saved caches carry these, from engines that held gate and up apart.
FINGERPRINTS = {
    "granite": "daa55d7a208585da01b14aaf4a67c91fb70679d9bae18f025c3e731e1ed9d2f0",
    "qwen3_5_moe_fp8": "eb00ad7dd9d2ae888f31389a17751f8655091321e2d850ea2a7de5e99efa1456",
}


def loaded(folder, dtype="float32"):
    files = ModelFiles(folder, None)
    model = Decoder(files.config, dtype)
    load_weights(model, None, files, "auto", find_group(DEVICES))
    return model


def assert_holds(model, tensors):
    held = dict(whole_tensors(model))
    assert list(held) == sorted(tensors)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(held[name], tensor.astype(np.float32), err_msg=name)


@pytest.mark.parametrize(
    ("family", "dtype", "owners"),
    [("granite", "float32", ["mlp"]), ("qwen3_5_moe_fp8", "bfloat16", ["mlp.experts", "mlp.shared"])],
)
def test_the_fingerprint_is_that_of_the_separate_matrices(family_model, family, dtype, owners):
    model = loaded(family_model(family), dtype)
    assert {f"layers.0.{owner}.gate_up_proj.weight" for owner in owners} <= parameters(model).keys()
    assert fingerprint(model) == FINGERPRINTS[family]


def test_random_weights_number_gate_and_up_apart():
    mlp = MLPConfig(7).build(3, jnp.float32)
    randomize_weights(mlp, 5, find_group(DEVICES))
    held = dict(whole_tensors(mlp))
    for index, name in enumerate(("down_proj.weight", "gate_proj.weight", "up_proj.weight")):
        shape = held[name].shape
        radius = (3 / shape[1]) ** 0.5
        expected = jax.random.uniform(jax.random.fold_in(jax.random.key(5), index), shape, "float32", -radius, radius)
        np.testing.assert_allclose(held[name], expected, atol=1e-6)


def test_a_pair_in_two_converted_parts_reads_each_part_once(family_model, tmp_path, monkeypatch):
    source, restored, restore = family_model("llama"), [], converted.restore_arrays
    tensors, gate = stored_weights(source), "layers.0.mlp.gate_proj.weight"
    order = list(tensors)
    monkeypatch.setattr(converted, "_PART_BYTES", sum(tensors[name].nbytes for name in order[: order.index(gate) + 1]))
    convert_model(Options(model=source), tmp_path)
    records = json.loads((tmp_path / CONVERTED_MANIFEST).read_text())["tensors"]
    assert (records[gate]["part"], records[gate.replace("gate", "up")]["part"]) == (0, 1)

    monkeypatch.setattr(converted, "restore_arrays", lambda folder: restored.append(folder.name) or restore(folder))
    assert_holds(loaded(tmp_path), tensors)
    assert restored == [str(part) for part in sorted({record["part"] for record in records.values()})]


def test_converted_weights_load_with_gate_and_up_far_apart(family_model, tmp_path, monkeypatch):
    source = family_model("llama")
    tensors = stored_weights(source)
    monkeypatch.setattr(converted, "_PART_BYTES", sum(tensor.nbytes for tensor in tensors.values()) // 2)
    places = {"up_proj": 0, "gate_proj": 2}
    converted.write_weights(tmp_path, sorted(tensors.items(), key=lambda item: places.get(item[0].split(".")[-2], 1)))
    shutil.copy(source / "config.json", tmp_path)
    assert_holds(loaded(tmp_path), tensors)

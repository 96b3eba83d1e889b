"""The tile table: which entry a device gets, that the kernels follow it, and that damage is named."""

import json
import re
from functools import partial

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from pallas_kernels import tiles
from pallas_kernels.tiles import SHIPPED_TABLE, DecodeTiles, Entry, find, read_table, write_table
from tests.kernels.shapes import MODELS, operations


@pytest.mark.parametrize(
    ("device_kind", "gpu"),
    [
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA A100 80GB PCIe", "NVIDIA A100 80GB PCIe"),
        ("NVIDIA A10", "A10"),
        ("NVIDIA RTX A1000", "default"),
        ("cpu", "default"),
    ],
)
def test_the_longest_name_of_whole_words_wins(device_kind, gpu):
    names = ("A10", "NVIDIA A100 80GB PCIe", "default", "A100")
    entries = [Entry(name, "bfloat16", "ssd_decode", "timed", DecodeTiles(32, 32, 4)) for name in names]
    entries.append(entries[0]._replace(gpu=device_kind, dtype="float32"))
    assert find(entries, device_kind, "bfloat16", "ssd_decode").gpu == gpu


def test_a_kernel_is_traced_again_with_the_tiles_of_each_gpu(tmp_path, monkeypatch):
    own = Entry("Z1", "bfloat16", "gated_delta_decode", "timed", DecodeTiles(columns=16, row_programs=8, warps=2))
    entries = read_table(SHIPPED_TABLE)
    write_table(tmp_path / "tiles.json", [*entries, own])
    monkeypatch.setattr(tiles, "SHIPPED_TABLE", tmp_path / "tiles.json")
    function, args, _ = operations(MODELS["0.8B"], "bfloat16")["delta_decode"]

    for name, expected in (("Z2", find(entries, "Z2", own.dtype, own.operation).tiles), ("Z1", own.tiles)):
        with use_abstract_mesh(AbstractMesh((1,), ("device",), abstract_device=AbstractDevice(name, None, "gpu"))):
            traced = str(jax.make_jaxpr(partial(function, backend="pallas"))(*args))
        assert f"grid=({128 // expected.columns}, 16, {expected.row_programs})" in traced
        assert f"num_warps={expected.warps}" in traced


def test_the_shipped_table_is_as_the_sweep_would_write_it(tmp_path):
    write_table(tmp_path / "tiles.json", read_table(SHIPPED_TABLE))
    assert (tmp_path / "tiles.json").read_text() == SHIPPED_TABLE.read_text()


def first_entry(**change):
    return lambda rows: json.dumps([rows[0] | change, *rows[1:]])


def first_tiles(**change):
    return lambda rows: first_entry(tiles=rows[0]["tiles"] | change)(rows)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (None, "No such file"),
        (lambda rows: json.dumps(rows)[:-20], "line 1 column"),
        (lambda rows: "{}", "not a list"),
        (lambda rows: json.dumps(rows[1:]), "0 entries for default, bfloat16, gated_delta_scan"),
        (lambda rows: json.dumps([*rows, rows[-1]]), "2 entries for"),
        (lambda rows: json.dumps([*rows[:2], 7]), "entry 3 must have exactly the fields gpu, dtype"),
        (first_entry(gpu=""), "entry 1 has gpu ''"),
        (first_entry(operation=["scan"]), "entry 1 has operation"),
        (first_entry(source="guess"), "source 'guess', expected one of compiler, timed"),
        (first_entry(tiles={"warps": 4}), "`tiles` of entry 1 must have exactly the fields chunk"),
        (first_tiles(columns=24), "columns 24, expected one of 16, 32"),
        (first_tiles(stages=True), "stages True"),
    ],
)
def test_a_damaged_table_is_refused_by_name(tmp_path, damage, message):
    path = tmp_path / "tiles.json"
    if damage:
        path.write_text(damage(json.loads(SHIPPED_TABLE.read_text())))
    with pytest.raises(ValueError, match=f"tile table {re.escape(str(path))}: .*{message}"):
        read_table(path)

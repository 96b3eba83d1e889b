"""The prefix cache across a restart."""

import json
import shutil
from pathlib import Path

import pytest

from hybridlm import LLM
from tests.engine.support import (
    AMPLE_HOST,
    LIMITS,
    RING,
    assert_nothing_is_held,
    cached,
    continuation,
    drain,
    generate,
    greedy,
    prompt,
)
from tests.prompts import three_level_tree, tokens
from tests.tiny_model import long_memory_tensors, tiny_config, write_model

VERSION_1 = Path(__file__).parents[1] / "data" / "prefix_cache_v1"
"""Saved in float32 from the tiny model after `warm_for_fixture`. It never changes: a new version gets a new folder."""
TIGHT = {"host_bytes": AMPLE_HOST, "num_snapshot_slots": 2, "max_model_len": 200, "kv_cache_tokens": 200}


def warm_for_fixture(llm):
    generate(llm, [prompt(tokens(41, 1), 12, 40), prompt(tokens(6, 2), 5, cache_salt="tenant")], greedy(1))


def warm(llm):
    """Returns later prompts that hit a marker, a fork, an answer and a salted prefix."""
    for start in (0, 4, 8):
        results = generate(llm, [prompt(ids, forks[0]) for ids, forks in three_level_tree()[start : start + 4 : 2]])
    generate(llm, [prompt(tokens(20, 5), 11, cache_salt="tenant")])
    later = [prompt([*ids[:fork], 5]) for ids, forks in three_level_tree()[::4] for fork in forks]
    return [*later, prompt(continuation(results[-1], 5)), prompt(tokens(13, 5), cache_salt="tenant"), tokens(13, 5)]


def one_by_one(llm, prompts):
    return [generate(llm, [item], greedy(1))[0] for item in prompts]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"host_bytes": AMPLE_HOST}, {"host_bytes": AMPLE_HOST}),
        ({**TIGHT, "ring": RING}, TIGHT),
        (TIGHT, {**TIGHT, "num_snapshot_slots": 0, "backend": "pallas"}),
        ({"dtype": "bfloat16", **TIGHT}, {"dtype": "bfloat16", **TIGHT}),
    ],
)
def test_a_restored_cache_hits_as_the_warm_one_does(make_llm, oracle, tmp_path, monkeypatch, before, after):
    monkeypatch.setattr("hybridlm.saved_cache.parts._PART_BYTES", 300_000)
    llm = make_llm(**before)
    later = warm(llm)
    llm.save_prefix_cache(tmp_path / "new" / "cache")
    expected = cached(one_by_one(llm, later))
    assert expected == [37, 104, 37, 82, 37, 120, 129, 11, 0]

    llm = make_llm(**after)
    llm.load_prefix_cache(str(tmp_path / "new" / "cache"))
    results = one_by_one(llm, later)
    assert cached(results) == expected
    if "dtype" not in after:
        oracle.assert_right(results)
    assert_nothing_is_held(llm)


def test_version_1_keeps_opening(llm, oracle):
    llm.load_prefix_cache(VERSION_1)
    later = [[*tokens(12, 1), 5], [*tokens(40, 1), 5], tokens(45, 1), prompt([*tokens(5, 2), 5], cache_salt="tenant")]
    results = one_by_one(llm, later)
    assert cached(results) == [12, 40, 41, 5]
    oracle.assert_right(results)


def test_smaller_pools_take_what_fits_and_say_so(make_llm, oracle, caplog):
    llm = make_llm(max_model_len=30, kv_cache_tokens=30)
    llm.load_prefix_cache(VERSION_1)
    assert "2 of the 5 prefixes" in caplog.text
    results = generate(llm, [[*tokens(12, 1), 5]])
    assert cached(results) == [12]
    oracle.assert_right(results)


def test_a_prefix_loads_although_the_entry_that_holds_its_opening_does_not(make_llm, oracle, tmp_path, monkeypatch):
    monkeypatch.setattr("hybridlm.saved_cache.parts._PART_BYTES", 1)
    llm = make_llm()
    later = [tokens(9, 0) + tokens(12, 1) + tokens(20, seed) for seed in (2, 3)]
    for ids in (tokens(100, 0), tokens(9, 0) + tokens(100, 1), *later):
        generate(llm, [ids], greedy(1))
    llm.save_prefix_cache(tmp_path)
    llm = make_llm(max_model_len=80, kv_cache_tokens=80)
    llm.load_prefix_cache(tmp_path)
    results = one_by_one(llm, [[*ids, 5] for ids in later])
    assert cached(results) == [41, 41]
    oracle.assert_right(results)


def test_saving_and_loading_while_requests_run(make_llm, oracle, tmp_path):
    llm = make_llm(ring=RING, reserves_boundaries=True, max_num_batched_tokens=8)
    for index in range(3):
        llm.engine.add_request(str(index), prompt(tokens(50, index), 20), greedy(9))
    for _ in range(9):
        llm.engine.step()
    llm.save_prefix_cache(tmp_path)
    llm.load_prefix_cache(VERSION_1)
    llm.load_prefix_cache(tmp_path)
    oracle.assert_right(list(drain(llm).values()))
    assert_nothing_is_held(llm)


def test_an_empty_cache_replaces_an_earlier_save(llm, tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "cache")
    (folder / "notes.txt").write_text("mine")
    llm.save_prefix_cache(folder)
    llm.load_prefix_cache(folder)
    assert llm.stats().kv_tokens_used == 0
    assert len(list(folder.iterdir())) == 3
    assert (folder / "notes.txt").read_text() == "mine"


def test_a_save_that_fails_leaves_the_earlier_one_and_the_engine(llm, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    folder = shutil.copytree(VERSION_1, tmp_path / "cache")
    later = warm(llm)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("hybridlm.saved_cache.folder.sync", fail)
        llm.save_prefix_cache(folder)
    assert sorted(path.name for path in folder.iterdir()) == sorted(path.name for path in VERSION_1.iterdir())
    assert cached(generate(llm, later[:1])) == [37]
    llm.load_prefix_cache(folder)
    assert cached(generate(llm, [[*tokens(12, 1), 5]])) == [12]


def test_any_damaged_file_is_refused_and_changes_nothing(llm, tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "cache")
    warm(llm)
    before = llm.stats()
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        whole = path.read_bytes()
        middle = len(whole) // 2
        for damaged in (whole[:middle], whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=f"truncated or corrupt: .*{path.name}"):
                llm.load_prefix_cache(folder)
        path.write_bytes(whole)
    assert llm.stats() == before


def test_what_is_not_ours_is_refused_by_name(llm, make_llm, tmp_path):
    with pytest.raises(ValueError, match="saved with dtype float32, not bfloat16"):
        make_llm(dtype="bfloat16").load_prefix_cache(VERSION_1)
    with pytest.raises(ValueError, match="holds no saved prefix cache"):
        llm.load_prefix_cache(tmp_path / "nowhere")

    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps({**json.loads((VERSION_1 / "manifest.json").read_text()), "version": 5}))
    with pytest.raises(ValueError, match="format version 5"):
        llm.load_prefix_cache(tmp_path)
    manifest.write_text("{}")
    for call in (llm.load_prefix_cache, llm.save_prefix_cache):
        with pytest.raises(ValueError, match="belongs to something else"):
            call(tmp_path)
    with pytest.raises(ValueError, match="is a file"):
        llm.save_prefix_cache(manifest)
    assert manifest.read_text() == "{}"


@pytest.mark.parametrize("change", ["one weight", "rotary base"])
def test_a_save_from_another_model_is_refused(tmp_path, change):
    config = tiny_config()
    tensors = long_memory_tensors(config)
    write_model(tmp_path / "saved", config, tensors)
    if change == "one weight":
        tensors["model.language_model.layers.1.mlp.up_proj.weight"][50, 31] += 1
    else:
        config["text_config"]["rope_parameters"]["rope_theta"] = 1001
    write_model(tmp_path / "other", config, tensors)
    saved, other = (LLM(tmp_path / name, enforce_eager=True, **LIMITS) for name in ("saved", "other"))
    saved.save_prefix_cache(tmp_path / "cache")
    with pytest.raises(ValueError, match="saved from another model"):
        other.load_prefix_cache(tmp_path / "cache")

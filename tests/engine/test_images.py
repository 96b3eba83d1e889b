"""Prompts with images, against the outputs that tests/record_transformers_images.py recorded from transformers."""

import io
import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks import photos as photos_benchmark
from hybridlm import LLM
from hybridlm.engine.startup import start
from hybridlm.inputs import PreprocessedImage
from hybridlm.layers.rotary import interleaved_axes
from hybridlm.options import Options
from hybridlm.scheduler import Scheduler
from serving.cli import main
from tests.engine.support import (
    AMPLE_HOST,
    assert_as_recorded,
    assert_errs_at_most_twice_as_much,
    assert_nothing_is_held,
    cached,
    continuation,
    drain,
    fill_pools_with_nan,
    generate,
    greedy,
    logprob_table,
)
from tests.inputs.support import transformers_pixels
from tests.photos import SLOT, file_bytes, image_prompt, photo, recorded_chat, recorded_image_prompts
from tests.prompts import tokens
from tests.tiny_model import long_memory_tensors
from tests.vision_model import (
    IMAGE_PAD,
    IMAGE_TEXT,
    VOCAB_SIZE,
    tiny_vision_config,
    tower_tensors,
    write_vision_model,
)

DATA = Path(__file__).parents[1] / "data"
RECORDED = np.load(DATA / "transformers_images.npz")
VERSION_2 = DATA / "prefix_cache_v2"
"""Saved in float32 from the tiny vision model after `warm_for_fixture`. It never changes."""
PROMPTS = {name: image_prompt(*parts) for name, parts in recorded_image_prompts().items()}
OPENING, EXPANDED_OPENING = 20, 47
"""The tokens that most of the prompts have in common. Tokens 10 to 38 of the expanded ones are an image."""
PARAMS = greedy(8, logprobs=VOCAB_SIZE, logit_bias=None)
ONE_TOKEN = greedy(1)
SIZES = {
    "max_model_len": 1400,
    "max_num_seqs": 10,
    "max_num_batched_tokens": 400,
    "kv_cache_tokens": 4096,
    "num_snapshot_slots": 8,
    "max_logprobs": VOCAB_SIZE,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision"))


def load(folder, **options):
    return LLM(folder, **{"dtype": "float32", "enforce_eager": True, **SIZES, **options})


@pytest.fixture(scope="module")
def warm_engine(folder):
    return load(folder, enforce_eager=False, compile_in_background=False)


@pytest.fixture(scope="module")
def text_only(folder):
    return load(folder, limit_mm_per_prompt={"image": 0})


@pytest.fixture
def fresh(warm_engine):
    """The engine with an empty cache, zeroed counters and NaN in its pools, under limits up to SIZES."""

    def make(*, host_bytes=0, **limits):
        llm = warm_engine
        loop = llm._core
        llm.engine.step()
        host = loop._limits.host._replace(capacity=host_bytes)
        loop.scheduler = Scheduler(replace(loop._limits, **{"snapshot_interval": 0, "host": host, **limits}))
        fill_pools_with_nan(llm)
        loop.runner.embeddings = jax.numpy.array(np.full(loop.runner.embeddings.shape, np.nan, np.float32))
        return llm

    return make


def assert_matches(names, results):
    for name, result in zip(names, results, strict=True):
        assert result.prompt_token_ids == RECORDED[f"{name}.prompt"].tolist()
    assert_as_recorded(RECORDED, names, results)


def run(llm, *names):
    """Checks the results, and returns their cached-token counts."""
    results = generate(llm, [PROMPTS[name] for name in names], PARAMS)
    assert_matches(names, results)
    return cached(results)


def with_images(name, images, **keys):
    return {**PROMPTS[name], "multi_modal_data": {"image": images}, **keys}


def images_of(name):
    return PROMPTS[name]["multi_modal_data"]["image"]


def warm_for_fixture(llm):
    """The image needs no scaling, so its key does not depend on Pillow."""
    generate(llm, [fixture_prompt(0) | {"checkpoint_positions": [3, 10]}], ONE_TOKEN)


def fixture_prompt(seed, ending=7):
    return image_prompt([*tokens(5, 1), *SLOT, *tokens(2, 2), ending], [photo(64, 96, seed)])


@pytest.mark.parametrize("name", PROMPTS)
def test_cold(fresh, name):
    llm = fresh()
    assert run(llm, name) == [0]
    assert (llm.stats().steps, llm.stats().images_encoded) == (8, len(images_of(name)))


@pytest.mark.parametrize(("name", "budget"), [("one", 1), ("several", 7), ("large", 100)])
def test_images_larger_than_the_budget_are_prefilled_across_steps_and_encoded_once(fresh, name, budget):
    llm = fresh(max_num_batched_tokens=budget)
    run(llm, name)
    assert llm.stats().steps == -(-len(RECORDED[f"{name}.prompt"]) // budget) + 7
    assert llm.stats().images_encoded == len(images_of(name))


def test_candidates_after_images_are_scored_as_transformers_does(fresh):
    llm, answer, expected = fresh(max_num_seqs=1), RECORDED["several.tokens"].tolist(), RECORDED["several.float32"]
    candidates = [[*answer[:depth], other, 5] for depth in (0, 3, 7) for other in (6, 7)]
    for candidate, score in zip(candidates, llm.score(PROMPTS["several"], candidates), strict=True):
        depth = len(candidate) - 2
        assert score.token_logprobs[depth] == pytest.approx(expected[depth, candidate[depth]], abs=1e-3)
    assert llm.stats().images_encoded == len(images_of("several"))
    assert llm.stats().prefill_tokens == len(RECORDED["several.prompt"]) + 7 + 6
    with pytest.raises(ValueError, match=r"Candidate 0: .*image placeholders"):
        llm.score(PROMPTS["several"], [[IMAGE_PAD]])


def test_time_takes_the_frequencies_that_height_and_width_leave():
    assert interleaved_axes(8, (5, 2, 1)).tolist() == [0, 1, 2, 0, 1, 0, 0, 0]


def test_a_chat_and_its_next_turn(fresh):
    llm, messages = fresh(), recorded_chat()
    (first,) = llm.chat(messages[:2], ONE_TOKEN)
    (second,) = llm.chat(messages, PARAMS)
    assert_matches(["chat"], [second])
    assert llm.get_tokenizer().decode(first.prompt_token_ids[second.num_cached_tokens :]).startswith("<|im_start|>ass")
    assert llm.stats().images_encoded == 2


def test_after_a_hit_the_cached_image_is_not_encoded_again(fresh):
    llm = fresh()
    generate(llm, [PROMPTS["one"] | {"checkpoint_positions": [OPENING]}], ONE_TOKEN)
    llm._core.scheduler.images.embeddings.reset()
    assert run(llm, "several") + run(llm, "large") == [EXPANDED_OPENING] * 2
    assert llm.stats().images_encoded == 1 + 2 + 1


def test_a_hit_inside_an_image(fresh):
    llm = fresh(snapshot_interval=60, reserves_boundaries=False)
    generate(llm, [image_prompt(PROMPTS["several"]["prompt_token_ids"][:23], images_of("several")[:2])], ONE_TOKEN)
    for node in next(iter(llm._core.scheduler.cache.forest.roots.values())).descendants():
        if node.end > 60:
            llm._core.scheduler.cache.purge(node)
    llm._core.scheduler.images.embeddings.reset()
    assert run(llm, "several") == [60]
    assert llm.stats().images_encoded == 2 + 2


def test_a_cold_tree_encodes_each_image_once_whatever_precedes_it(fresh):
    llm = fresh()
    assert run(llm, *PROMPTS) == [0, EXPANDED_OPENING, EXPANDED_OPENING + 1, 0, EXPANDED_OPENING + 18]
    assert (llm.stats().steps, llm.stats().images_encoded) == (8, 4)
    assert_nothing_is_held(llm)
    run(llm, "other_opening")
    assert llm.stats().images_encoded == 5


def test_text_beside_images_is_what_an_engine_without_the_tower_gives(fresh, text_only):
    results = generate(fresh(), [PROMPTS["one"], tokens(30, 9), PROMPTS["other_opening"]], PARAMS)
    (alone,) = generate(text_only, [tokens(30, 9)], PARAMS)
    np.testing.assert_allclose(logprob_table(results[1].outputs[0]), logprob_table(alone.outputs[0]), atol=1e-3, rtol=0)
    assert text_only._core.runner.programs.tower is None
    with pytest.raises(ValueError, match="limit_mm_per_prompt allows none"):
        generate(text_only, [PROMPTS["one"]])


def test_an_answer_about_an_image_can_be_continued(fresh):
    llm = fresh()
    (start,) = generate(llm, [PROMPTS["several"]], greedy(3, logit_bias=None))
    (result,) = generate(llm, [image_prompt(continuation(start), images_of("several"))], PARAMS)
    assert cached([result]) == [len(start.prompt_token_ids) + 2]
    expected = RECORDED["several.float32"][3:]
    np.testing.assert_allclose(logprob_table(result.outputs[0])[:5], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("host_bytes", [0, AMPLE_HOST])
def test_preempted_requests_keep_their_positions(fresh, host_bytes):
    llm = fresh(num_snapshot_slots=0, host_bytes=host_bytes)
    for name in ("one", "other_opening"):
        llm.engine.add_request(name, PROMPTS[name], PARAMS)
    llm.engine.step()
    assert llm.stats().running_sequences == 2
    cache = llm._core.scheduler.cache
    cache.take_pages(cache.num_available_pages - 5)  # too few are left for both answers
    outputs = drain(llm)
    assert llm.stats().preemptions > 0
    assert (llm.stats().host_loads > 0) == bool(host_bytes)
    assert_matches(outputs, outputs.values())


@pytest.mark.parametrize("tier", ["device", "host", "saved"])
def test_another_image_behind_the_same_placeholders_never_hits(fresh, tmp_path, tier):
    llm = fresh(**({"num_snapshot_slots": 0, "host_bytes": AMPLE_HOST} if tier == "host" else {}))
    (original,) = images_of("one")
    altered = original.copy()
    altered.paste((255, 0, 0), (200, 120, 203, 123))
    generate(llm, [with_images("one", [altered], checkpoint_positions=[10, OPENING])], ONE_TOKEN)
    if tier == "saved":
        llm.save_prefix_cache(tmp_path)
        llm = fresh()
        llm.load_prefix_cache(tmp_path)
    assert run(llm, "one") == [10]
    assert cached(generate(llm, [with_images("large", [file_bytes(altered), original])])) == [EXPANDED_OPENING]
    assert (llm.stats().host_loads > 0) == (tier == "host")


def test_salts_share_no_embedding(fresh):
    llm = fresh()
    results = generate(llm, [PROMPTS["one"] | {"cache_salt": salt} for salt in "aba"], ONE_TOKEN)
    assert cached(results) == [0, 0, len(results[0].prompt_token_ids) - 1]
    assert llm.stats().images_encoded == 2


def test_a_router_may_send_patches_and_expanded_placeholders(fresh):
    llm = fresh()
    for name in ("several", "large"):
        images = PreprocessedImage.split(*transformers_pixels(images_of(name)))
        results = generate(llm, [image_prompt(RECORDED[f"{name}.prompt"], images, EXPANDED_OPENING)], PARAMS)
        assert_matches([name], results)
    assert cached(results) == [EXPANDED_OPENING]


def test_patches_that_overflow_the_tower_fail_their_own_request_alone(fresh):
    llm = fresh()
    huge = PreprocessedImage(np.full((16, 1536), 3e38, np.float32), (1, 4, 4))
    results = generate(llm, [with_images("several", [*images_of("several")[:2], huge]), PROMPTS["several"]], PARAMS)
    assert results[0].outputs[0].finish_reason == "error"
    assert_matches(["several"], results[1:])
    assert_nothing_is_held(llm)


def test_the_repetition_penalty_counts_the_placeholder_as_in_the_prompt(fresh):
    params = greedy(1, repetition_penalty=4, logit_bias={IMAGE_PAD: 100, 7: 50})
    assert generate(fresh(), [PROMPTS["one"]], params)[0].outputs[0].token_ids == [7]


def test_no_size_or_form_of_image_compiles_after_warm_up(fresh, caplog):
    llm = fresh()
    images = [photo(*size) for size in ((8, 8), (256, 256), (260, 290), (2000, 10), (700, 700))]
    images += PreprocessedImage.split(*transformers_pixels(images[1:3]))
    before = llm.stats().compilations
    with jax.log_compiles():
        generate(llm, [image_prompt(SLOT, [image]) for image in images])
    assert (llm.stats().compilations, llm.stats().images_encoded) == (before, len(images))
    assert "Compiling" not in caplog.text


def test_bfloat16_errs_no_more_than_twice_as_much_as_transformers(folder):
    llm = load(folder, dtype="bfloat16", max_num_batched_tokens=128)
    names = ["one", "several", "other_opening", "ends_in_image"]
    assert_errs_at_most_twice_as_much(RECORDED, names, generate(llm, [PROMPTS[name] for name in names], PARAMS))


def test_version_2_keeps_opening(fresh):
    (cold,) = generate(fresh(), [fixture_prompt(0, ending=8)], PARAMS)
    llm = fresh()
    llm.load_prefix_cache(VERSION_2)
    (hit,) = generate(llm, [fixture_prompt(0, ending=8)], PARAMS)
    assert (hit.num_cached_tokens, llm.stats().images_encoded) == (15, 0)
    np.testing.assert_allclose(logprob_table(hit.outputs[0]), logprob_table(cold.outputs[0]), atol=1e-3, rtol=0)
    assert cached(generate(llm, [fixture_prompt(1)])) == [3]


def test_a_save_is_tied_to_its_tower_and_gives_its_text_to_an_engine_without_one(text_only, tmp_path, caplog):
    text_only.reset_prefix_cache()
    text_only.load_prefix_cache(VERSION_2)
    assert "serves no images" in caplog.text
    assert text_only.stats().kv_tokens_used == 3

    config = tiny_vision_config()
    tensors = long_memory_tensors(config) | tower_tensors(config)
    tensors["model.visual.blocks.1.mlp.linear_fc1.bias"][3] += 1
    other = load(write_vision_model(tmp_path, config, tensors))
    with pytest.raises(ValueError, match="its vision tower differs"):
        other.load_prefix_cache(VERSION_2)


def test_a_server_can_forbid_paths_and_learn_the_limit(folder, tmp_path):
    photo(40, 40).save(path := tmp_path / "photo.png")
    options = Options(model=folder, enforce_eager=True, limit_mm_per_prompt={"image": 3}, **SIZES)
    engine = start(options, allow_image_paths=False)
    assert engine.model.max_images == 3
    assert len(engine.factory.from_prompt(image_prompt(SLOT, path.read_bytes()), None).prompt.token_ids) == 6
    with pytest.raises(ValueError, match="opens none"):
        engine.factory.from_prompt(image_prompt(SLOT, str(path)), None)


def test_a_tower_that_cannot_be_served_is_named(tmp_path, caplog):
    config = tiny_vision_config()
    write_vision_model(tmp_path, config, long_memory_tensors(config))
    with pytest.raises(ValueError, match=r"model\.visual\..* For text alone, pass limit_mm_per_prompt"):
        load(tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    engine = start(Options(model=tmp_path, enforce_eager=True, **SIZES))
    assert engine.model.max_images == 0
    assert "Only text is served" in caplog.text
    with pytest.raises(ValueError, match=r"no preprocessor_config\.json"):
        engine.factory.from_prompt(PROMPTS["one"], None)


@pytest.fixture
def command(fresh, folder, monkeypatch, tmp_path):
    """Runs a command with two photos on the shared engine, and returns its exit status and the prompts it ran."""

    def run(name, *arguments, lines=""):
        llm, requests = fresh(), []
        submit = llm._core.submit
        monkeypatch.setattr(llm._core, "submit", lambda new, *a, **k: (requests.extend(new), submit(new, *a, **k)))
        monkeypatch.setattr("serving.cli.commands.LLM", lambda **_: llm)
        monkeypatch.setattr("sys.stdin", io.StringIO(lines))
        flags = [f"--image={tmp_path / f'{index}.jpg'}" for index in range(2)]
        status = main([name, str(folder), *arguments, *flags, "--max-tokens=2"])
        texts = [llm.get_tokenizer().decode(request.prompt.token_ids) for request in requests]
        for token, sign in (("<|vision_start|>", "["), ("<|image_pad|>", "#"), ("<|vision_end|>", "]")):
            texts = [text.replace(token, sign) for text in texts]
        return status, texts

    for index in range(2):
        photo(64, 64 + 32 * index).save(tmp_path / f"{index}.jpg")
    return run


def test_the_generate_command_puts_images_at_the_placeholders_or_first(command):
    status, prompts = command("generate", "Color?", f"a{IMAGE_TEXT}b{IMAGE_TEXT}c")
    assert (status, prompts) == (0, ["[####][######]Color?", "a[####]b[######]c"])


def test_the_chat_command_attaches_images_to_the_first_message(command):
    status, prompts = command("chat", lines="Color?\nPrice?\n")
    assert (status, len(prompts)) == (0, 2)
    assert all("user\n[####][######]Color?" in prompt and prompt.count("#") == 10 for prompt in prompts)


def test_a_command_ends_on_a_bad_image(command, tmp_path, capsys):
    (tmp_path / "1.jpg").write_bytes(b"not a photo")
    assert command("chat", lines="Color?\nPrice?\n") == (2, [])
    assert "Image 1 is refused" in capsys.readouterr().err
    (tmp_path / "1.jpg").unlink()
    assert command("generate", "Color?") == (2, [])
    assert "There is no file" in capsys.readouterr().err


def test_the_photo_benchmark_prefills_each_distinct_token_once(fresh, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(photos_benchmark, "open_engine", lambda *_, **__: fresh())
    photos_benchmark.main([f"--model={folder}", "--groups=1", "--repeats=1", f"--json={tmp_path}/out.json"])
    figures = json.loads((tmp_path / "out.json").read_text())["figures"]
    assert len(figures) == 2
    for row in figures.values():
        assert 624 + 10 * 350 <= row["distinct_tokens"] <= row["prefill_tokens"] <= 1.02 * row["distinct_tokens"]
        assert row["images_encoded"] == 11
